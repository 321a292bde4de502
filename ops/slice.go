package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Slice returns a copy of the places of x from start up to end, along an axis that it keeps. Each of the three
// numbers counts from the end if negative. The range must lie within the axis, and not be empty.
// x may be of an integer type, as labels are.
func Slice(x *Node, axis, start, end int) (*Node, error) {
	return adapter.ApplyOp(op.Slice{Axis: axis, Start: start, End: end}, x)
}

// Concat joins some nodes along an axis, which is counted from the end if negative.
// They have one type, which may be an integer one, and shapes that differ only along that axis.
func Concat(axis int, parts ...*Node) (*Node, error) {
	return adapter.ApplyOp(op.Concat{Axis: axis}, parts...)
}
