package kernel

// Flops counts the arithmetic of the matrix products in c, and gives the type of their factors.
func Flops(call Call) (flops float64, factors Type) {
	switch c := call.(type) {
	case Sequence:
		for _, member := range c {
			if more, t := Flops(member); more > 0 {
				flops, factors = flops+more, t
			}
		}
		return flops, factors
	case Procedure:
		return Flops(c.Products)
	case MatMul:
		return productFlops(c.Batch, c.M, c.N, c.K), c.A.Type
	case SegmentMatMul:
		return productFlops(c.Rows, c.K, c.N), c.X.Type
	case SegmentWeightGrad:
		return productFlops(c.Rows, c.K, c.N), c.A.Type
	case Attention:
		return 2 * scoreFlops(c), c.Q.Type
	case AttentionGrad:
		return 5 * scoreFlops(c.Attention), c.Q.Type
	default:
		return 0, 0
	}
}

func productFlops(sizes ...int) float64 {
	flops := 2.0
	for _, size := range sizes {
		flops *= float64(size)
	}
	return flops
}

// scoreFlops counts one product over the scores that a causal mask leaves.
func scoreFlops(c Attention) float64 {
	visible := 0
	for query := range c.Queries {
		if c.Masks.Queries > 0 {
			visible += min(max(query+c.Masks.Diagonal+1, 0), c.Keys)
		} else {
			visible += c.Keys
		}
	}
	return productFlops(c.Batch, c.Heads, visible, c.Dim)
}
