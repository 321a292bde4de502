package op

import "github.com/fusegrad/fusegrad/internal/adapter"

// Mul is a·b, element by element.
type Mul struct{}

func (Mul) Name() string { return "ops.Mul" }

func (Mul) Define(in adapter.Operands) (adapter.Def, error) {
	return binary{
		value:     mul,
		gradients: func(a, b, dy expr) (da, db expr) { return mul(dy, b), mul(dy, a) },
	}.define(in)
}
