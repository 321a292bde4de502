package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// headGrad is a head with the sums of its keys' and values' gradients. Each is transposed, a block of keys at a time.
type headGrad[T simd.Float] struct {
	head[T]
	values, dKeys, dValues []T
}

// attentionGradLoop gives each head of keys to one task, so that its sums go in one order.
type attentionGradLoop[T simd.Float] struct {
	e engine[T]
	c kernel.AttentionGrad
}

func (e engine[T]) attentionGrad(c kernel.AttentionGrad) {
	heads := c.Batch * c.KeyHeads
	parallel.LoopBy(heads, attentionTasksPerRange(&c.AttentionArgs, heads), attentionGradLoop[T]{e, c})
}

func (l *attentionGradLoop[T]) Run(lo, hi int) {
	c := &l.c
	g := headGrad[T]{head: l.e.newHead(&c.AttentionArgs)}
	defer g.release()
	seen, size := g.visible(c.Queries-1), kernel.CeilDiv(c.Keys, keyBlock)*scorePitch*c.Dim
	keys, values := c.OfKeys(c.K, c.KStrides), c.OfKeys(c.V, c.VStrides)
	g.dKeys, g.dValues = g.area(keyGradSums, size), g.area(valueGradSums, size)
	for index := lo; index < hi; index++ {
		g.values = g.packAcross(valuesAcross, values, index, seen)
		g.keys, g.along = g.packAcross(keysAcross, keys, index, seen), g.packAlong(keys, index, seen)
		g.makeKeysFinite(seen)
		clear(g.dKeys)
		clear(g.dValues)
		g.strips(index, 0, c.Queries, func(seen int) { g.backward(c, seen) })
		g.storeTransposed(c.OfKeys(c.DK, c.DKStrides), g.dKeys, index, c.Scale)
		g.storeTransposed(c.OfKeys(c.DV, c.DVStrides), g.dValues, index, 1)
	}
}

// makeKeysFinite keeps a hidden key from reaching the queries' gradient as 0·NaN.
func (h *head[T]) makeKeysFinite(seen int) {
	for lo := 0; lo < seen; lo += keyBlock {
		for j := 0; j < h.Dim; j += h.panel {
			keys := h.along[lo*h.paddedDim+j*keyBlock:][:min(keyBlock, seen-lo)*h.panel]
			if float64(h.dot(keys, keys)) < math.Inf(1) {
				continue
			}
			for i, k := range keys {
				if !(math.Abs(float64(k)) < math.Inf(1)) {
					keys[i] = 0
				}
			}
		}
	}
}

func (g *headGrad[T]) backward(c *kernel.AttentionGrad, seen int) {
	size, saved := g.count*g.Dim, kernel.Elements[T](c.Saved)
	shifts, norms, deltas := saved[g.row:][:g.count], saved[len(saved)/2+g.row:][:g.count], g.c[:g.count]
	upstream := g.readStrip(widenedUpstream, c.DOut, c.DOutStrides)
	clear(deltas)
	g.run(&g.Dot, simd.Tile[T]{X: upstream, Y: g.readStrip(widenedRows, c.Out, c.OutStrides), Acc: deltas, Rows: g.count, Cols: g.Dim, Stride: g.Dim})
	queries, sums, transposed := g.readStrip(widenedRows, c.Q, c.QStrides), g.area(stripSums, g.count*g.paddedDim), g.area(transposedStrips, 2*size)
	transpose(transposed, queries, g.count, g.Dim)
	transpose(transposed[size:], upstream, g.count, g.Dim)
	clear(sums)
	for lo := 0; lo < seen; lo += keyBlock {
		n := min(keyBlock, seen-lo)
		p := g.scores(queries, lo, n)
		g.over(&g.ExpAffine, n, simd.Tile[T]{X: p, Out: p, A: shifts, B: norms, C: g.zeros[:], K: T(g.gain * math.Log2E)})
		if c.DV.Present() {
			g.addTransposed(g.dValues, transposed[size:], p, lo, n)
		}
		dScores := g.dots(scoreGradTile, upstream, g.values, lo, n)
		g.over(&g.KeptProduct, n, simd.Tile[T]{X: dScores, Y: p, Out: dScores, A: deltas, K: 1})
		if c.DK.Present() {
			g.addTransposed(g.dKeys, transposed, dScores, lo, n)
		}
		if c.DQ.Present() {
			g.addProduct(sums, dScores, lo, n)
		}
	}
	if c.DQ.Present() {
		fill(g.b[:g.count], T(g.Scale))
		g.storeStrip(c.OfQueries(c.DQ, c.DQStrides), sums, g.b[:])
	}
}

// addTransposed adds strip·tile, where strip is Dim × count, to the block of sums that begins at key lo.
func (g *headGrad[T]) addTransposed(sums, strip, tile []T, lo, n int) {
	for i := 0; n < g.padded(n) && i < g.count; i++ {
		clear(tile[i*scorePitch:][n:g.padded(n)])
	}
	g.multiply(&g.GEMM.MultiplyInPlace, simd.Product[T]{
		A: strip, ARow: g.count, B: tile, BRow: scorePitch, Depth: g.count, Panels: g.padded(n) / g.panel,
		C: sums[lo/keyBlock*scorePitch*g.Dim:], Init: sums, CRow: scorePitch,
	}, g.Dim)
}

func (g *headGrad[T]) storeTransposed(to kernel.HeadTensor, sums []T, index int, factor float64) {
	for lo := 0; to.Present() && lo < g.Keys; lo += keyBlock {
		at, n := to.Offset(index, lo), min(keyBlock, g.Keys-lo)
		block, out, pitch := sums[lo/keyBlock*scorePitch*g.Dim:], g.area(widenedRows, n*g.Dim), g.Dim
		if to.Type == typeOf[T]() {
			out, pitch = kernel.Elements[T](to.Buffer)[at:], to.Position
		}
		for key := range n {
			row := out[key*pitch:][:g.Dim]
			for j := range row {
				row[j] = block[j*scorePitch+key] * T(factor)
			}
		}
		if to.Type != typeOf[T]() {
			g.narrow(to.Buffer, out, rectangle{at, n, g.Dim, to.Position, g.Dim})
		}
	}
}
