package nn

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/ops"
)

// The elementwise ops as layers.

// ReLU is [ops.ReLU] as a layer.
type ReLU struct{}

// Forward implements [Layer].
func (ReLU) Forward(x *Node) (*Node, error) { return ops.ReLU(x) }

// SiLU is [ops.SiLU] as a layer.
type SiLU struct{}

// Forward implements [Layer].
func (SiLU) Forward(x *Node) (*Node, error) { return ops.SiLU(x) }

// Sigmoid is [ops.Sigmoid] as a layer.
type Sigmoid struct{}

// Forward implements [Layer].
func (Sigmoid) Forward(x *Node) (*Node, error) { return ops.Sigmoid(x) }

// Softplus is [ops.Softplus] as a layer.
type Softplus struct{}

// Forward implements [Layer].
func (Softplus) Forward(x *Node) (*Node, error) { return ops.Softplus(x) }

// Tanh is [ops.Tanh] as a layer.
type Tanh struct{}

// Forward implements [Layer].
func (Tanh) Forward(x *Node) (*Node, error) { return adapter.ApplyAs("nn.Tanh", op.Tanh{}, x) }

// Neg is [ops.Neg] as a layer.
type Neg struct{}

// Forward implements [Layer].
func (Neg) Forward(x *Node) (*Node, error) { return ops.Neg(x) }

// Abs is [ops.Abs] as a layer.
type Abs struct{}

// Forward implements [Layer].
func (Abs) Forward(x *Node) (*Node, error) { return ops.Abs(x) }

// Square is [ops.Square] as a layer.
type Square struct{}

// Forward implements [Layer].
func (Square) Forward(x *Node) (*Node, error) { return ops.Square(x) }

// Sqrt is [ops.Sqrt] as a layer.
type Sqrt struct{}

// Forward implements [Layer].
func (Sqrt) Forward(x *Node) (*Node, error) { return ops.Sqrt(x) }

// InverseSqrt is [ops.InverseSqrt] as a layer.
type InverseSqrt struct{}

// Forward implements [Layer].
func (InverseSqrt) Forward(x *Node) (*Node, error) { return ops.InverseSqrt(x) }

// Exp is [ops.Exp] as a layer.
type Exp struct{}

// Forward implements [Layer].
func (Exp) Forward(x *Node) (*Node, error) { return ops.Exp(x) }

// Expm1 is [ops.Expm1] as a layer.
type Expm1 struct{}

// Forward implements [Layer].
func (Expm1) Forward(x *Node) (*Node, error) { return ops.Expm1(x) }

// Log is [ops.Log] as a layer.
type Log struct{}

// Forward implements [Layer].
func (Log) Forward(x *Node) (*Node, error) { return ops.Log(x) }

// Log1p is [ops.Log1p] as a layer.
type Log1p struct{}

// Forward implements [Layer].
func (Log1p) Forward(x *Node) (*Node, error) { return ops.Log1p(x) }

// Sin is [ops.Sin] as a layer.
type Sin struct{}

// Forward implements [Layer].
func (Sin) Forward(x *Node) (*Node, error) { return ops.Sin(x) }

// Cos is [ops.Cos] as a layer.
type Cos struct{}

// Forward implements [Layer].
func (Cos) Forward(x *Node) (*Node, error) { return ops.Cos(x) }

// Detach is [ops.Detach] as a layer.
type Detach struct{}

// Forward implements [Layer].
func (Detach) Forward(x *Node) (*Node, error) { return ops.Detach(x) }

// Scale is [ops.Scale] as a layer.
type Scale struct{ Factor float64 }

// Forward implements [Layer].
func (l Scale) Forward(x *Node) (*Node, error) { return ops.Scale(x, l.Factor) }

// Add is [ops.Add] as a layer. Its node ties it to one graph.
type Add struct{ Term *Node }

// Forward implements [Layer].
func (l Add) Forward(x *Node) (*Node, error) { return ops.Add(x, l.Term) }

// Sub is [ops.Sub] as a layer. Its node ties it to one graph.
type Sub struct{ Term *Node }

// Forward implements [Layer].
func (l Sub) Forward(x *Node) (*Node, error) { return ops.Sub(x, l.Term) }

// Mul is [ops.Mul] as a layer. Its node ties it to one graph.
type Mul struct{ By *Node }

// Forward implements [Layer].
func (l Mul) Forward(x *Node) (*Node, error) { return ops.Mul(x, l.By) }

// Div is [ops.Div] as a layer. Its node ties it to one graph.
type Div struct{ By *Node }

// Forward implements [Layer].
func (l Div) Forward(x *Node) (*Node, error) { return ops.Div(x, l.By) }
