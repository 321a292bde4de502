package simd

const portableWidth = 8

func portableGEMM[T Float]() GEMM[T] {
	g := GEMM[T]{
		Width:      portableWidth,
		Strip:      portableWidth,
		Lanes:      portableWidth,
		Depth:      256,
		DotColumns: 2 * portableWidth,
		ExtendRows: 8 * PanelRows,
		PackA:      packA[T],
		PackB:      func(p *Pack[T]) { PackPanels(p, portableWidth, p.Panels*portableWidth, false) },
		PackBT:     func(p *Pack[T]) { PackPanels(p, portableWidth, p.Panels*portableWidth, true) },
	}
	for i := range g.Multiply {
		g.Multiply[i] = func(p *Product[T]) { multiply(p, i+1, p.ARow, 1, p.Depth*portableWidth, portableWidth) }
		g.MultiplyPacked[i] = func(p *Product[T]) { multiply(p, i+1, 1, PanelRows, p.Depth*portableWidth, portableWidth) }
		g.MultiplyInPlace[i] = func(p *Product[T]) { multiply(p, i+1, p.ARow, 1, portableWidth, p.BRow) }
		g.NarrowPacked[i] = func(p *Product[T]) { multiply(p, i+1, 1, PanelRows, portableWidth, p.BRow) }
	}
	g.Narrow = g.MultiplyInPlace
	g.Plain = Reader[T]{
		Step:      1,
		PackRows:  g.PackB,
		PackStrip: packStrip[T],
	}
	for i := range PanelRows {
		g.Plain.Dots[i] = func(p *Product[T]) {
			dots(p, i+1, 0)
			dots(p, i+1, 1)
		}
		g.Plain.Extend[i] = func(p *Product[T]) { extend(p, i+1) }
	}
	return g
}

// sums are a row of a panel of C.
type sums[T Float] = [portableWidth]T

func dots[T Float](p *Product[T], rows, panel int) {
	b := p.B[panel*portableWidth*p.BRow:]
	for row := range rows {
		a := p.A[row*p.ARow:][:p.Depth]
		var s sums[T]
		for j := 0; j < portableWidth; j += 4 {
			b0, b1 := b[j*p.BRow:][:len(a)], b[(j+1)*p.BRow:][:len(a)]
			b2, b3 := b[(j+2)*p.BRow:][:len(a)], b[(j+3)*p.BRow:][:len(a)]
			var s0, s1, s2, s3 T
			for k, x := range a {
				s0, s1, s2, s3 = s0+x*b0[k], s1+x*b1[k], s2+x*b2[k], s3+x*b3[k]
			}
			s[j], s[j+1], s[j+2], s[j+3] = s0, s1, s2, s3
		}
		finishRow(p, &s, panel, row)
	}
}

func extend[T Float](p *Product[T], rows int) {
	for column := 0; column < p.Panels*portableWidth; column += portableWidth {
		for row := range rows {
			s := addTerms((*sums[T])(p.Init[row*p.InitRow+column:]), p.A[row*p.ARow:], p.B[column:], p.Depth, p.ADepth, p.BRow)
			copy(p.C[row*p.CRow+column:], s[:])
		}
	}
}

func multiply[T Float](p *Product[T], rows, aRow, aDepth, bPanel, bDepth int) {
	for panel := range p.Panels {
		for row := range rows {
			s := addTerms(&sums[T]{}, p.A[row*aRow:], p.B[panel*bPanel:], p.Depth, aDepth, bDepth)
			finishRow(p, &s, panel, row)
		}
	}
}

// addTerms names its sums one by one, since Go keeps no array in registers.
func addTerms[T Float](s *sums[T], left, right []T, depth, aDepth, bDepth int) sums[T] {
	s0, s1, s2, s3, s4, s5, s6, s7 := s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7]
	for k := range depth {
		a, b := left[k*aDepth], (*sums[T])(right[k*bDepth:])
		s0, s1, s2, s3 = s0+a*b[0], s1+a*b[1], s2+a*b[2], s3+a*b[3]
		s4, s5, s6, s7 = s4+a*b[4], s5+a*b[5], s6+a*b[6], s7+a*b[7]
	}
	return sums[T]{s0, s1, s2, s3, s4, s5, s6, s7}
}

func finishRow[T Float](p *Product[T], s *sums[T], panel, row int) {
	init, c := p.Init[row*p.InitRow+panel*portableWidth:], p.C[row*p.CRow+panel*portableWidth:]
	for j, sum := range s {
		c[j] = init[j] + sum
	}
}

func packA[T Float](p *Pack[T]) {
	for panel := range p.Panels {
		for k := range p.Depth {
			copy(p.Dst[panel*p.Pitch+k*PanelRows:], p.Src[k*p.Stride+panel*PanelRows:][:PanelRows])
		}
	}
}

func packStrip[T Float](p *Pack[T]) {
	for j := range portableWidth {
		for k, v := range p.Src[j*p.Stride:][:p.Depth] {
			p.Dst[k*p.Pitch+j] = v
		}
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
