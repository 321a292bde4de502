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
	*kernel.AttentionArgs
	panel             int // the width of one
	paddedDim         int
	gain              float64 // what is left of the scale once the scores are computed
	keys, along       []T     // the areas keysAcross and alongDim
	masker            *group[T]
	queryHead         int // of the strip, counted through the batch
	first, count, row int // of the strip: its first query, its size, and its first row in the batch
}

func (e engine[T]) newHead(c *kernel.AttentionArgs) head[T] {
	h := head[T]{rows: e.newRows(), AttentionArgs: c, panel: e.GEMM.Width, gain: c.Scale}
	h.paddedDim = h.padded(c.Dim)
	if c.Masks.Hide.Present() || c.Masks.Add.Present() {
		h.masks.masking = masking{scale: 1, gain: 1}
		h.group = group[T]{Set: e.Set, converter: h.converter, stride: scorePitch, tensorStride: scorePitch, masking: &h.masks.masking}
		h.masker = &h.group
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

// readRows returns n positions of a head, packed. Rows that lie apart are copied, since they may all fall into a few sets of the cache.
func (h *head[T]) readRows(area int, t kernel.HeadTensor, index, first, n int) []T {
	at := t.Offset(index, first)
	if t.Position == t.Dim {
		return h.read(area, t.Buffer, at, n*t.Dim)
	}
	values := h.area(area, n*t.Dim)
	h.widen(values, t.Buffer, rectangle{at, n, t.Dim, t.Position, t.Dim})
	return values
}

// readStrip returns the strip's rows of a tensor of the shape of Q.
func (h *head[T]) readStrip(area int, b kernel.Buffer, strides kernel.HeadStrides) []T {
	return h.readRows(area, h.OfQueries(b, strides), h.queryHead, h.first, h.count)
}

// packAcross packs the first n rows of a head, transposed.
func (h *head[T]) packAcross(area int, t kernel.HeadTensor, index, n int) []T {
	packed, g := h.area(area, h.padded(h.Keys)*h.Dim), gemm[T]{converter: h.converter}
	for lo := 0; lo < n; lo += keyBlock {
		size := min(keyBlock, n-lo)
		g.pack(h.GEMM.PackBT, packed[lo*h.Dim:], h.readRows(widenedRows, t, index, lo, size), h.Dim, h.Dim, h.panel, size, true)
	}
	return packed
}

// packAlong packs the first n rows of a head, with room for a whole block in each panel.
func (h *head[T]) packAlong(t kernel.HeadTensor, index, n int) []T {
	packed, g := h.area(alongDim, kernel.CeilDiv(h.Keys, keyBlock)*keyBlock*h.paddedDim), gemm[T]{converter: h.converter}
	for lo := 0; lo < n; lo += keyBlock {
		size := min(keyBlock, n-lo)
		src := h.readRows(widenedRows, t, index, lo, size)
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
		next.Init, next.InitRow, next.Next = h.zeros[:], 0, uintptr(address(p.B))
		if p.Init != nil {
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

// addProduct adds to sums the product of a tile and n of the rows of h.along, from lo on.
func (h *head[T]) addProduct(sums, tile []T, lo, n int) {
	for j := 0; j < h.Dim; j += h.panel {
		h.multiply(&h.GEMM.Multiply, simd.Product[T]{
			A: tile, ARow: scorePitch, B: h.along[lo*h.paddedDim+j*keyBlock:][:n*h.panel], Depth: n, Panels: 1, C: sums[j:], Init: sums, CRow: h.paddedDim,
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
	for h.queryHead = index * group; h.queryHead < (index+1)*group; h.queryHead++ {
		for h.first = lo; h.first < hi; h.first += stripRows {
			h.count, h.row = min(stripRows, hi-h.first), h.queryHead*h.Queries+h.first
			visit(h.visible(h.first + h.count - 1))
		}
	}
}

// storeStrip writes the strip's rows of a tensor, each times its factor.
func (h *head[T]) storeStrip(to kernel.HeadTensor, sums, factors []T) {
	h.run(&h.Affine, simd.Tile[T]{X: sums, Out: sums, A: h.zeros[:], B: factors, C: h.zeros[:], Rows: h.count, Cols: h.Dim, Stride: h.paddedDim})
	h.narrow(to.Buffer, sums, rectangle{to.Offset(h.queryHead, h.first), h.count, h.Dim, to.Position, h.paddedDim})
}

// attentionTasksPerRange bunches the tasks of a small call.
func attentionTasksPerRange(c *kernel.AttentionArgs, tasks int) int {
	return kernel.CeilDiv(flopsPerTask/4, max(c.Batch*c.Heads*c.Queries*c.Keys*c.Dim/tasks, 1))
}

// attentionLoop has a task for each part of the queries of each head of keys.
type attentionLoop[T simd.Float] struct {
	e              engine[T]
	c              kernel.Attention
	parts, perPart int
}

func (e engine[T]) attention(c kernel.Attention) {
	// Cutting a head's queries repeats its packing, so it is done only to keep the workers busy.
	heads, strips := c.Batch*c.KeyHeads, kernel.CeilDiv(c.Queries, stripRows)
	perPart := kernel.CeilDiv(strips, kernel.CeilDiv(4*parallel.Workers(), heads)) * stripRows
	parts := kernel.CeilDiv(c.Queries, perPart)
	parallel.LoopBy(heads*parts, attentionTasksPerRange(&c.AttentionArgs, heads*parts), attentionLoop[T]{e, c, parts, perPart})
}

func (l *attentionLoop[T]) Run(firstTask, endTask int) {
	c := &l.c
	h := l.e.newHead(&c.AttentionArgs)
	defer h.release()
	for task := firstTask; task < endTask; task++ {
		index, lo := task/l.parts, (l.parts-1-task%l.parts)*l.perPart
		hi := min(lo+l.perPart, c.Queries)
		h.keys = h.packAcross(keysAcross, c.OfKeys(c.K, c.KStrides), index, h.visible(hi-1))
		h.along = h.packAlong(c.OfKeys(c.V, c.VStrides), index, h.visible(hi-1))
		h.strips(index, lo, hi, func(seen int) { h.forward(c, seen) })
	}
}

// forward saves each query's shift, and the reciprocal of its sum, or 0 if it sees nothing.
func (h *head[T]) forward(c *kernel.Attention, seen int) {
	var totals [stripRows]float64
	queries, sums := h.readStrip(widenedRows, c.Q, c.QStrides), h.area(stripSums, h.count*h.paddedDim)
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
			decays[i] = 1
			if peak == shifts[i] || peak == T(math.Inf(-1)) {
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
		h.addProduct(sums, s, lo, n)
	}
	saved := kernel.Elements[T](c.Saved)
	norms := saved[len(saved)/2+h.row:][:h.count]
	for i := range norms {
		saved[h.row+i], norms[i] = shifts[i], 0
		if totals[i] != 0 {
			norms[i] = T(1 / totals[i])
		}
	}
	h.storeStrip(c.OfQueries(c.Out, c.OutStrides), sums, norms)
}
