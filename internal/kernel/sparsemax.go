package kernel

// SparseMax sets each line of Y to max(X − τ, 0), for the τ that makes its sum 1.
type SparseMax struct {
	Lines
	X, Y Buffer
}

// SparseMaxGrad is the backward pass of SparseMax. DX may be DY.
type SparseMaxGrad struct {
	Lines
	Y, DY, DX Buffer
}

func (c SparseMax) dataType() Type     { return c.X.Type }
func (c SparseMaxGrad) dataType() Type { return c.DX.Type }
