package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// InverseSqrt is 1/√x.
type InverseSqrt struct{}

func (InverseSqrt) Name() string { return "ops.InverseSqrt" }

func (InverseSqrt) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value: func(x expr) expr { return apply(kernel.InverseSqrt, x) },
		gradient: func(x, _, dy expr) expr {
			return mul(mul(constant(-0.5), dy), apply(kernel.Cube, apply(kernel.InverseSqrt, x)))
		},
	}.define(in)
}
