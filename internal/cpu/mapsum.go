package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// rowParts cuts rows into fixed parts whose columns are summed apart, so that the number of workers does not matter.
// A part is a multiple of unit rows.
func rowParts(rows, width, unit int) (parts, perPart int) {
	perPart = kernel.RoundUp(max(grain/width, int(math.Sqrt(float64(rows))), 1), unit)
	return kernel.CeilDiv(rows, perPart), perPart
}

// sumParts adds up the rows of partials, if total is present.
func (e engine[T]) sumParts(total kernel.Buffer, partials []T) error {
	if !total.Present() {
		return nil
	}
	lines := kernel.Lines{Outer: 1, Length: len(partials) / total.Len, Inner: total.Len}
	return e.reduce(kernel.Reduce{Lines: lines, X: bufferOf(partials), Y: total})
}

// idleMapsThatSum outlasts collections, so that a warm call allocates nothing.
var idleMapsThatSum parallel.FreeList[compiledMap]

func runMapAndSum(c kernel.MapAndSum) error {
	m := idleMapsThatSum.Get()
	defer func() {
		clear(m.single.operands) // or they would keep tensors alive
		clear(m.double.operands)
		idleMapsThatSum.Put(m)
	}()
	if err := m.compile(c.Map); err != nil {
		return err
	}
	if m.isDouble {
		return m.double.evaluateAndSum(c)
	}
	return m.single.evaluateAndSum(c)
}

func (p *mapPlan[T]) evaluateAndSum(c kernel.MapAndSum) error {
	width := c.Width()
	parts, perPart := rowParts(p.n/width, width, p.rowsInPeriod(width))
	scratch := borrow(len(c.Sums) * parts * width * sizeOf[T]())
	defer lentScratch.Put(scratch)
	body := mapSumBody[T]{MapAndSum: c, plan: p, width: width, parts: parts, perPart: perPart, partials: kernel.Elements[T](*scratch)}
	parallel.LoopBy(p.n/width, perPart, body)
	for i, total := range c.Sums {
		if err := p.sumParts(total, body.partials[i*parts*width:][:parts*width]); err != nil {
			return err
		}
	}
	return nil
}

// rowsInPeriod is the fewest rows after which a tile may begin.
func (p *mapPlan[T]) rowsInPeriod(width int) int { return lcm(p.period, width) / width }

// mapSumBody takes one part of the rows at a time.
type mapSumBody[T simd.Float] struct {
	kernel.MapAndSum
	plan                  *mapPlan[T]
	width, parts, perPart int
	partials              []T // for each output, a row for each part
}

// Run evaluates a few rows at a time, and reads them back while they are in the cache.
func (c *mapSumBody[T]) Run(lo, hi int) {
	const cachedElements = 8 << 10
	r := c.plan.newRows()
	defer r.release()
	sumOf := func(output int) []T { return c.partials[(output*c.parts+lo/c.perPart)*c.width:][:c.width] }
	for i := range c.Sums {
		clear(sumOf(i))
	}
	unit := c.plan.rowsInPeriod(c.width)
	step := kernel.CeilDiv(cachedElements, unit*c.width) * unit
	r.a[0] = 1
	for first := lo; first < hi; first += step {
		end := min(first+step, hi)
		c.plan.evaluateRange(first*c.width, end*c.width)
		for i, total := range c.Sums {
			if !total.Present() {
				continue
			}
			sum, stored := sumOf(i), r.read(0, c.Out[i], first*c.width, (end-first)*c.width)
			for at := 0; at < len(stored); at += c.width {
				r.run(&r.Axpby, simd.Tile[T]{X: sum, Y: stored[at:], Out: sum, A: r.a[:], B: r.a[:], K: 1, Rows: 1, Cols: c.width})
			}
		}
	}
}
