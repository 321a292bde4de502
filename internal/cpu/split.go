package cpu

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// Under the split plan a group is one long row, and the workers share each pass over it.

// fork returns a copy of g for another worker, with scratch memory of its own. The caller must release it.
func (g *group[T]) fork() *group[T] {
	s := g.pool.get()
	s.group = *g
	s.group.scratch = s
	return &s.group
}

// rowBlocks is [lo, hi) of a group's one row, in blocks of rowBlock that each give width results.
type rowBlocks[T simd.Float] struct {
	lo, hi, width int
	count         int
	results       []T
}

// blocks keeps the results in g.partials, until its next call.
func (g *group[T]) blocks(lo, hi, width int) rowBlocks[T] {
	count := kernel.CeilDiv(max(hi-lo, 0), rowBlock)
	g.partials = slices.Grow(g.partials[:0], count*width)[:count*width]
	return rowBlocks[T]{lo, hi, width, count, g.partials}
}

func (b *rowBlocks[T]) at(i int) (lo, hi int, results []T) {
	return b.lo + i*rowBlock, min(b.lo+(i+1)*rowBlock, b.hi), b.results[i*b.width:][:b.width]
}

// reduceSplit runs a reducing pass over each block of a split row.
func (g *group[T]) reduceSplit(p *pass[T], lo, hi int, neutral T) []T {
	blocks := g.blocks(lo, hi, 1)
	fill(blocks.results, neutral)
	parallel.Loop(blocks.count, grain/rowBlock, splitReduction[T]{g, *p, blocks})
	return blocks.results
}

type splitReduction[T simd.Float] struct {
	row    *group[T]
	pass   pass[T]
	blocks rowBlocks[T]
}

func (s *splitReduction[T]) Run(first, last int) {
	g := s.row.fork()
	defer g.release()
	for i := first; i < last; i++ {
		lo, hi, result := s.blocks.at(i)
		g.run(&s.pass, lo, hi, result)
	}
}

func (g *group[T]) applySplit(p *pass[T]) {
	parallel.Loop(kernel.CeilDiv(g.length, chunk), grain/chunk, splitPass[T]{g, *p})
}

type splitPass[T simd.Float] struct {
	row  *group[T]
	pass pass[T]
}

func (s *splitPass[T]) Run(first, last int) {
	g := s.row.fork()
	defer g.release()
	g.run(&s.pass, first*chunk, min(last*chunk, g.length), nil)
}
