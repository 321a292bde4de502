package kernel

// Fuser is a back end that has kernels for some calls that only a compiler's passes make: those of this file.
// The matrices of their products are packed, and all of one half type.
type Fuser interface {
	// Takes reports whether the back end can run c, and faster than its parts. It looks only at types and sizes.
	Takes(c Call) bool
}

// Factors are the two matrices of a product of depth K.
type Factors struct {
	K    int
	A, B Buffer
}

// ProductSum sets C, which is M×N, to the sum of some products and any Bias, rounded once.
// Each A is M×K, and each B is K×N, or N×K if TransB.
type ProductSum struct {
	M, N    int
	TransB  bool
	Terms   []Factors
	Bias, C Buffer
}

// GatedProducts is two sums of one size, and Y = SwiGLU(Gate.C, Up.C). Their first terms have the same A.
// Either C may be absent, but is rounded all the same.
type GatedProducts struct {
	Gate, Up ProductSum
	Y        Buffer
}

// GatedProductsGrad is the backward pass of SwiGLU(Gate, Up), whose upstream gradient is a sum. That has no C, but is rounded.
type GatedProductsGrad struct {
	Upstream             ProductSum
	Gate, Up, DGate, DUp Buffer
}

// ThinProducts multiplies X, which is Rows×Width, by some matrices of low rank, and reads it once for all.
type ThinProducts struct {
	Rows, Width int
	X           Buffer
	Products    []ThinProduct
}

// ThinProduct sets Out to Scale·X·Factor, which is Rows×Rank, or if Across, to Scale·Xᵀ·Factor, which is Width×Rank.
// Along the rows Factor may be stored transposed, and across them Out.
type ThinProduct struct {
	Rank               int
	Across, Transposed bool
	Scale              float64
	Factor, Out        Buffer
}

// RotateHeads is a [Rotate] of Batch×Heads×Length rows, which lie in X and in Y as their strides say. Those are whole 16-byte vectors.
type RotateHeads struct {
	Rotate
	Batch, Heads, Length int
	XStrides, YStrides   HeadStrides
}

func (c ProductSum) dataType() Type        { return c.Terms[0].A.Type }
func (c GatedProducts) dataType() Type     { return c.Y.Type }
func (c GatedProductsGrad) dataType() Type { return c.Gate.Type }
func (c ThinProducts) dataType() Type      { return c.X.Type }

func (c ProductSum) flops() (flops float64) {
	for _, t := range c.Terms {
		flops += productFlops(c.M, c.N, t.K)
	}
	return flops
}

func (c ThinProducts) flops() (flops float64) {
	for _, p := range c.Products {
		flops += productFlops(c.Rows, c.Width, p.Rank)
	}
	return flops
}
