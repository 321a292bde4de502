package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

func (e engine[T]) predictions(c kernel.Predictions) {
	problem := kernel.Problem{Lines: c.Lines(), Type: c.Logits.Type, Loss: true}
	problem.Planning = kernel.Planning{Offline: true} // the terms are kept, which needs the maximum first
	forLines(e, problem, predictionsBody[T](c))
}

type predictionsBody[T simd.Float] kernel.Predictions

func (c *predictionsBody[T]) RunGroup(g *group[T]) {
	row := c.Tile.Row(g.first)
	if c.Labels.Type.IsIndex() && c.Labels.Index(row) == c.Ignore {
		return
	}
	logits, terms, gain := g.of(c.Logits), g.scratchOperand(0), c.Gain()
	t := logits
	if c.Cap != 0 {
		t = g.scratchOperand(cappedArea)
		g.apply(&pass[T]{kernel: &g.Tanh, x: logits, out: t, k: tanhGain * c.Scale / c.Cap})
	}
	shifts, sums := g.exponentials(c.Logits, t, terms, gain, g.prefetchNext(c.Logits))
	sum := sums[0]
	if c.Entropy.Present() {
		meanShifted := g.sum(&pass[T]{kernel: &g.WeightedSum, x: t, y: terms, a: shifts})[0] / sum
		c.Entropy.SetFloat(row, math.Log(sum)-gain*meanShifted)
	}
	if !c.Class.Present() || math.IsNaN(sum) {
		return
	}
	if c.Cap != 0 { // which rounds unequal logits to one value
		shifts = g.shift(logits, c.Scale, prefetch{})
	}
	class := 0
	if c.Scale != 0 {
		class = g.firstEqual(logits, shifts)
	}
	c.Class.SetFloat(row, float64(class+1))
}

// firstEqual is where the group's one row first holds value[0], which it must.
func (g *group[T]) firstEqual(x operand, value []T) int {
	const block = 256
	lo, count := 0, g.acc[:1]
	for count[0] = 0; lo+block < g.length; lo += block {
		g.run(&pass[T]{kernel: &g.CountEqual, x: x, a: value}, lo, lo+block, count)
		if count[0] > 0 {
			break
		}
	}
	for lo < g.length-1 && x.buffer().Float(lo) != float64(value[0]) {
		lo++
	}
	return lo
}

func predictedClasses[T simd.Float](c kernel.PredictedClasses) {
	indices := kernel.Elements[int32](c.Indices)
	for row, class := range kernel.Elements[T](c.Class) {
		indices[row] = int32(class) - 1
	}
}
