package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Sqrt is √x.
type Sqrt struct{}

func (Sqrt) Name() string { return "ops.Sqrt" }

func (Sqrt) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value:    func(x expr) expr { return apply(kernel.Sqrt, x) },
		gradient: func(_, y, dy expr) expr { return div(dy, add(y, y)) },
	}.define(in)
}
