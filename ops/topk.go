package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// TopK returns the k largest elements of x along an axis, the largest first, and their indices as int32.
// The axis is counted from the end if negative, and has size k in both results.
// Ties go to the lower index, and NaN ranks as −Inf does. Only values has a gradient.
func TopK(x *Node, k, axis int) (values, indices *Node, err error) {
	top := op.TopK{K: k}
	in, err := adapter.DescribeFloat("x", x)
	if err == nil {
		axis, err = in.Axis(axis)
	}
	if err == nil {
		err = top.Check(in, axis)
	}
	if err != nil {
		return nil, nil, invalid(top.Name(), err)
	}
	rows, err := swapWithLast(top.Name(), x, axis)
	if err != nil {
		return nil, nil, err
	}
	found, err := adapter.ApplyAll(top.Name(), top, rows)
	if err != nil {
		return nil, nil, err
	}
	values, err = adapter.ApplyAs(top.Name(), op.Take{Chosen: true}, rows, found[1])
	if err != nil {
		return nil, nil, err
	}
	results := []*Node{values, found[0]}
	for i := range results {
		results[i], err = swapWithLast(top.Name(), results[i], axis)
		if err == nil {
			_, err = adapter.Sink(results[i]) // either may be left unused
		}
		if err != nil {
			return nil, nil, err
		}
	}
	return results[0], results[1], nil
}

func swapWithLast(name string, x *Node, axis int) (*Node, error) {
	last := x.Dims() - 1
	if axis == last {
		return x, nil
	}
	return adapter.ApplyAs(name, op.Swap(x.Shape(), axis, last), x)
}
