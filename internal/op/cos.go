package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Cos is the cosine.
type Cos struct{}

func (Cos) Name() string { return "ops.Cos" }

func (Cos) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value:    func(x expr) expr { return apply(kernel.Cos, x) },
		gradient: func(x, _, dy expr) expr { return neg(mul(dy, apply(kernel.Sin, x))) },
	}.define(in)
}
