package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// maskScratch is the working memory of loadMasked.
type maskScratch[T simd.Float] struct {
	masking masking // for a caller that changes it as it goes
	a, b    [maxLines]T
	// columns numbers the places of each row of a tile, whose rows are columnStride apart.
	columns      [chunk]T
	columnStride int
}

// loadMasked fills dst from columns [lo, hi) of the group's rows.
func (g *group[T]) loadMasked(dst []T, x kernel.Buffer, lo, hi int) {
	m, s := g.masking, &g.masks
	start, end := g.extent(lo, hi)
	dst, src := dst[:end-start], dst[:end-start]
	loaded := x.Type != typeOf[T]()
	if loaded {
		g.widen(dst, x, g.inTensor(lo, hi))
	} else {
		src = kernel.Elements[T](x)[start:end]
	}
	combine := func(k *simd.Kernel[T], y []T, b float64) {
		t := &g.tile
		t.X, t.Y, t.Out, t.Rows, t.Cols, t.Stride = src, y[:len(dst)], dst, g.count, hi-lo, g.stride
		t.A, t.B, t.C, t.K = s.a[:], g.constant(&s.b, b), s.b[:], T(tanhGain*m.tanhFactor)
		k.Rows(t)
		src, loaded = dst, true
	}
	if m.Cap != 0 {
		combine(&g.Tanh, src, 0)
	}
	first, last, scale := g.skipped+lo, g.skipped+hi, m.scale // columns of the whole rows
	for _, added := range [...]*kernel.Mask{&m.Add, &m.Bias} {
		if added.Present() {
			g.constant(&s.a, scale)
			combine(&g.Axpby, g.readMask(added, first, last), 1)
			scale = 1
		}
	}
	if m.Hide.Present() {
		g.constant(&s.a, 0)
		combine(&g.Hide, g.readMask(&m.Hide, first, last), lowest(m.gain))
	}
	if m.Any() && g.setLastVisible(s.a[:g.count], first, last) {
		combine(&g.Hide, s.numberedColumns(min(g.stride, chunk)), lowest(m.gain))
	}
	if !loaded {
		g.widen(dst, x, g.inTensor(lo, hi))
	}
	for i := 0; m.HidesLeft() && i < g.count; i++ {
		visible, _ := m.Span(g.first+i, g.stride)
		fill(dst[i*g.stride:][:min(max(visible, first), last)-first], T(lowest(m.gain)))
	}
}

// setLastVisible counts from column lo, and reports whether any row ends before column hi.
func (g *group[T]) setLastVisible(last []T, lo, hi int) (anyHidden bool) {
	m := g.masking
	if m.HidesLeft() {
		for i := range last {
			_, visible := m.Span(g.first+i, g.stride)
			last[i], anyHidden = T(visible-1-lo), anyHidden || visible < hi
		}
		return anyHidden
	}
	// Span divides, which would cost a short row more than its exponentials.
	for i, query := 0, g.first%m.Queries; i < len(last); i++ {
		visible := min(max(query+m.Diagonal+1, 0), hi)
		last[i], anyHidden = T(visible-1-lo), anyHidden || visible < hi
		query++
		if query == m.Queries {
			query = 0
		}
	}
	return anyHidden
}

func (s *maskScratch[T]) numberedColumns(stride int) []T {
	for i := 0; s.columnStride != stride && i < chunk; i++ {
		s.columns[i] = T(i % stride)
	}
	s.columnStride = stride
	return s.columns[:]
}

// readMask lays out columns [lo, hi) of the group's rows of a mask as a tile.
func (g *group[T]) readMask(m *kernel.Mask, lo, hi int) []T {
	converts := m.Type == typeOf[T]() || sizeOf[T]() == 4 && m.Type != kernel.Float64
	for i := 0; i < g.count; {
		r := rectangle{m.Offset(g.first+i) + lo*m.Step, 1, hi - lo, m.Strides[0], g.stride}
		tile := g.temporary[i*g.stride:]
		if m.Step == 1 && converts {
			if m.Axes > 0 && g.count > 1 { // as many rows as lie evenly apart
				r.rows = min(g.count-i, m.Sizes[0]-(g.first+i)%m.Sizes[0])
			}
			g.widen(tile, m.Buffer, r)
		} else {
			readSlowly(tile[:r.cols], m, r.start)
		}
		i += r.rows
	}
	return g.temporary[:]
}

func readSlowly[T simd.Float](row []T, m *kernel.Mask, start int) {
	read := row[:1+(len(row)-1)*m.Step]
	for j := range read {
		if m.Type == kernel.Uint8 {
			read[j] = T(kernel.Elements[uint8](m.Buffer)[start+j])
		} else if v := m.Float(start + j); v > 0 && T(v) == 0 { // a float64 mask on float32 scores
			read[j] = 1
		} else {
			read[j] = T(v)
		}
	}
	fill(row[len(read):], read[0])
}
