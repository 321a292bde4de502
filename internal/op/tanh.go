package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Tanh is the hyperbolic tangent.
type Tanh struct{}

func (Tanh) Name() string { return "ops.Tanh" }

func (Tanh) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value: func(x expr) expr { return apply(kernel.Tanh, x) },
		gradient: func(_, y, dy expr) expr {
			return mul(dy, mul(sub(constant(1), y), add(constant(1), y))) // 1 − y² would cancel
		},
	}.define(in)
}
