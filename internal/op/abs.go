package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Abs is |x|. Its slope at 0 is 0.
type Abs struct{}

func (Abs) Name() string { return "ops.Abs" }

func (Abs) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value: func(x expr) expr { return apply(kernel.Abs, x) },
		gradient: func(x, _, dy expr) expr {
			return mul(dy, sub(combine(kernel.Greater, x, constant(0)), combine(kernel.Less, x, constant(0))))
		},
	}.define(in)
}
