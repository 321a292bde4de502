package fuse

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/op"
)

// The linear maps that the repairs are made of.

func times(factor float64, x *node) (*node, error) {
	return adapter.ApplyAs("fuse.Scale", op.Scale{Factor: factor}, x)
}

// summed drops an axis of x.
func summed(x *node, axis int) (*node, error) {
	return adapter.ApplyAs("fuse.Sum", op.SumAlong(x.Shape(), axis), x)
}

// spread gives each line of a shape one element of x.
func spread(x *node, lines kernel.Lines, shape []int) (*node, error) {
	return adapter.ApplyAs("fuse.Broadcast", op.Repeat{Outer: lines.Outer, Length: lines.Length, Inner: lines.Inner, Shape: shape}, x)
}

// permuted takes x to have one shape, puts those axes in an order, and gives the result another shape.
func permuted(x *node, shape, order, result []int) (*node, error) {
	if slices.IsSorted(order) {
		return reshaped(x, result)
	}
	return adapter.ApplyAs("fuse.Transpose", op.Transpose{View: shape, Order: order, Shape: result}, x)
}

func pick(values, indices []int) (picked []int) {
	for _, i := range indices {
		picked = append(picked, values[i])
	}
	return picked
}

// otherAxes lists the axes of x but these.
func otherAxes(x *node, these []int) (others []int) {
	for axis := range x.Dims() {
		if !slices.Contains(these, axis) {
			others = append(others, axis)
		}
	}
	return others
}

// asMatrix makes a matrix of x, whose rows run along some axes.
func asMatrix(x *node, axes ...int) (*node, error) {
	length := kernel.Product(pick(x.Shape(), axes))
	return permuted(x, x.Shape(), append(otherAxes(x, axes), axes...), []int{size(x) / length, length})
}
