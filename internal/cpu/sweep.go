package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

const (
	// grain is the fewest elements worth handing to another goroutine.
	grain = 1 << 14
	// chunk is the most elements of an operand that are taken together, to stay in the first-level cache.
	chunk = 2048
	// prefetchedBytes is the longest row that is fetched while the one before it is
	// worked on. A loss has fewer rows in the cache at once, so its rows may be longer.
	prefetchedBytes, prefetchedLossBytes = 64 << 10, 256 << 10
	// streamBytes is the size from which an output cannot stay in cache, and is
	// written past it to save reading each line first.
	streamBytes = 24 << 20
	// stripAlign is a bundle of the widest vectors.
	stripAlign = 64
)

// sweep cuts lines into groups and calls visit on each, in parallel. No line's
// arithmetic depends on the number of workers.
func (e engine[T]) sweep(s kernel.Sweep, visit func(g *group[T])) {
	switch p := planFor(s); {
	case p.transposed:
		e.sweepTransposed(s, p, visit)
	case p.columns:
		e.sweepColumns(s, p, visit)
	default:
		e.sweepRows(s, p, visit)
	}
}

func (e engine[T]) sweepRows(s kernel.Sweep, p plan, visit func(g *group[T])) {
	perGroup, prefetched := min(max(chunk/s.Length, 1), maxLines), prefetchedBytes
	if s.Loss {
		prefetched = prefetchedLossBytes
	}
	if s.Loss || p.split || p.online {
		perGroup = 1
	}
	groups := func(lo, hi int) {
		g := e.newGroup(s, p)
		defer g.release()
		g.stride, g.tensorStride = s.Length, s.Length
		for i := lo; i < hi; i++ {
			g.first, g.length = i*perGroup, s.Length
			g.count, g.offset = min(perGroup, s.Outer-g.first), g.first*max(s.Length, s.Pitch)
			if !p.split && !p.online && s.Length*s.Type.Size() <= prefetched {
				g.ahead = g.count * max(s.Length, s.Pitch)
			}
			visit(g)
		}
	}
	if p.split {
		groups(0, s.Outer)
		return
	}
	parallel.Ranges(kernel.CeilDiv(s.Outer, perGroup), grain/(perGroup*s.Length), groups)
}

func (e engine[T]) sweepTransposed(s kernel.Sweep, p plan, visit func(g *group[T])) {
	width := min(max(chunk/s.Length/stripAlign, 1)*stripAlign, maxLines)
	parallel.Ranges(kernel.CeilDiv(s.Outer, width), grain/(width*s.Length), func(lo, hi int) {
		g := e.newGroup(s, p)
		defer g.release()
		g.packs, g.tensorStride = true, s.Length
		for i := lo; i < hi; i++ {
			g.first, g.count = i*width, min(width, s.Outer-i*width)
			g.offset, g.stride = g.first*s.Length, g.count
			visit(g)
		}
	})
}

func (e engine[T]) sweepColumns(s kernel.Sweep, p plan, visit func(g *group[T])) {
	// Wide strips, since memory gives long runs far faster than a narrow strip gains from the cache.
	width := min(maxLines, kernel.CeilDiv(s.Count(), parallel.Workers()))
	width = min(max(width/stripAlign, 1)*stripAlign, s.Inner)
	strips := kernel.CeilDiv(s.Inner, width)
	parallel.Ranges(s.Outer*strips, grain/(width*s.Length), func(lo, hi int) {
		g := e.newGroup(s, p)
		defer g.release()
		g.packs, g.stride, g.tensorStride = s.Type.IsHalf(), s.Inner, s.Inner
		for i := lo; i < hi; i++ {
			outer, column := i/strips, i%strips*width
			g.first, g.count = outer*s.Inner+column, min(width, s.Inner-column)
			if g.offset = outer*s.Length*s.Inner + column; g.packs {
				g.stride = g.count
			}
			visit(g)
		}
	})
}

// sweepElements covers n elements with rows of one group each, for elementwise work.
func (e engine[T]) sweepElements(n int, visit func(g *group[T])) {
	parallel.Ranges(kernel.CeilDiv(n, chunk), grain/chunk, func(lo, hi int) {
		g := e.newGroup(kernel.Sweep{}, plan{})
		defer g.release()
		g.count = 1
		for i := lo; i < hi; i++ {
			g.offset = i * chunk
			g.length = min(chunk, n-g.offset)
			visit(g)
		}
	})
}

func (e engine[T]) newGroup(s kernel.Sweep, p plan) *group[T] {
	return &group[T]{
		Set: e.Set, converter: e.converter(), pool: e.scratch, plan: p, length: s.Length,
		streams: !s.Type.IsHalf() && s.Size()*sizeOf[T]() >= streamBytes && simd.StreamingPays(parallel.Workers()),
	}
}

func (g *group[T]) release() {
	if g.streams {
		simd.Fence()
	}
	g.pool.put(g.scratch)
}
