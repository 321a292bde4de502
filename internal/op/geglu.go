package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// GeGLU is [GELU] of gate, times up, for two operands of one type and shape.
type GeGLU struct{}

func (GeGLU) Name() string { return "ops.GeGLU" }

func (GeGLU) Define(in adapter.Operands) (adapter.Def, error) {
	return gatedActivation(in,
		func(x expr) expr { return activation(kernel.GELU, x) },
		func(x, dy expr) expr { return activation(kernel.GELUGrad, x, dy) })
}

// GeGLUTanh is [GeGLU] with [GELUTanh].
type GeGLUTanh struct{}

func (GeGLUTanh) Name() string { return "ops.GeGLUTanh" }

func (GeGLUTanh) Define(in adapter.Operands) (adapter.Def, error) {
	return gatedActivation(in, geluTanh, func(x, dy expr) expr { return mul(geluTanhSlope(x), dy) })
}

// gatedActivation defines f(gate)·up.
func gatedActivation(in adapter.Operands, f func(x expr) expr, gradient func(x, dy expr) expr) (adapter.Def, error) {
	x, err := alike(in, "gate", "up")
	if err != nil {
		return adapter.Def{}, err
	}
	return binary{
		value:     func(gate, up expr) expr { return mul(f(gate), up) },
		gradients: func(gate, up, dy expr) (dGate, dUp expr) { return gradient(gate, mul(up, dy)), mul(f(gate), dy) },
		joint:     true,
	}.defineOn(x, x)
}
