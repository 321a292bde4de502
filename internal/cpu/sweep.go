package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

const (
	// grain is the fewest elements worth handing to another goroutine.
	grain = 1 << 14
	// tileBytes of short rows are taken together, to stay in the first-level cache.
	tileBytes = 8 << 10
	// prefetchedBytes is the longest row that is fetched while the one before it is
	// worked on. A loss has fewer rows in the cache at once, so its rows may be longer.
	prefetchedBytes, prefetchedLossBytes = 64 << 10, 256 << 10
	// stripBytes bounds a strip of columns, so that its later passes hit the cache.
	stripBytes = 4 << 20
	// streamBytes is the size from which an output cannot stay in cache, and is
	// written past it to save reading each line first.
	streamBytes = 24 << 20
)

// sweep cuts lines into groups and calls visit on each, in parallel. The
// arithmetic of a line does not depend on its group, so neither does it depend
// on the number of workers.
func (e engine[T]) sweep(lines kernel.Lines, visit func(g *group[T])) {
	switch {
	case lines.Inner > 1:
		e.sweepColumns(lines, visit)
	case lines.Outer < 2*parallel.Workers() && lines.Length >= 4*grain && parallel.Workers() > 1:
		e.visitRows(lines, 0, lines.Outer, 1, true, visit)
	default:
		e.sweepRows(lines, min(max(tileBytes/sizeOf[T]()/lines.Length, 1), maxLines), visit)
	}
}

// sweepEachRow is sweep with one row to a group.
func (e engine[T]) sweepEachRow(rows, length int, visit func(g *group[T])) {
	lines := kernel.Lines{Outer: rows, Length: length, Inner: 1}
	if length*sizeOf[T]() >= tileBytes {
		e.sweep(lines, visit)
		return
	}
	e.sweepRows(lines, 1, visit)
}

func (e engine[T]) sweepRows(lines kernel.Lines, perGroup int, visit func(g *group[T])) {
	parallel.Ranges(lines.Outer, grain/lines.Length, func(lo, hi int) {
		e.visitRows(lines, lo, hi, perGroup, false, visit)
	})
}

func (e engine[T]) visitRows(lines kernel.Lines, lo, hi, perGroup int, split bool, visit func(g *group[T])) {
	g := e.newGroup(lines)
	defer g.release()
	g.stride, g.split = lines.Length, split
	for g.first = lo; g.first < hi; g.first += perGroup {
		g.count, g.offset = min(perGroup, hi-g.first), g.first*lines.Length
		if !split && lines.Length*sizeOf[T]() <= prefetchedBytes {
			g.ahead = g.count * lines.Length
		}
		visit(g)
	}
}

func (e engine[T]) sweepColumns(lines kernel.Lines, visit func(g *group[T])) {
	const align = 64 // a bundle of the widest vectors
	width := min(maxLines, stripBytes/sizeOf[T]()/lines.Length, ceilDiv(lines.Count(), parallel.Workers()))
	width = min(max(width/align, 1)*align, lines.Inner)
	strips := ceilDiv(lines.Inner, width)
	parallel.Ranges(lines.Outer*strips, grain/(width*lines.Length), func(lo, hi int) {
		g := e.newGroup(lines)
		defer g.release()
		g.columns, g.stride = true, lines.Inner
		for i := lo; i < hi; i++ {
			outer, column := i/strips, i%strips*width
			g.first, g.count = outer*lines.Inner+column, min(width, lines.Inner-column)
			g.offset = outer*lines.Length*lines.Inner + column
			visit(g)
		}
	})
}

// sweepElements covers n elements with rows of one group each, for elementwise work.
func (e engine[T]) sweepElements(n int, visit func(g *group[T])) {
	block := tileBytes / sizeOf[T]()
	parallel.Ranges(ceilDiv(n, block), grain/block, func(lo, hi int) {
		g := e.newGroup(kernel.Lines{})
		defer g.release()
		g.count = 1
		for i := lo; i < hi; i++ {
			g.offset = i * block
			g.length = min(block, n-g.offset)
			visit(g)
		}
	})
}

func (e engine[T]) newGroup(lines kernel.Lines) *group[T] {
	return &group[T]{
		Set: e.Set, scratch: e.scratch.get(), pool: e.scratch,
		length: lines.Length, streams: lines.Size()*sizeOf[T]() >= streamBytes && simd.StreamingPays(parallel.Workers()),
	}
}

func (g *group[T]) release() {
	if g.streams {
		simd.Fence()
	}
	g.pool.put(g.scratch)
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }
