package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Log1p is log(1 + x).
type Log1p struct{}

func (Log1p) Name() string { return "ops.Log1p" }

func (Log1p) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value:    func(x expr) expr { return apply(kernel.Log1p, x) },
		gradient: func(x, _, dy expr) expr { return div(dy, add(x, constant(1))) },
	}.define(in)
}
