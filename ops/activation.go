package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// GELU returns x·Φ(x), where Φ is the standard normal distribution function: the exact form, as in PyTorch by default.
func GELU(x *Node) (*Node, error) {
	return adapter.ApplyOp(op.GELU{}, x)
}

// GELUTanh returns x/2·(1 + tanh(√(2/π)·(x + 0.044715·x³))), the approximation of [GELU] that GPT-2 and Gemma were trained with.
func GELUTanh(x *Node) (*Node, error) {
	return adapter.ApplyOp(op.GELUTanh{}, x)
}

// GeGLU returns [GELU] of gate, times up, for two nodes of one type and shape.
func GeGLU(gate, up *Node) (*Node, error) {
	return adapter.ApplyOp(op.GeGLU{}, gate, up)
}

// GeGLUTanh is [GeGLU] with [GELUTanh], as in Gemma.
func GeGLUTanh(gate, up *Node) (*Node, error) {
	return adapter.ApplyOp(op.GeGLUTanh{}, gate, up)
}

// SwiGLU returns gate·σ(gate)·up, for two nodes of one type and shape.
func SwiGLU(gate, up *Node) (*Node, error) {
	return adapter.ApplyOp(op.SwiGLU{}, gate, up)
}

// ReLU returns max(x, 0). NaN stays NaN, and the gradient at 0 is 0.
func ReLU(x *Node) (*Node, error) { return adapter.ApplyOp(op.ReLU{}, x) }

// SiLU returns x·σ(x), where σ is [Sigmoid].
func SiLU(x *Node) (*Node, error) { return adapter.ApplyOp(op.SiLU{}, x) }

// Sigmoid returns 1/(1 + exp(−x)).
func Sigmoid(x *Node) (*Node, error) { return adapter.ApplyOp(op.Sigmoid{}, x) }

// Softplus returns log(1 + exp(x)), which does not overflow for a large x.
func Softplus(x *Node) (*Node, error) { return adapter.ApplyOp(op.Softplus{}, x) }

// Tanh returns the hyperbolic tangent of each element.
func Tanh(x *Node) (*Node, error) { return adapter.ApplyOp(op.Tanh{}, x) }
