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
	case ProductSum:
		return c.flops(), c.dataType()
	case GatedProducts:
		return c.Gate.flops() + c.Up.flops(), c.dataType()
	case GatedProductsGrad:
		return c.Upstream.flops(), c.dataType()
	case ThinProducts:
		return c.flops(), c.dataType()
	case SegmentMatMul:
		return productFlops(c.Rows, c.K, c.N), c.X.Type
	case SegmentWeightGrad:
		return productFlops(c.Rows, c.K, c.N), c.A.Type
	case GatedExperts:
		return c.flops(3), c.X.Type
	case GatedExpertsGrad:
		return c.flops(c.products()), c.X.Type
	case Attention:
		return scoreFlops(c, c.Dim+c.ValueSize()), c.Q.Type
	case AttentionGrad:
		return scoreFlops(c.Attention, 3*c.Dim+2*c.ValueSize()), c.Q.Type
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

// scoreFlops counts products of some total depth over the visible scores. Documents are not known ahead, so they hide nothing here.
func scoreFlops(c Attention, depth int) float64 {
	bounds, visible := Bounds{Causal: c.Masks.Causal, Window: c.Masks.Window}, 0
	for query := range c.Queries {
		lo, hi := bounds.Span(query, c.Keys)
		visible += hi - lo
	}
	return productFlops(c.Batch, c.Heads, visible, depth)
}
