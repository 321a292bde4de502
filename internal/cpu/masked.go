package cpu

import (
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// masking is how a masked operand is read: what is hidden becomes the x at which gain·x is −Inf.
type masking struct {
	kernel.Masks
	scale float64 // applied in reading, if there is a mask to add
	gain  float64 // left for the softmax to apply
}

func maskingOf(c kernel.MaskedSoftMax) masking {
	m := masking{Masks: c.Masks, scale: c.Scale, gain: c.Scale}
	if c.Add.Present() {
		m.gain = 1
	} else if math.Abs(m.gain) < leastGain {
		m.gain = math.Copysign(leastGain, m.gain)
	}
	return m
}

// leastGain stands for a scale of 0, which would make NaN of the hidden places.
const leastGain = 1e-30

func (e engine[T]) maskedSoftMax(c kernel.MaskedSoftMax) {
	problem := kernel.Problem{Lines: c.Lines, Type: c.X.Type, Writes: true, Masked: true}
	forLines(e, problem, maskedSoftMaxBody[T]{c, maskingOf(c)})
}

type maskedSoftMaxBody[T simd.Float] struct {
	kernel.MaskedSoftMax
	masking masking
}

func (c *maskedSoftMaxBody[T]) RunGroup(g *group[T]) {
	g.masking = &c.masking
	x := g.of(c.X)
	x.staged, x.masked = true, true
	visible := g.trimCausal(c.Causal, c.Y)
	var sums []float64
	switch {
	case !c.Y.Present():
		g.shardStats(&c.MaskedSoftMax, x, visible)
	case !visible:
	case c.Sum.Present():
		sums = g.normalizeShard(&c.MaskedSoftMax, x)
	default:
		sums = g.normalize(c.X, g.loadResident(0, x), c.Y, c.masking.gain)
	}
	if slices.ContainsFunc(sums, math.IsNaN) {
		g.clearHidden(x, g.of(c.Y))
	}
}

func (e engine[T]) maskedSoftMaxGrad(c kernel.MaskedSoftMaxGrad) {
	forLines(e, kernel.Problem{Lines: c.Lines, Type: c.DY.Type, Writes: true, Masked: true}, maskedSoftMaxGradBody[T](c))
}

type maskedSoftMaxGradBody[T simd.Float] kernel.MaskedSoftMaxGrad

func (c *maskedSoftMaxGradBody[T]) RunGroup(g *group[T]) {
	visible := g.trimCausal(c.Causal, c.DX)
	if c.Dot.Present() {
		g.shardGradient(kernel.MaskedSoftMaxGrad(*c), visible)
	} else if visible {
		g.gradient(&g.WeightedSum, &g.KeptProduct, kernel.SoftMaxGrad{Scale: c.Scale, Y: c.Y, DY: c.DY, DX: c.DX})
	}
}

// trimCausal shortens the group to the columns that any of its rows sees, and clears
// the rest of any out. It reports whether any are left.
func (g *group[T]) trimCausal(causal kernel.Causal, out kernel.Buffer) bool {
	if causal.Queries == 0 {
		return true
	}
	longest := min(g.first%causal.Queries+g.count, causal.Queries) - 1
	g.length = min(kernel.CeilDiv(causal.VisibleTo(longest, g.stride), simd.HalfStep)*simd.HalfStep, g.stride)
	if !out.Present() {
		return g.length > 0
	}
	y := g.of(out)
	if g.count > 1 && !y.staged { // one call that prefetches is quicker than one for each row
		zeros := g.zeros[:]
		g.run(&pass[T]{kernel: &g.Affine, x: operand{Buffer: bufferOf(zeros)}, out: y, a: zeros, b: zeros, c: zeros, next: g.prefetchNext(out)}, g.length, g.stride, nil)
	} else {
		bytes, size := kernel.Elements[byte](y.Buffer), out.Type.Size()
		for i := range g.count {
			clear(bytes[(i*g.stride+g.length)*size : (i+1)*g.stride*size])
		}
	}
	return g.length > 0
}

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
		t.A, t.B, t.C = s.a[:], g.constant(&s.b, b), s.b[:]
		k.Rows(t)
		src, loaded = dst, true
	}
	if m.Add.Present() {
		g.constant(&s.a, m.scale)
		combine(&g.Axpby, g.readMask(&m.Add, lo, hi), 1)
	}
	if m.Hide.Present() {
		g.constant(&s.a, 0)
		combine(&g.Hide, g.readMask(&m.Hide, lo, hi), lowest(m.gain))
	}
	if m.Queries > 0 && g.setLastVisible(s.a[:g.count], lo, hi) {
		combine(&g.Hide, s.numberedColumns(min(g.stride, chunk)), lowest(m.gain))
	}
	if !loaded {
		g.widen(dst, x, g.inTensor(lo, hi))
	}
}

// setLastVisible counts from column lo, and reports whether any row ends before column hi.
func (g *group[T]) setLastVisible(last []T, lo, hi int) (anyHidden bool) {
	m := g.masking
	for i, query := 0, g.first%m.Queries; i < len(last); i++ {
		visible := m.VisibleTo(query, hi)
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

// clearHidden puts zeros back in the rows that NaN has spoiled.
func (g *group[T]) clearHidden(x, y operand) {
	for lo, step := 0, g.chunkLength(); lo < g.length; lo += step {
		hi, tile := min(lo+step, g.length), g.chunks[0][:]
		g.loadMasked(tile, x.Buffer, lo, hi)
		for i := range g.count {
			for j, v := range tile[i*g.stride:][:hi-lo] {
				if v == T(lowest(g.masking.gain)) {
					y.SetFloat(i*g.stride+lo+j, 0)
				}
			}
		}
	}
}
