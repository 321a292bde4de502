package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Neg returns −x.
func Neg(x *Node) (*Node, error) { return adapter.ApplyOp(op.Neg{}, x) }

// Abs returns |x|. The gradient at 0 is 0.
func Abs(x *Node) (*Node, error) { return adapter.ApplyOp(op.Abs{}, x) }

// Square returns x².
func Square(x *Node) (*Node, error) { return adapter.ApplyOp(op.Square{}, x) }

// Sqrt returns √x. The slope at 0 is +Inf.
func Sqrt(x *Node) (*Node, error) { return adapter.ApplyOp(op.Sqrt{}, x) }

// InverseSqrt returns 1/√x. It replaces gorgonia.InverseSqrt, whose gradient is wrong.
func InverseSqrt(x *Node) (*Node, error) { return adapter.ApplyOp(op.InverseSqrt{}, x) }

// Exp returns the exponential of each element.
func Exp(x *Node) (*Node, error) { return adapter.ApplyOp(op.Exp{}, x) }

// Expm1 returns exp(x) − 1, which keeps its digits near 0.
func Expm1(x *Node) (*Node, error) { return adapter.ApplyOp(op.Expm1{}, x) }

// Log1p returns log(1 + x), which keeps its digits near 0.
func Log1p(x *Node) (*Node, error) { return adapter.ApplyOp(op.Log1p{}, x) }

// Sin returns the sine of each element.
func Sin(x *Node) (*Node, error) { return adapter.ApplyOp(op.Sin{}, x) }

// Cos returns the cosine of each element.
func Cos(x *Node) (*Node, error) { return adapter.ApplyOp(op.Cos{}, x) }
