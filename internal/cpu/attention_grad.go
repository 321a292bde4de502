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
	dBias                  []T // the task's lane
	sinkTerms              []T // one for each query of the call
}

// attentionGradLoop gives each head of keys to one task, so that its sums go in one order.
type attentionGradLoop[T simd.Float] struct {
	e                engine[T]
	c                kernel.AttentionGrad
	lanes            biasLanes
	dBias, sinkTerms []T
}

func (e engine[T]) attentionGrad(c kernel.AttentionGrad) {
	l := attentionGradLoop[T]{e: e, c: c, lanes: biasLanesFor(&c)}
	if c.DBias.Present() || c.DSinks.Present() {
		size := l.lanes.count*c.DBias.Len + c.Rows()
		lent := borrow(size * sizeOf[T]())
		defer lentScratch.Put(lent)
		memory := kernel.Elements[T](lent.Slice(0, size*sizeOf[T]()))
		l.sinkTerms, l.dBias = memory[:c.Rows()], memory[c.Rows():]
		clear(l.dBias)
	}
	tasks := l.lanes.tasks()
	parallel.LoopBy(tasks, attentionTasksPerRange(&c.AttentionArgs, tasks), l)
	if c.DBias.Present() {
		e.sumLanes(c.DBias, l.dBias)
	}
	if c.DSinks.Present() {
		sumSinkTerms(&c, l.sinkTerms)
	}
}

func (l *attentionGradLoop[T]) Run(lo, hi int) {
	c := &l.c
	g := headGrad[T]{head: l.e.newHead(&c.AttentionArgs), sinkTerms: l.sinkTerms}
	defer g.release()
	size := kernel.CeilDiv(c.Keys, keyBlock) * scorePitch
	g.dKeys, g.dValues = g.area(keyGradSums, size*c.Dim), g.area(valueGradSums, size*c.ValueSize())
	for task := lo; task < hi; task++ {
		g.dBias = l.dBias[task%l.lanes.count*c.DBias.Len:][:c.DBias.Len]
		for index := range l.lanes.heads(task) {
			g.backwardOfHead(c, index)
		}
	}
}

func (g *headGrad[T]) backwardOfHead(c *kernel.AttentionGrad, index int) {
	first, end := g.seenBy(index, 0, c.Queries)
	keys := c.OfKeys(c.K, c.KStrides)
	g.values = g.packAcross(valuesAcross, c.OfValues(c.V, c.VStrides), index, first, end)
	g.keys = g.packAcross(keysAcross, keys, index, first, end)
	g.packAlong(keys, index, first, end)
	clear(g.dKeys)
	clear(g.dValues)
	g.strips(index, 0, c.Queries, func() { g.backward(c) })
	g.storeTransposed(c.OfKeys(c.DK, c.DKStrides), g.dKeys, index, c.Scale)
	g.storeTransposed(c.OfValues(c.DV, c.DVStrides), g.dValues, index, 1)
}

// deltas gives what the gradient of each of a query's scores loses for the denominator's sake.
func (g *headGrad[T]) deltas(c *kernel.AttentionGrad, upstream []T) []T {
	deltas, out := g.c[:g.count], g.readStrip(widenedRows, c.OfResults(c.Out, c.OutStrides))
	clear(deltas)
	g.run(&g.Dot, simd.Tile[T]{X: upstream, Y: out, Acc: deltas, Rows: g.count, Cols: g.ValueSize(), Stride: g.ValueSize()})
	for i := 0; c.DLSE.Present() && i < g.count; i++ {
		deltas[i] -= kernel.Elements[T](c.DLSE)[g.row+i]
	}
	for i := 0; c.DSinks.Present() && i < g.count; i++ {
		g.sinkTerms[g.row+i] = -deltas[i] * g.saved(&c.Attention, savedSinkShares)[i]
	}
	return deltas
}

func (g *headGrad[T]) backward(c *kernel.AttentionGrad) {
	shifts, norms := g.saved(&c.Attention, savedShifts), g.saved(&c.Attention, savedNorms)
	upstream := g.readStrip(widenedUpstream, c.OfResults(c.DOut, c.DOutStrides))
	deltas := g.deltas(c, upstream)
	queries, sums := g.readStrip(widenedRows, c.OfQueries(c.Q, c.QStrides)), g.newSums()
	transposed := g.area(transposedStrips, len(queries)+len(upstream))
	queriesDown, upstreamDown := transposed[:len(queries)], transposed[len(queries):]
	g.transposeByStrips(g.Set, queriesDown, g.count, queries, g.Dim, g.count, g.Dim)
	g.transposeByStrips(g.Set, upstreamDown, g.count, upstream, g.ValueSize(), g.count, g.ValueSize())
	var tanhSquared []T
	if g.Masks.Cap != 0 {
		tanhSquared = g.newTile(tanhSquaredTile)
	}
	for lo, n := range g.tiles() {
		p := g.scores(queries, tanhSquared, lo, n)
		g.over(&g.ExpAffine, n, simd.Tile[T]{X: p, Out: p, A: shifts, B: norms, C: g.zeros[:], K: T(g.gain * math.Log2E)})
		dScores, weights := g.dots(scoreGradTile, upstream, g.values, lo, n), p
		if factors := g.dropoutFactors(lo, n); factors != nil {
			g.keptProduct(dScores, dScores, factors, n)
			g.keptProduct(factors, p, factors, n)
			weights = factors
		}
		g.over(&g.KeptProduct, n, simd.Tile[T]{X: dScores, Y: p, Out: dScores, A: deltas, K: 1})
		if c.DV.Present() {
			g.addTransposed(g.dValues, upstreamDown, weights, lo, n)
		}
		if c.DBias.Present() {
			g.addToBias(dScores, lo, n)
		}
		if tanhSquared != nil {
			fill(g.a[:g.count], 1)
			g.over(&g.KeptProduct, n, simd.Tile[T]{X: tanhSquared, Y: dScores, Out: dScores, A: g.a[:], K: -1})
		}
		if c.DK.Present() {
			g.addTransposed(g.dKeys, queriesDown, dScores, lo, n)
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

// addTransposed adds strip·tile, where strip has a column for each query, to the sums of the tile's keys.
func (g *headGrad[T]) addTransposed(sums, strip, tile []T, lo, n int) {
	for i := 0; n < g.padded(n) && i < g.count; i++ {
		clear(tile[i*scorePitch:][n:g.padded(n)])
	}
	dim := len(strip) / g.count
	p := simd.Product[T]{ARow: g.count, BRow: scorePitch, Init: sums, CRow: scorePitch}
	for j, first := 0, 0; j < n; j += p.Panels * g.panel {
		for g.ends[first] <= lo+j { // the queries that end before these keys add nothing
			first++
		}
		p.A, p.B, p.C = strip[first:], tile[first*scorePitch+j:], sums[lo/keyBlock*scorePitch*dim+lo%keyBlock+j:]
		p.Depth, p.Panels = g.count-first, kernel.CeilDiv(min(g.ends[first]-lo, n)-j, g.panel)
		g.multiply(&g.GEMM.MultiplyInPlace, &p, 0, dim)
	}
}

func (g *headGrad[T]) storeTransposed(to kernel.HeadTensor, sums []T, index int, factor float64) {
	for lo := 0; to.Present() && lo < g.Keys; lo += keyBlock {
		at, n := to.Offset(index, lo), min(keyBlock, g.Keys-lo)
		block, out, pitch := sums[lo/keyBlock*scorePitch*to.Dim:], g.area(widenedRows, n*to.Dim), to.Dim
		if to.Type == typeOf[T]() {
			out, pitch = kernel.Elements[T](to.Buffer)[at:], to.Position
		}
		if factor != 1 {
			fill(g.b[:to.Dim], T(factor))
			g.run(&g.Affine, simd.Tile[T]{X: block, Out: block, A: g.zeros[:], B: g.b[:], C: g.zeros[:], Rows: to.Dim, Cols: n, Stride: scorePitch})
		}
		g.transposeByStrips(g.Set, out, pitch, block, scorePitch, to.Dim, n)
		if to.Type != typeOf[T]() {
			g.narrow(to.Buffer, out, rectangle{at, n, to.Dim, to.Position, to.Dim})
		}
	}
}

func sumSinkTerms[T simd.Float](c *kernel.AttentionGrad, terms []T) {
	for head := range c.Heads {
		var sum float64
		for entry := range c.Batch {
			for _, term := range terms[(entry*c.Heads+head)*c.Queries:][:c.Queries] {
				sum += float64(term)
			}
		}
		c.DSinks.SetFloat(head, sum)
	}
}
