// Package native builds references for the fused ops out of Gorgonia's own.
//
// Several of those are silently wrong, so these graphs avoid them: SoftMax and
// LogSoftMax (which overflow, and merge with each other), LogSumExp, a bare
// Reshape (which shares memory), and reductions or broadcasts along a middle
// axis. All work is done on the rows of a matrix.
package native

import (
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// Node is a node of a Gorgonia graph.
type Node = gorgonia.Node

// must lets a recipe read as a formula; caught turns its panic back into an error.
func must(n *Node, err error) *Node {
	if err != nil {
		panic(err)
	}
	return n
}

func caught(name string, err *error) {
	if p := recover(); p != nil {
		*err = fmt.Errorf("native.%s: %v", name, p)
	}
}

// number is a constant of x's type, named in full because Gorgonia merges constants by name.
func number(x *Node, v float64) *Node {
	name := gorgonia.WithName(fmt.Sprintf("%v(%v)", x.Dtype(), v))
	if x.Dtype() == tensor.Float32 {
		return gorgonia.NewConstant(float32(v), name)
	}
	return gorgonia.NewConstant(v, name)
}

func add(a, b *Node) *Node             { return must(gorgonia.Add(a, b)) }
func sub(a, b *Node) *Node             { return must(gorgonia.Sub(a, b)) }
func mul(a, b *Node) *Node             { return must(gorgonia.HadamardProd(a, b)) }
func div(a, b *Node) *Node             { return must(gorgonia.HadamardDiv(a, b)) }
func scaled(x *Node, by float64) *Node { return mul(x, number(x, by)) }

// Reshape is Gorgonia's Reshape between two copies, which makes it safe.
func Reshape(x *Node, to tensor.Shape) (y *Node, err error) {
	defer caught("Reshape", &err)
	return reshape(x, to...), nil
}

func reshape(x *Node, to ...int) *Node {
	switch {
	case slices.Equal(x.Shape(), to):
		return x
	case len(to) == 0:
		return must(gorgonia.Sum(x))
	default:
		return scaled(must(gorgonia.Reshape(scaled(x, 1), slices.Clone(to))), 1)
	}
}

// rows is a tensor seen as a matrix whose rows run along one of its axes.
type rows struct {
	*Node
	axis  int
	shape []int // with that axis moved last
}

func asRows(x *Node, axis int) rows {
	rank := x.Dims()
	if axis < -rank || axis >= rank {
		panic(fmt.Sprintf("axis %d is outside [%d, %d)", axis, -rank, rank))
	}
	axis = (axis + rank) % rank
	if axis != rank-1 {
		x = must(gorgonia.Transpose(x, append(slices.Delete(axes(rank), axis, axis+1), axis)...))
	}
	shape := x.Shape()
	return rows{reshape(x, shape.TotalSize()/shape[rank-1], shape[rank-1]), axis, shape}
}

func axes(rank int) []int {
	order := make([]int, rank)
	for i := range order {
		order[i] = i
	}
	return order
}

// restore gives a matrix like r the layout of the tensor that r came from.
func (r rows) restore(y *Node) *Node {
	last := len(r.shape) - 1
	y = reshape(y, r.shape...)
	if r.axis == last {
		return y
	}
	return must(gorgonia.Transpose(y, slices.Insert(axes(last), r.axis, last)...))
}

// others is the shape without the axis.
func (r rows) others() []int { return slices.Clone(r.shape[:len(r.shape)-1]) }

func rowSum(m *Node) *Node { return must(gorgonia.Sum(m, 1)) }

// across repeats a vector, one element per row, to the shape of matrix like.
func across(v, like *Node) *Node {
	repeated, _, err := gorgonia.Broadcast(v, like, gorgonia.NewBroadcastPattern([]byte{1}, nil))
	return must(repeated, err)
}

// down repeats a vector, one element per column, to the shape of matrix like.
func down(v, like *Node) *Node {
	repeated, _, err := gorgonia.Broadcast(v, like, gorgonia.NewBroadcastPattern([]byte{0}, nil))
	return must(repeated, err)
}
