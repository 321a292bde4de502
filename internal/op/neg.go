package op

import "github.com/fusegrad/fusegrad/internal/adapter"

// Neg is −x.
type Neg struct{}

func (Neg) Name() string { return "ops.Neg" }

func (Neg) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value:    neg,
		gradient: func(_, _, dy expr) expr { return neg(dy) },
	}.define(in)
}
