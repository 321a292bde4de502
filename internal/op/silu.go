package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// SiLU is x·σ(x).
type SiLU struct{}

func (SiLU) Name() string { return "ops.SiLU" }

func (SiLU) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value:    func(x expr) expr { return activation(kernel.SwiGLU, x, constant(1)) },
		gradient: func(x, _, dy expr) expr { return activation(kernel.SwiGLUGrad, x, constant(1), dy) },
	}.define(in)
}
