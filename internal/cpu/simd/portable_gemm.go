package simd

const portableWidth = 8

func portableGEMM[T Float]() GEMM[T] {
	g := GEMM[T]{
		Width:  portableWidth,
		Depth:  256,
		PackA:  func(p *Pack[T]) { PackPanels(p, PanelRows, p.Panels*PanelRows, false) },
		PackB:  func(p *Pack[T]) { PackPanels(p, portableWidth, p.Panels*portableWidth, false) },
		PackBT: func(p *Pack[T]) { PackPanels(p, portableWidth, p.Panels*portableWidth, true) },
	}
	for i := range g.Multiply {
		g.Multiply[i] = func(p *Product[T]) { multiply(p, i+1, p.ARow, 1, p.Depth*portableWidth, portableWidth) }
		g.MultiplyPacked[i] = func(p *Product[T]) { multiply(p, i+1, 1, PanelRows, p.Depth*portableWidth, portableWidth) }
		g.MultiplyInPlace[i] = func(p *Product[T]) { multiply(p, i+1, p.ARow, 1, portableWidth, p.BRow) }
	}
	for i := range g.Dots {
		g.Dots[i] = func(p *Product[T]) { dots(p, i+1) }
	}
	return g
}

func dots[T Float](p *Product[T], rows int) {
	for i := range rows {
		for j := range p.Panels * DotColumns {
			var s0, s1, s2, s3 T
			a, b := p.A[i*p.ARow:][:p.Depth], p.B[j*p.BRow:][:p.Depth]
			for k := 0; k+3 < len(a); k += 4 {
				s0, s1, s2, s3 = s0+a[k]*b[k], s1+a[k+1]*b[k+1], s2+a[k+2]*b[k+2], s3+a[k+3]*b[k+3]
			}
			p.C[i*p.CRow+j] += s0 + s1 + (s2 + s3)
		}
	}
}

func multiply[T Float](p *Product[T], rows, aRow, aDepth, bPanel, bDepth int) {
	for panel := range p.Panels {
		for row := range rows {
			multiplyRow(p, p.A[row*aRow:], p.B[panel*bPanel:], aDepth, bDepth, panel, row)
		}
	}
}

// multiplyRow names its sums one by one, since Go keeps no array in registers.
func multiplyRow[T Float](p *Product[T], left, right []T, aDepth, bDepth, panel, row int) {
	var s0, s1, s2, s3, s4, s5, s6, s7 T
	for k := range p.Depth {
		a, b := left[k*aDepth], (*[portableWidth]T)(right[k*bDepth:])
		s0, s1, s2, s3 = s0+a*b[0], s1+a*b[1], s2+a*b[2], s3+a*b[3]
		s4, s5, s6, s7 = s4+a*b[4], s5+a*b[5], s6+a*b[6], s7+a*b[7]
	}
	init, c := p.Init[row*p.InitRow+panel*portableWidth:], p.C[row*p.CRow+panel*portableWidth:]
	for j, s := range [...]T{s0, s1, s2, s3, s4, s5, s6, s7} {
		c[j] = init[j] + s
	}
}

// PackPanels packs panels of any width from the first n columns of Src (or
// rows, if transposed), and pads the rest with zeros.
func PackPanels[T Float](p *Pack[T], width, n int, transposed bool) {
	across, down := 1, p.Stride
	if transposed {
		across, down = down, across
	}
	clear(p.Dst[:p.Panels*p.Depth*width])
	if !transposed && p.Panels == 1 {
		for k := range p.Depth {
			copy(p.Dst[k*width:], p.Src[k*down:][:n])
		}
		return
	}
	for j := range n {
		dst := p.Dst[j/width*p.Depth*width+j%width:]
		for k := range p.Depth {
			dst[k*width] = p.Src[j*across+k*down]
		}
	}
}
