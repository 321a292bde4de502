package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Detach returns the value of x, through which no gradient flows back.
// gorgonia.Grad refuses an input that reaches the cost in no other way.
func Detach(x *Node) (*Node, error) { return adapter.ApplyOp(op.Detach{}, x) }
