package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// A task packs one head's keys and values for the GEMM microkernel, and takes the queries
// past them a strip at a time. A strip's scores against a block of keys stay in the cache.
const (
	stripRows = 8 * simd.PanelRows
	keyBlock  = 256
	// scorePitch is no power of two, so that a column does not fall into one set of the cache.
	scorePitch = keyBlock + simd.HalfStep
)

// The areas of scratch memory that attention uses.
const (
	widenedRows = iota
	widenedUpstream
	keysAcross   // Kᵀ, in panels of keys
	valuesAcross // Vᵀ, likewise
	alongDim     // V, or for the gradient K, in blocks of keys and panels of columns
	scoreTile
	scoreGradTile
	stripSums
	transposedStrips
	keyGradSums
	valueGradSums
)

// head is one task's work on one head of keys.
type head[T simd.Float] struct {
	rows[T]
	kernel.Attending
	panel             int // the width of one
	paddedDim         int
	gain              float64 // what is left of the scale once the scores are computed
	keys, mixed       []T     // the areas keysAcross and alongDim
	masker            *group[T]
	first, count, row int // of the strip: its first query, its size, and its first row in the batch
}

func (e engine[T]) newHead(c kernel.Attending) *head[T] {
	h := &head[T]{rows: e.newRows(), Attending: c, panel: e.GEMM.Width, gain: c.Scale}
	h.paddedDim = h.padded(c.Dim)
	if c.Masks.Hide.Present() || c.Masks.Add.Present() {
		h.masker = &group[T]{Set: e.Set, converter: h.converter, stride: scorePitch, tensorStride: scorePitch, masking: &masking{scale: 1, gain: 1}}
	}
	if c.Masks.Add.Present() || c.Scale < leastGain {
		h.gain = 1
	}
	return h
}

func (h *head[T]) padded(n int) int { return kernel.CeilDiv(n, h.panel) * h.panel }

// visible is how many keys a query sees.
func (h *head[T]) visible(query int) int {
	if h.Masks.Queries == 0 {
		return h.Keys
	}
	return h.Masks.VisibleTo(query, h.Keys)
}

// packAcross packs the first n rows of a head, transposed.
func (h *head[T]) packAcross(area int, b kernel.Buffer, index, n int) []T {
	packed, g := h.area(area, h.padded(h.Keys)*h.Dim), gemm[T]{converter: h.converter}
	for lo := 0; lo < n; lo += keyBlock {
		size := min(keyBlock, n-lo)
		g.pack(h.GEMM.PackBT, packed[lo*h.Dim:], h.read(widenedRows, b, (index*h.Keys+lo)*h.Dim, size*h.Dim), h.Dim, h.Dim, h.panel, size, true)
	}
	return packed
}

// packAlong packs the first n rows of a head, with room for a whole block in each panel.
func (h *head[T]) packAlong(b kernel.Buffer, index, n int) []T {
	packed, g := h.area(alongDim, kernel.CeilDiv(h.Keys, keyBlock)*keyBlock*h.paddedDim), gemm[T]{converter: h.converter}
	for lo := 0; lo < n; lo += keyBlock {
		size := min(keyBlock, n-lo)
		src := h.read(widenedRows, b, (index*h.Keys+lo)*h.Dim, size*h.Dim)
		for j := 0; j < h.Dim; j += h.panel {
			g.pack(h.GEMM.PackB, packed[lo*h.paddedDim+j*keyBlock:], src[j:], h.Dim, size, h.panel, min(h.panel, h.Dim-j), false)
		}
	}
	return packed
}

// multiply runs a family of microkernels down n rows. Without Init the product is not added to anything.
func (h *head[T]) multiply(family *[simd.PanelRows]func(*simd.Product[T]), p simd.Product[T], n int) {
	for i := 0; i < n; i += simd.PanelRows {
		size, next := min(simd.PanelRows, n-i), &h.product
		*next = p
		next.A, next.C = p.A[i*p.ARow:][:(size-1)*p.ARow+p.Depth], p.C[i*p.CRow:][:(size-1)*p.CRow+p.Panels*h.panel]
		if next.Init, next.InitRow, next.Next = h.zeros[:], 0, uintptr(address(p.B)); p.Init != nil {
			next.Init, next.InitRow = next.C, p.CRow
		}
		family[size-1](next)
	}
}

// dots multiplies the strip's rows by n of the packed ones, from lo on.
func (h *head[T]) dots(area int, strip, across []T, lo, n int) []T {
	tile := h.area(area, stripRows*scorePitch)
	h.multiply(&h.GEMM.Multiply, simd.Product[T]{
		A: strip, ARow: h.Dim, B: across[lo*h.Dim:][:h.padded(n)*h.Dim], Depth: h.Dim, Panels: h.padded(n) / h.panel, C: tile, CRow: scorePitch,
	}, h.count)
	return tile
}

// mix adds to sums the product of a tile and n of the rows of h.mixed, from lo on.
func (h *head[T]) mix(sums, tile []T, lo, n int) {
	for j := 0; j < h.Dim; j += h.panel {
		h.multiply(&h.GEMM.Multiply, simd.Product[T]{
			A: tile, ARow: scorePitch, B: h.mixed[lo*h.paddedDim+j*keyBlock:][:n*h.panel], Depth: n, Panels: 1, C: sums[j:], Init: sums, CRow: h.paddedDim,
		}, h.count)
	}
}

// over makes a pass over n columns of the strip's tiles.
func (h *head[T]) over(k *simd.Kernel[T], n int, t simd.Tile[T]) {
	t.Rows, t.Cols, t.Stride = h.count, n, scorePitch
	h.run(k, t)
}

// scores are those of the strip against n keys from lo on, over h.gain, and −Inf where hidden.
func (h *head[T]) scores(queries []T, lo, n int) []T {
	s := h.dots(scoreTile, queries, h.keys, lo, n)
	if h.gain != h.Scale {
		fill(h.b[:h.count], T(h.Scale))
		h.over(&h.Affine, n, simd.Tile[T]{X: s, Out: s, A: h.zeros[:], B: h.b[:], C: h.zeros[:]})
	}
	if g := h.masker; g != nil {
		m := g.masking
		m.Hide, m.Add = h.Masks.Hide, h.Masks.Add
		m.Hide.Start, m.Add.Start = m.Hide.Start+lo*m.Hide.Step, m.Add.Start+lo*m.Add.Step
		for i := 0; i < h.count; i += g.count {
			g.first, g.count = h.row+i, min(chunk/scorePitch, h.count-i)
			g.loadMasked(s[i*scorePitch:], bufferOf(s[i*scorePitch:]), 0, n)
		}
	}
	for i := 0; i < h.count && h.visible(h.first+i) < lo+n; i++ {
		fill(s[i*scorePitch:][max(h.visible(h.first+i)-lo, 0):n], T(math.Inf(-1)))
	}
	return s
}

// strips visits the queries [lo, hi) of each head that reads this one's keys.
func (h *head[T]) strips(index, lo, hi int, visit func(seen int)) {
	group := h.Heads / h.KeyHeads
	for queryHead := index * group; queryHead < (index+1)*group; queryHead++ {
		for h.first = lo; h.first < hi; h.first += stripRows {
			h.count, h.row = min(stripRows, hi-h.first), queryHead*h.Queries+h.first
			visit(h.visible(h.first + h.count - 1))
		}
	}
}

// storeStrip writes the strip's rows of a tensor, each times its factor.
func (h *head[T]) storeStrip(to kernel.Buffer, sums, factors []T) {
	h.run(&h.Affine, simd.Tile[T]{X: sums, Out: sums, A: h.zeros[:], B: factors, C: h.zeros[:], Rows: h.count, Cols: h.Dim, Stride: h.paddedDim})
	h.narrow(to, sums, rectangle{h.row * h.Dim, h.count, h.Dim, h.Dim, h.paddedDim})
}

// forHeads runs tasks of about so many multiplications each.
func (e engine[T]) forHeads(c kernel.Attending, tasks int, task func(h *head[T], i int)) {
	bunch := kernel.CeilDiv(flopsPerTask/4, max(c.Batch*c.Heads*c.Queries*c.Keys*c.Dim/tasks, 1))
	parallel.For(kernel.CeilDiv(tasks, bunch), func(first int) {
		h := e.newHead(c)
		defer h.release()
		for i := first * bunch; i < min((first+1)*bunch, tasks); i++ {
			task(h, i)
		}
	})
}

func (e engine[T]) attention(c kernel.Attention) {
	// Cutting a head's queries repeats its packing, so it is done only to keep the workers busy.
	heads, strips := c.Batch*c.KeyHeads, kernel.CeilDiv(c.Queries, stripRows)
	perPart := kernel.CeilDiv(strips, kernel.CeilDiv(4*parallel.Workers(), heads)) * stripRows
	parts := kernel.CeilDiv(c.Queries, perPart)
	e.forHeads(c.Attending, heads*parts, func(h *head[T], task int) {
		index, lo := task/parts, (parts-1-task%parts)*perPart
		hi := min(lo+perPart, c.Queries)
		h.keys, h.mixed = h.packAcross(keysAcross, c.K, index, h.visible(hi-1)), h.packAlong(c.V, index, h.visible(hi-1))
		h.strips(index, lo, hi, func(seen int) { h.forward(&c, seen) })
	})
}

// forward saves each query's shift, and the reciprocal of its sum, or 0 if it sees nothing.
func (h *head[T]) forward(c *kernel.Attention, seen int) {
	var totals [stripRows]float64
	queries, sums := h.read(widenedRows, c.Q, h.row*h.Dim, h.count*h.Dim), h.area(stripSums, h.count*h.paddedDim)
	peaks, shifts, decays, parts := h.c[:h.count], h.c[stripRows:][:h.count], h.b[:h.count], h.acc[:h.count]
	fill(peaks, T(math.Inf(-1)))
	clear(shifts)
	clear(sums)
	for lo := 0; lo < seen; lo += keyBlock {
		n := min(keyBlock, seen-lo)
		s := h.scores(queries, lo, n)
		h.over(&h.Max, n, simd.Tile[T]{X: s, Acc: peaks})
		raised := false
		for i, peak := range peaks {
			if decays[i] = 1; peak == shifts[i] || peak == T(math.Inf(-1)) {
				continue
			}
			if totals[i] != 0 {
				decays[i], raised = T(math.Exp(h.gain*(float64(shifts[i])-float64(peak)))), true
			}
			shifts[i], totals[i] = peak, totals[i]*float64(decays[i])
		}
		if raised {
			h.run(&h.Affine, simd.Tile[T]{X: sums, Out: sums, A: h.zeros[:], B: decays, C: h.zeros[:], Rows: h.count, Cols: h.Dim, Stride: h.paddedDim})
		}
		clear(parts)
		h.over(&h.ExpStore, n, simd.Tile[T]{X: s, Out: s, A: shifts, K: T(h.gain * math.Log2E), Acc: parts})
		for i, part := range parts {
			totals[i] += float64(part)
		}
		h.mix(sums, s, lo, n)
	}
	saved := kernel.Elements[T](c.Saved)
	norms := saved[len(saved)/2+h.row:][:h.count]
	for i := range norms {
		if saved[h.row+i], norms[i] = shifts[i], 0; totals[i] != 0 {
			norms[i] = T(1 / totals[i])
		}
	}
	h.storeStrip(c.Out, sums, norms)
}
