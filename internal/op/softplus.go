package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Softplus is log(1 + eˣ).
type Softplus struct{}

func (Softplus) Name() string { return "ops.Softplus" }

func (Softplus) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value:    func(x expr) expr { return apply(kernel.Softplus, x) },
		gradient: func(x, _, dy expr) expr { return mul(dy, apply(kernel.Sigmoid, x)) },
	}.define(in)
}
