package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

func divergenceShards[T simd.Float](c kernel.DivergenceShards) {
	stats := kernel.DivergenceStatsIn(c.Room)
	own, other := klSides(c.Beta)
	for row := range stats.Peaks.Len / sides {
		if c.Labels.Present() && c.Labels.Index(row) == c.Ignore {
			continue
		}
		pairOf := func(b kernel.Buffer) *[sides]T { return (*[sides]T)(kernel.Elements[T](b)[sides*row:]) }
		from, to, sums, means := pairOf(c.OwnPeaks()), pairOf(stats.Peaks), pairOf(stats.Sums), pairOf(stats.Means)
		if c.Loss.Present() {
			if !kernel.Mixes(c.Beta) {
				means[own] /= sums[own]
			}
			q, p := spreadNaN(float64(sums[student]), float64(sums[teacher]))
			c.Loss.SetFloat(row, divergenceOf(c.Beta, [sides]float64{q, p}, [sides]float64{float64(means[student]), float64(means[teacher])}))
			continue
		}
		for side := range sums {
			sums[side] = rebased(sums[side], from[side], to[side], c.Scale)
		}
		if !kernel.Mixes(c.Beta) {
			offset := shiftBetween(float64(from[own]), float64(to[own])) - shiftBetween(float64(from[other]), float64(to[other]))
			means[own] = T(weighted(float64(sums[own]), float64(means[own])+c.Scale*offset))
		}
	}
}
