package op

import "github.com/fusegrad/fusegrad/internal/adapter"

// Sub is a − b.
type Sub struct{}

func (Sub) Name() string { return "ops.Sub" }

func (Sub) Define(in adapter.Operands) (adapter.Def, error) {
	return binary{
		value:     sub,
		gradients: func(_, _, dy expr) (da, db expr) { return dy, neg(dy) },
	}.define(in)
}
