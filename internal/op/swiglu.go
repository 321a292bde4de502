package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// SwiGLU is gate·σ(gate)·up, for two operands of one type and shape.
type SwiGLU struct{}

func (SwiGLU) Name() string { return "ops.SwiGLU" }

func (SwiGLU) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := alike(in, "gate", "up")
	if err != nil {
		return adapter.Def{}, err
	}
	return binary{
		value: func(gate, up expr) expr { return activation(kernel.SwiGLU, gate, up) },
		gradients: func(gate, up, dy expr) (dGate, dUp expr) {
			return activation(kernel.SwiGLUGrad, gate, up, dy), activation(kernel.SwiGLU, gate, dy)
		},
		joint: true,
	}.defineOn(x, x)
}
