package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// SplitHeads turns x of shape [batch, seq, heads·dim] into [batch, heads, seq, dim].
func SplitHeads(x *Node, heads int) (*Node, error) {
	return adapter.ApplyOp(op.SplitHeads{Heads: heads}, x)
}

// MergeHeads undoes [SplitHeads].
func MergeHeads(x *Node) (*Node, error) {
	return adapter.ApplyOp(op.MergeHeads{}, x)
}
