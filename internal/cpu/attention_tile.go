package cpu

import (
	"iter"
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// A tile has a row for each query of the strip, and a column for each of n keys from lo on.

func (h *head[T]) newTile(area int) []T { return h.area(area, stripRows*scorePitch) }

// multiply runs a family of microkernels on rows [first, first+n) of p. Without Init the product is not added to anything.
func (h *head[T]) multiply(family *[simd.PanelRows]func(*simd.Product[T]), p *simd.Product[T], first, n int) {
	next := &h.product
	next.B, next.Depth, next.Panels, next.ARow, next.BRow, next.CRow = p.B, p.Depth, p.Panels, p.ARow, p.BRow, p.CRow
	next.Init, next.InitRow, next.Next = h.zeros[:], 0, uintptr(address(p.B))
	for i, size := first, 0; i < first+n; i += size {
		size = kernel.EvenParts(first+n-i, simd.PanelRows, 1)
		next.A, next.C = p.A[i*p.ARow:][:(size-1)*p.ARow+p.Depth], p.C[i*p.CRow:][:(size-1)*p.CRow+p.Panels*h.panel]
		if p.Init != nil {
			next.Init, next.InitRow = next.C, p.CRow
		}
		family[size-1](next)
	}
}

// band is some queries of the strip, with how many keys of a tile the last of them reaches.
type band struct{ first, queries, keys int }

// bands yields those that reach any of n keys from lo on. Along a causal strip's diagonal each is one tile of the microkernel.
func (h *head[T]) bands(lo, n int) iter.Seq[band] {
	return func(yield func(band) bool) {
		for b := (band{}); b.first < h.count; b.first += b.queries {
			b.queries = h.count - b.first
			if h.ends[b.first] < lo+n {
				b.queries = min(b.queries, simd.PanelRows)
			}
			b.keys = min(h.ends[b.first+b.queries-1]-lo, n)
			if b.keys > 0 && !yield(b) {
				return
			}
		}
	}
}

// dots multiplies the strip's rows by packed ones, into a tile. What lies past a query's last key is stale.
func (h *head[T]) dots(area int, strip, across []T, lo, n int) []T {
	tile, dim := h.newTile(area), len(strip)/h.count
	p := simd.Product[T]{A: strip, ARow: dim, B: across[lo*dim:][:h.padded(n)*dim], Depth: dim, C: tile, CRow: scorePitch}
	for b := range h.bands(lo, n) {
		p.Panels = kernel.CeilDiv(b.keys, h.panel)
		h.multiply(&h.GEMM.Multiply, &p, b.first, b.queries)
	}
	return tile
}

// addProduct adds to sums the product of a tile and its keys' rows of h.along.
func (h *head[T]) addProduct(sums, tile []T, lo, n int) {
	p := simd.Product[T]{A: tile, ARow: scorePitch, Panels: 1, Init: sums, CRow: h.padded(h.alongSize)}
	for j := 0; j < h.alongSize; j += h.panel {
		p.B, p.C = h.alongPanel(lo, n, j), sums[j:]
		for b := range h.bands(lo, n) {
			p.Depth = b.keys
			h.multiply(&h.GEMM.Multiply, &p, b.first, b.queries)
		}
	}
}

// over makes a pass over n columns of the strip's tiles.
func (h *head[T]) over(k *simd.Kernel[T], n int, t simd.Tile[T]) {
	t.Rows, t.Cols, t.Stride = h.count, n, scorePitch
	h.run(k, t)
}

// keptProduct sets out to x·y, or to 0 where y is.
func (h *head[T]) keptProduct(out, x, y []T, n int) {
	h.over(&h.KeptProduct, n, simd.Tile[T]{X: x, Y: y, Out: out, A: h.zeros[:], K: 1})
}

// scores gives a tile of scores over h.gain, with −Inf where they are hidden. Under a cap, it leaves the square of each tanh in any tanhSquared.
func (h *head[T]) scores(queries, tanhSquared []T, lo, n int) []T {
	s := h.dots(scoreTile, queries, h.keys, lo, n)
	if h.Masks.Cap != 0 {
		h.over(&h.Tanh, n, simd.Tile[T]{X: s, Out: s, K: T(tanhGain * h.Scale / h.Masks.Cap)})
		if tanhSquared != nil {
			h.keptProduct(tanhSquared, s, s, n)
		}
	}
	if h.gain != h.factor {
		fill(h.b[:h.count], T(h.factor))
		h.over(&h.Affine, n, simd.Tile[T]{X: s, Out: s, A: h.zeros[:], B: h.b[:], C: h.zeros[:]})
	}
	if g := h.masker; g != nil {
		g.skipped = lo
		for i := 0; i < h.count; i += g.count {
			g.first, g.count = h.row+i, min(chunk/scorePitch, h.count-i)
			g.loadMasked(s[i*scorePitch:], bufferOf(s[i*scorePitch:]), 0, n)
		}
	}
	for i := 0; i < h.count && h.ends[i] < lo+n; i++ {
		fill(s[i*scorePitch:][max(h.ends[i]-lo, 0):n], T(math.Inf(-1)))
	}
	for i := h.count - 1; i >= 0 && h.starts[i] > lo; i-- {
		fill(s[i*scorePitch:][:min(h.starts[i]-lo, n)], T(math.Inf(-1)))
	}
	return s
}

// dropoutFactors gives a tile of 0 and 1/(1 − rate), or nil if there is no dropout.
func (h *head[T]) dropoutFactors(lo, n int) []T {
	d := &h.Dropout
	if !d.Seed.Present() {
		return nil
	}
	const low = 1<<kernel.DrawBits - 1
	tile, counter := h.newTile(dropoutTile), kernel.SplitMix64(kernel.SplitMix64(uint64(d.Seed.Index(0)))+d.Stream)
	least, factors := uint64(d.Least()), [2]T{0, T(1 / (1 - d.Rate))}
	for i := range h.count {
		element, row := (h.row+i)*h.Keys+lo, tile[i*scorePitch:][:n+1]
		next, j := counter+uint64(element/2), 0
		if element%2 == 1 {
			row[0] = factors[(least-1-kernel.SplitMix64(next)>>32&low)>>63]
			next, j = next+1, 1
		}
		for ; j < n; j, next = j+2, next+1 {
			draws := kernel.SplitMix64(next)
			row[j], row[j+1] = factors[(least-1-draws&low)>>63], factors[(least-1-draws>>32&low)>>63]
		}
	}
	return tile
}
