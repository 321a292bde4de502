package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// The numbers that the forward pass saves. Each plane has one for each query.
const (
	savedShifts = iota
	savedNorms  // which make probabilities of the exponentials; 0 for a query that sees nothing
	savedSinkShares
)

// saved is the strip's part of a plane.
func (h *head[T]) saved(c *kernel.Attention, plane int) []T {
	return kernel.Elements[T](c.Saved)[plane*h.Rows()+h.row:][:h.count]
}

// attentionLoop has a task for each part of the queries of each head of keys.
type attentionLoop[T simd.Float] struct {
	e              engine[T]
	c              kernel.Attention
	parts, perPart int
}

func (e engine[T]) attention(c kernel.Attention) {
	// Cutting a head's queries repeats its packing, so it is done only to keep the workers busy.
	heads, strips := c.KeyBatch()*c.KeyHeads, kernel.CeilDiv(c.Queries, stripRows)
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
		firstKey, endKey := h.seenBy(index, lo, hi)
		h.keys = h.packAcross(keysAcross, c.OfKeys(c.K, c.KStrides), index, firstKey, endKey)
		h.packAlong(c.OfValues(c.V, c.VStrides), index, firstKey, endKey)
		h.strips(index, lo, hi, func() { h.forward(c, index) })
	}
}

func (h *head[T]) forward(c *kernel.Attention, index int) {
	var totals [stripRows]float64
	queries, sums := h.readStrip(widenedRows, c.OfQueries(c.Q, c.QStrides)), h.newSums()
	peaks, shifts, decays, parts := h.c[:h.count], h.saved(c, savedShifts), h.b[:h.count], h.acc[:h.count]
	fill(peaks, T(math.Inf(-1)))
	clear(shifts)
	for lo, n := range h.tiles() {
		s := h.scores(queries, nil, lo, n)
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
			h.scaleSums(sums, decays)
		}
		if h.spoiled != nil {
			h.addSpoiled(sums, s, index, lo, n)
		}
		clear(parts)
		h.over(&h.ExpStore, n, simd.Tile[T]{X: s, Out: s, A: shifts, K: T(h.gain * math.Log2E), Acc: parts})
		for i, part := range parts {
			totals[i] += float64(part)
		}
		if factors := h.dropoutFactors(lo, n); factors != nil {
			h.keptProduct(s, s, factors, n)
		}
		h.addProduct(sums, s, lo, n)
	}
	h.saveTotals(c, totals[:h.count])
	h.storeStrip(c.OfResults(c.Out, c.OutStrides), sums, h.saved(c, savedNorms))
}

// addSpoiled gives the elements of V that packing left out to the queries that see them. No weight would make one finite.
func (h *head[T]) addSpoiled(sums, scores []T, index, lo, n int) {
	values := h.OfValues(h.V, h.VStrides)
	for j, spoiled := range h.spoiled[lo:][:n] {
		for i := 0; spoiled != 0 && i < h.count; i++ {
			if scores[i*scorePitch+j] == T(math.Inf(-1)) {
				continue
			}
			sum := sums[i*h.padded(values.Dim):]
			for d, v := range h.readRows(widenedUpstream, values, index, lo+j, 1) {
				if !isFinite(v) {
					sum[d] += v
				}
			}
		}
	}
}

// saveTotals takes the sum of each query's exponentials.
func (h *head[T]) saveTotals(c *kernel.Attention, totals []float64) {
	shifts, norms := h.saved(c, savedShifts), h.saved(c, savedNorms)
	for i, total := range totals {
		peak, sink := h.gain*float64(shifts[i]), sinkOf(&h.Masks, h.row+i)
		norm, share := withSink(total, peak, sink)
		norms[i] = T(norm)
		if h.Masks.Sinks.Present() {
			h.saved(c, savedSinkShares)[i] = T(share)
		}
		if c.LSE.Present() {
			kernel.Elements[T](c.LSE)[h.row+i] = T(logAddExp(peak+math.Log(total), sink))
		}
	}
}

func logAddExp(a, b float64) float64 {
	high, low := max(a, b), min(a, b)
	if math.IsInf(high, 0) {
		return high
	}
	return high + math.Log1p(math.Exp(low-high))
}
