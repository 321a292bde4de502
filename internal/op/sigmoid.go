package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Sigmoid is 1/(1 + e⁻ˣ).
type Sigmoid struct{}

func (Sigmoid) Name() string { return "ops.Sigmoid" }

func (Sigmoid) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value:    func(x expr) expr { return apply(kernel.Sigmoid, x) },
		gradient: func(_, y, dy expr) expr { return mul(mul(dy, sub(constant(1), y)), y) },
	}.define(in)
}
