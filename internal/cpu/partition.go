package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// partition cuts the lines of a tensor into groups.
type partition struct {
	kernel.Lines
	plan
	groups     int
	width      int  // lines in a whole group
	grain      int  // the fewest groups worth handing to another goroutine
	packs      bool // as in group
	prefetches bool // the cache can hold a group and the next
	streams    bool // results are written past the cache
}

func partitionOf(s kernel.Problem, how plan) partition {
	p := partition{Lines: s.Lines, plan: how}
	p.streams = !s.Type.IsHalf() && s.Size()*s.Type.Size() >= streamBytes && simd.StreamingPays(parallel.Workers())
	switch {
	case p.transposed:
		p.width = min(max(chunk/s.Length/stripAlign, 1)*stripAlign, maxLines)
		p.groups, p.packs = kernel.CeilDiv(s.Outer, p.width), true
	case p.columns:
		// Wide strips, since memory gives long runs far faster than a narrow strip gains from the cache.
		widest := min(maxLines, kernel.CeilDiv(s.Count(), parallel.Workers()))
		p.width = min(max(widest/stripAlign, 1)*stripAlign, s.Inner)
		p.groups, p.packs = s.Outer*kernel.CeilDiv(s.Inner, p.width), s.Type.IsHalf()
	case p.split || p.online:
		p.groups, p.width = s.Outer, 1
	default:
		p.width = min(max(chunk/s.Length, 1), maxLines)
		if s.Loss {
			p.width = 1
		}
		p.groups = kernel.CeilDiv(s.Outer, p.width)
		p.prefetches = s.Length*s.Type.Size() <= prefetchedBytes
	}
	p.grain = grain / (p.width * s.Length)
	if p.split { // the workers share each row instead
		p.grain = p.groups
	}
	return p
}

// moveTo makes g the i-th group of p.
func (g *group[T]) moveTo(p *partition, i int) {
	g.plan, g.length, g.packs, g.streams = p.plan, p.Length, p.packs, p.streams
	if p.columns && !p.transposed {
		strips := kernel.CeilDiv(p.Inner, p.width)
		outer, column := i/strips, i%strips*p.width
		g.first, g.count = outer*p.Inner+column, min(p.width, p.Inner-column)
		g.offset, g.tensorStride = outer*p.Length*p.Inner+column, p.Inner
	} else {
		pitch := max(p.Length, p.Pitch)
		g.first, g.count = i*p.width, min(p.width, p.Outer-i*p.width)
		g.offset, g.tensorStride = g.first*pitch, p.Length
		if p.prefetches {
			g.ahead = g.count * pitch
		}
	}
	g.stride = g.tensorStride
	if p.packs {
		g.stride = g.count
	}
}
