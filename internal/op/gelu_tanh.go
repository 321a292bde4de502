package op

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// GELUTanh is x/2·(1 + tanh u), with u = √(2/π)·(x + 0.044715·x³). It is computed as x·σ(2u), which does not cancel below 0.
type GELUTanh struct{}

func (GELUTanh) Name() string { return "ops.GELUTanh" }

func (GELUTanh) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value:    geluTanh,
		gradient: func(x, _, dy expr) expr { return mul(geluTanhSlope(x), dy) },
	}.define(in)
}

const (
	// 2u is x·(geluLinear + geluCubic·x²).
	geluLinear = 2 * math.Sqrt2 / math.SqrtPi
	geluCubic  = 0.044715 * geluLinear
	// Beyond ±geluSaturated, σ(2u) is 0 or 1 even in float64. x is stopped there, so that no infinity multiplies a 0.
	geluSaturated = 32
)

func geluTanh(x expr) expr {
	x = combine(kernel.Maximum, x, constant(-geluSaturated))
	return mul(x, geluTanhGate(x))
}

func geluTanhSlope(x expr) expr {
	x = combine(kernel.Minimum, combine(kernel.Maximum, x, constant(-geluSaturated)), constant(geluSaturated))
	gate := geluTanhGate(x)
	return add(gate, mul(mul(gate, sub(constant(1), gate)), oddCubic(x, geluLinear, 3*geluCubic)))
}

func geluTanhGate(x expr) expr { return apply(kernel.Sigmoid, oddCubic(x, geluLinear, geluCubic)) }

// oddCubic is a·x + b·x³.
func oddCubic(x expr, a, b float64) expr {
	return mul(x, add(mul(mul(x, x), constant(b)), constant(a)))
}
