package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

func (e engine[T]) reduce(c kernel.Reduce) error {
	forLines(e, kernel.Problem{Lines: c.Lines, Type: c.X.Type}, reduceBody[T](c))
	return nil
}

type reduceBody[T simd.Float] kernel.Reduce

func (c *reduceBody[T]) RunGroup(g *group[T]) {
	if c.Max {
		c.maxima(g)
		return
	}
	for i, sum := range g.sum(&pass[T]{kernel: &g.Sum, x: g.of(c.X), a: g.zeros[:], next: g.prefetchAhead(c.X)}) {
		c.Y.SetFloat(g.first+i, sum)
	}
}

// maxima follows Go's max. The hardware's drops NaN, which a sum reveals, and
// chooses between zeros by their order, which the number of workers may change.
func (c *reduceBody[T]) maxima(g *group[T]) {
	x := g.loadResident(0, g.of(c.X))
	maxima := g.shift(x, 1, g.prefetchFirstRead(c.X))
	for i, sum := range g.sum(&pass[T]{kernel: &g.Sum, x: x, a: g.zeros[:], next: g.prefetchNext(c.X)}) {
		largest := float64(maxima[i])
		switch {
		case math.IsNaN(sum) && g.lineHas(c.X, i, math.IsNaN):
			largest = math.NaN()
		case largest == 0 && math.Signbit(largest) && g.lineHas(c.X, i, isPositiveZero):
			largest = 0
		}
		c.Y.SetFloat(g.first+i, largest)
	}
}

func isPositiveZero(v float64) bool { return math.Float64bits(v) == 0 }
