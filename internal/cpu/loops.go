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
	// prefetchedBytes is the longest row that is fetched while the one before it is worked on.
	prefetchedBytes = 256 << 10
	// streamBytes is the size from which an output cannot stay in cache, and is
	// written past it to save reading each line first.
	streamBytes = 24 << 20
	// stripAlign is a bundle of the widest vectors.
	stripAlign = 64
)

// groupBody is a pointer to the body of a loop over groups. Like a parallel.Body it is
// a struct B, so that the loop allocates nothing, and all workers share one copy of it.
type groupBody[T simd.Float, B any] interface {
	*B
	RunGroup(g *group[T])
}

// forLines cuts lines into groups and runs body on each, in parallel. No line's
// arithmetic depends on the number of workers.
func forLines[T simd.Float, B any, P groupBody[T, B]](e engine[T], s kernel.Problem, body B) {
	forGroups[T, B, P](e, partitionOf(s, planFor(s)), body)
}

// forGroups is forLines with a given partition.
func forGroups[T simd.Float, B any, P groupBody[T, B]](e engine[T], p partition, body B) {
	parallel.Loop(p.groups, p.grain, groupLoop[T, B, P]{e, p, body})
}

type groupLoop[T simd.Float, B any, P groupBody[T, B]] struct {
	engine    engine[T]
	partition partition
	body      B
}

func (l *groupLoop[T, B, P]) Run(lo, hi int) {
	g := l.engine.newGroup()
	defer g.release()
	for i := lo; i < hi; i++ {
		g.moveTo(&l.partition, i)
		P(&l.body).RunGroup(g)
	}
}

// forElements covers n elements with rows of one group each, for elementwise work.
func forElements[T simd.Float, B any, P groupBody[T, B]](e engine[T], n int, body B) {
	parallel.Loop(kernel.CeilDiv(n, chunk), grain/chunk, elementLoop[T, B, P]{e, n, body})
}

type elementLoop[T simd.Float, B any, P groupBody[T, B]] struct {
	engine engine[T]
	n      int
	body   B
}

func (l *elementLoop[T, B, P]) Run(lo, hi int) {
	g := l.engine.newGroup()
	defer g.release()
	g.count = 1
	for i := lo; i < hi; i++ {
		g.offset = i * chunk
		g.length = min(chunk, l.n-g.offset)
		P(&l.body).RunGroup(g)
	}
}

// newGroup returns an empty group with scratch memory, in which it lies itself. The caller must release it.
func (e engine[T]) newGroup() *group[T] {
	c := e.converter()
	g := &c.group
	g.Set, g.converter, g.pool = e.Set, c, e.scratch
	return g
}

func (g *group[T]) release() {
	if g.streams {
		simd.Fence()
	}
	g.pool.put(g.scratch)
}
