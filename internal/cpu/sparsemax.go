package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

func (e engine[T]) sparseMax(c kernel.SparseMax) {
	forLines(e, writing(c.Lines, c.X), sparseMaxBody[T](c))
}

type sparseMaxBody[T simd.Float] kernel.SparseMax

// RunGroup needs no sort. By Michelot's method (1986), it takes the threshold that would be right if all
// the elements above the last one stayed, until none drops out. The first is 1 below the maximum.
func (c *sparseMaxBody[T]) RunGroup(g *group[T]) {
	x := g.loadResident(0, g.of(c.X))
	shifts, thresholds := g.shift(x, 1, g.prefetchFirstRead(c.X)), g.constant(&g.b, -1)
	counts, before := g.keptTotals[0][:g.count], g.keptTotals[1][:g.count]
	fill(counts, math.Inf(1))
	for {
		copy(before, counts)
		dropped := false
		for i, count := range g.sum(&pass[T]{kernel: &g.CountFrom, x: x, a: shifts, b: thresholds}) {
			counts[i], dropped = min(count, before[i]), dropped || count < before[i]
		}
		if !dropped {
			break
		}
		for i, sum := range g.sum(&pass[T]{kernel: &g.SumFrom, x: x, a: shifts, b: thresholds, next: g.prefetchNext(c.X)}) {
			if counts[i] < before[i] {
				thresholds[i] = T((sum - 1) / counts[i])
			}
		}
	}
	g.applyLast(&pass[T]{kernel: &g.Excess, x: x, out: g.of(c.Y), a: shifts, b: thresholds, next: g.prefetchAhead(c.Y)})
}

func (e engine[T]) sparseMaxGrad(c kernel.SparseMaxGrad) {
	forLines(e, writing(c.Lines, c.DX), sparseMaxGradBody[T](c))
}

type sparseMaxGradBody[T simd.Float] kernel.SparseMaxGrad

// RunGroup takes from dy its mean over the places where y is not 0.
func (c *sparseMaxGradBody[T]) RunGroup(g *group[T]) {
	dy, y, sums := g.of(c.DY), g.of(c.Y), g.keptTotals[0][:g.count]
	copy(sums, g.sum(&pass[T]{kernel: &g.KeptSum, x: dy, y: y, a: g.zeros[:], next: g.prefetchAhead(c.DY, c.Y)}))
	for i, zeros := range g.sum(&pass[T]{kernel: &g.CountEqual, x: y, a: g.zeros[:]}) {
		g.a[i] = T(sums[i] / (float64(g.length) - zeros))
	}
	g.applyLast(&pass[T]{kernel: &g.Kept, x: dy, y: y, out: g.of(c.DX), a: g.a[:], next: g.prefetchNext(c.DY, c.Y)})
}
