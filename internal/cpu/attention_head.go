package cpu

import (
	"cmp"
	"iter"
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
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
	tanhSquaredTile
	dropoutTile
	stripSums
	transposedStrips
	keyGradSums
	valueGradSums
	spoiledKeys
)

// head is one task's work on one head of keys.
type head[T simd.Float] struct {
	rows[T]
	*kernel.AttentionArgs
	panel int // the width of one
	// A score is factor times a dot product, or under a cap its tanh. gain is what is left of that once the scores are computed.
	factor, gain float64
	masker       *group[T]

	keys, along []T // the areas keysAcross and alongDim
	alongSize   int // of the heads in along
	// spoiled is 1 for each key whose row of along was not finite, and now has zeros there. It is nil if none is.
	spoiled []T

	queryHead         int            // of the strip, counted through the batch
	first, count, row int            // of the strip: its first query, its size, and its first row in the batch
	starts, ends      [stripRows]int // of the keys that each query of the strip sees
}

func (e engine[T]) newHead(c *kernel.AttentionArgs) head[T] {
	h := head[T]{rows: e.newRows(), AttentionArgs: c, panel: e.GEMM.Width, factor: cmp.Or(c.Masks.Cap, c.Scale)}
	if c.Masks.Hide.Present() || c.Masks.Adds() {
		h.masks.masking = masking{Masks: kernel.Masks{Hide: c.Masks.Hide, Add: c.Masks.Add, Bias: c.Masks.Bias}, scale: 1, gain: 1}
		h.group = group[T]{Set: e.Set, converter: h.converter, stride: scorePitch, tensorStride: scorePitch, masking: &h.masks.masking}
		h.masker = &h.group
	}
	h.gain = h.factor
	if c.Masks.Adds() || h.factor < leastGain {
		h.gain = 1
	}
	return h
}

func (h *head[T]) padded(n int) int { return kernel.RoundUp(n, h.panel) }

// queryHeads yields the heads of queries that read a head of keys. Both are counted through the batch.
func (h *head[T]) queryHeads(index int) iter.Seq[int] {
	return func(yield func(int) bool) {
		group := h.Heads / h.KeyHeads
		for first := index * group; first < h.Batch*h.Heads; first += h.KeyBatch() * h.Heads {
			for i := range group {
				if !yield(first + i) {
					return
				}
			}
		}
	}
}

// seenBy gives a range of keys, from the start of a block, that holds all that queries [first, end) see of a head.
func (h *head[T]) seenBy(index, first, end int) (lo, hi int) {
	lo = h.Keys
	for queryHead := range h.queryHeads(index) {
		start, _ := h.Masks.Span(queryHead*h.Queries+first, h.Keys)
		_, stop := h.Masks.Span(queryHead*h.Queries+end-1, h.Keys)
		lo, hi = min(lo, start), max(hi, stop)
	}
	return lo / keyBlock * keyBlock, hi
}

// strips visits the queries [lo, hi) of each head that reads this one's keys.
func (h *head[T]) strips(index, lo, hi int, visit func()) {
	for h.queryHead = range h.queryHeads(index) {
		for h.first = lo; h.first < hi; h.first += h.count {
			h.row = h.queryHead*h.Queries + h.first
			h.measureStrip(min(stripRows-h.first%stripRows, hi-h.first))
			visit()
		}
	}
}

// measureStrip takes up to so many queries. It stops early where a long document ends, whose keys the next has no use for.
func (h *head[T]) measureStrip(most int) {
	for h.count = 0; h.count < most; h.count++ {
		i := h.count
		h.starts[i], h.ends[i] = h.Masks.Span(h.row+i, h.Keys)
		if i > 0 && h.starts[i]-h.starts[i-1] > stripRows {
			return
		}
	}
}

// tiles yields the first key and the width of each tile that the strip sees. Each begins with a panel and lies within a block.
func (h *head[T]) tiles() iter.Seq2[int, int] {
	return func(yield func(lo, n int) bool) {
		start, end := h.starts[0], h.ends[h.count-1]
		for lo := start / h.panel * h.panel; start < end && lo < end; lo += keyBlock - lo%keyBlock {
			if !yield(lo, min(keyBlock-lo%keyBlock, end-lo)) {
				return
			}
		}
	}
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

// readStrip returns the strip's rows of a tensor that has one for each query.
func (h *head[T]) readStrip(area int, t kernel.HeadTensor) []T {
	return h.readRows(area, t, h.queryHead, h.first, h.count)
}

// storeStrip writes the strip's rows of a tensor, each times its factor.
func (h *head[T]) storeStrip(to kernel.HeadTensor, sums, factors []T) {
	h.scaleSums(sums, factors)
	h.narrow(to.Buffer, sums, rectangle{to.Offset(h.queryHead, h.first), h.count, to.Dim, to.Position, h.padded(to.Dim)})
}

// newSums returns zeros for addProduct to add to.
func (h *head[T]) newSums() []T {
	sums := h.area(stripSums, h.count*h.padded(h.alongSize))
	clear(sums)
	return sums
}

func (h *head[T]) scaleSums(sums, factors []T) {
	h.run(&h.Affine, simd.Tile[T]{X: sums, Out: sums, A: h.zeros[:], B: factors, C: h.zeros[:], Rows: h.count, Cols: h.alongSize, Stride: h.padded(h.alongSize)})
}

// packAcross packs rows [first, end) of a head, transposed.
func (h *head[T]) packAcross(area int, t kernel.HeadTensor, index, first, end int) []T {
	packed, g := h.area(area, h.padded(h.Keys)*t.Dim), gemm[T]{converter: h.converter}
	for lo := first; lo < end; lo += keyBlock {
		size := min(keyBlock, end-lo)
		g.pack(h.GEMM.PackBT, packed[lo*t.Dim:], h.readRows(widenedRows, t, index, lo, size), t.Dim, t.Dim, h.panel, size, true)
	}
	return packed
}

// packAlong packs rows [first, end) of a head into h.along, with room for a whole block in each panel.
func (h *head[T]) packAlong(t kernel.HeadTensor, index, first, end int) {
	h.along, h.alongSize, h.spoiled = h.area(alongDim, kernel.RoundUp(h.Keys, keyBlock)*h.padded(t.Dim)), t.Dim, nil
	g := gemm[T]{converter: h.converter}
	for lo := first; lo < end; lo += keyBlock {
		size := min(keyBlock, end-lo)
		src := h.readRows(widenedRows, t, index, lo, size)
		for j := 0; j < t.Dim; j += h.panel {
			panel := h.alongPanel(lo, size, j)
			g.pack(h.GEMM.PackB, panel, src[j:], t.Dim, size, h.panel, min(h.panel, t.Dim-j), false)
			if !isFinite(h.dot(panel, panel)) {
				h.makeFinite(panel, lo)
			}
		}
	}
}

// alongPanel is n rows of h.along from key lo on, in the panel that begins with some column.
func (h *head[T]) alongPanel(lo, n, column int) []T {
	inBlock := lo % keyBlock
	return h.along[(lo-inBlock)*h.padded(h.alongSize)+column*keyBlock+inBlock*h.panel:][:n*h.panel]
}

func isFinite[T simd.Float](v T) bool { return math.Abs(float64(v)) < math.Inf(1) }

// makeFinite keeps a hidden key from reaching a result as 0·NaN.
func (h *head[T]) makeFinite(panel []T, firstKey int) {
	for i, v := range panel {
		if isFinite(v) {
			continue
		}
		if h.spoiled == nil {
			h.spoiled = h.area(spoiledKeys, h.Keys)
			clear(h.spoiled)
		}
		panel[i], h.spoiled[firstKey+i/h.panel] = 0, 1
	}
}

// attentionTasksPerRange bunches the tasks of a small call.
func attentionTasksPerRange(c *kernel.AttentionArgs, tasks int) int {
	return kernel.CeilDiv(flopsPerTask/4, max(c.Rows()*c.Keys*c.Dim/tasks, 1))
}
