package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Square is x².
type Square struct{}

func (Square) Name() string { return "ops.Square" }

func (Square) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value:    func(x expr) expr { return apply(kernel.Square, x) },
		gradient: func(x, _, dy expr) expr { return mul(dy, add(x, x)) },
	}.define(in)
}
