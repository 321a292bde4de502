package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Exp is eˣ.
type Exp struct{}

func (Exp) Name() string { return "ops.Exp" }

func (Exp) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value:    func(x expr) expr { return apply(kernel.Exp, x) },
		gradient: func(_, y, dy expr) expr { return mul(dy, y) },
	}.define(in)
}
