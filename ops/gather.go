package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Embedding returns the rows of table, which is [count, width], that ids select: a node of shape [..., width] for ids of shape [...].
// ids are int, int32 or int64. One outside the table is an error when the graph runs. The gradients of a repeated id add up in order.
func Embedding(table, ids *Node) (*Node, error) { return adapter.ApplyOp(op.Embedding{}, table, ids) }

// Gather returns the places of x that indices select along an axis, which is counted from the end if negative.
// The axes of indices take the place of that axis, as in NumPy's take and ONNX's Gather. They are checked as the ids of [Embedding] are.
func Gather(x *Node, axis int, indices *Node) (*Node, error) {
	return adapter.ApplyOp(op.Gather{Axis: axis}, x, indices)
}
