package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// GELU is x·Φ(x).
type GELU struct{}

func (GELU) Name() string { return "ops.GELU" }

func (GELU) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value:    func(x expr) expr { return activation(kernel.GELU, x) },
		gradient: func(x, _, dy expr) expr { return activation(kernel.GELUGrad, x, dy) },
	}.define(in)
}
