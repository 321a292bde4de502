package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// ReLU is max(x, 0). NaN stays NaN, and the slope at 0 is 0.
type ReLU struct{}

func (ReLU) Name() string { return "ops.ReLU" }

func (ReLU) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value: func(x expr) expr { return where(combine(kernel.LessEqual, x, constant(0)), constant(0), x) },
		gradient: func(_, y, dy expr) expr {
			return where(combine(kernel.LessEqual, y, constant(0)), constant(0), dy)
		},
	}.define(in)
}
