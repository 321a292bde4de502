package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Sin is the sine.
type Sin struct{}

func (Sin) Name() string { return "ops.Sin" }

func (Sin) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value:    func(x expr) expr { return apply(kernel.Sin, x) },
		gradient: func(x, _, dy expr) expr { return mul(dy, apply(kernel.Cos, x)) },
	}.define(in)
}
