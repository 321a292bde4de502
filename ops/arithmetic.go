package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Add returns a + b. The two have one type, and their shapes broadcast as in NumPy: they line up at
// their last axes, and an axis that is missing or of size 1 repeats, without being expanded in memory.
// Unlike gorgonia.Add it takes half types, and two inputs never share one gradient.
func Add(a, b *Node) (*Node, error) { return adapter.ApplyOp(op.Add{}, a, b) }

// Sub returns a − b, and broadcasts as [Add] does.
func Sub(a, b *Node) (*Node, error) { return adapter.ApplyOp(op.Sub{}, a, b) }

// Mul returns a·b element by element, and broadcasts as [Add] does. For a product of matrices, see [Linear].
func Mul(a, b *Node) (*Node, error) { return adapter.ApplyOp(op.Mul{}, a, b) }

// Div returns a/b element by element, and broadcasts as [Add] does.
func Div(a, b *Node) (*Node, error) { return adapter.ApplyOp(op.Div{}, a, b) }

// Scale returns factor·x. The factor must be finite. For a half x it keeps the digits of a float32.
func Scale(x *Node, factor float64) (*Node, error) {
	return adapter.ApplyOp(op.Scale{Factor: factor}, x)
}
