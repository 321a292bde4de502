package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Expm1 is eˣ − 1.
type Expm1 struct{}

func (Expm1) Name() string { return "ops.Expm1" }

func (Expm1) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value:    func(x expr) expr { return apply(kernel.Expm1, x) },
		gradient: func(x, _, dy expr) expr { return mul(dy, apply(kernel.Exp, x)) },
	}.define(in)
}
