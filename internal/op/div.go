package op

import "github.com/fusegrad/fusegrad/internal/adapter"

// Div is a/b. Its gradient divides twice, since b² could overflow.
type Div struct{}

func (Div) Name() string { return "ops.Div" }

func (Div) Define(in adapter.Operands) (adapter.Def, error) {
	return binary{
		value:     div,
		gradients: func(a, b, dy expr) (da, db expr) { return div(dy, b), neg(mul(dy, div(div(a, b), b))) },
	}.define(in)
}
