package op

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Group is the processes that a collective runs over, as package dist has them. Its String sets it apart from other groups.
type Group interface {
	fmt.Stringer
	// SumInto sets dst to the sum of src over the processes.
	SumInto(dst, src kernel.Buffer) kernel.Call

	// These serve a tensor that is cut among the processes along its lines.

	AllGather(lines kernel.Lines, whole, part kernel.Buffer) kernel.Call
	ReduceScatter(lines kernel.Lines, part, whole kernel.Buffer) kernel.Call
	// Own copies this process's part, and sends nothing.
	Own(lines kernel.Lines, part, whole kernel.Buffer) kernel.Call
}

// Exchange is what every collective has. Package dist checks their operands' shapes, against the other processes too.
type Exchange struct {
	Group      Group
	Collective *adapter.Collective
}

func (e Exchange) sum(src, dst kernel.Buffer) kernel.Call { return e.Group.SumInto(dst, src) }

// define describes a collective that is a linear map. If shape is nil, it keeps that of x and can work in place.
func (e Exchange) define(in adapter.Operands, shape []int, forward, transpose mapping) (adapter.Def, error) {
	x, err := in.Float(0, "x")
	if err != nil {
		return adapter.Def{}, err
	}
	def := linearMap(x, shape, forward, transpose)
	if shape == nil {
		def = inPlace(linearMap(x, x.Shape, forward, transpose))
	}
	def.Collective = e.Collective
	return def, nil
}

// AllReduce is the sum of x over the processes.
type AllReduce struct{ Exchange }

func (AllReduce) Name() string { return "dist.AllReduce" }

func (o AllReduce) Define(in adapter.Operands) (adapter.Def, error) {
	return o.define(in, nil, o.sum, copying)
}

// Fork is x, which is the same in all the processes. Its gradient is summed over them.
type Fork struct{ Exchange }

func (Fork) Name() string { return "dist.Fork" }

func (o Fork) Define(in adapter.Operands) (adapter.Def, error) {
	return o.define(in, nil, copying, o.sum)
}

// AllGather joins the processes' parts, along an axis, into a tensor of shape Whole.
type AllGather struct {
	Exchange
	Whole []int
	Axis  int
}

func (AllGather) Name() string { return "dist.AllGather" }

func (o AllGather) Define(in adapter.Operands) (adapter.Def, error) {
	lines := kernel.Along(o.Whole, o.Axis)
	return o.define(in, o.Whole,
		func(part, whole kernel.Buffer) kernel.Call { return o.Group.AllGather(lines, whole, part) },
		func(whole, part kernel.Buffer) kernel.Call { return o.Group.Own(lines, part, whole) })
}

// ReduceScatter sums tensors of shape Whole over the processes, and leaves each a Part along an axis.
type ReduceScatter struct {
	Exchange
	Whole, Part []int
	Axis        int
}

func (ReduceScatter) Name() string { return "dist.ReduceScatter" }

func (o ReduceScatter) Define(in adapter.Operands) (adapter.Def, error) {
	lines := kernel.Along(o.Whole, o.Axis)
	return o.define(in, o.Part,
		func(whole, part kernel.Buffer) kernel.Call { return o.Group.ReduceScatter(lines, part, whole) },
		func(part, whole kernel.Buffer) kernel.Call { return o.Group.AllGather(lines, whole, part) })
}

// Mean is that of a tensor of Count elements, of which x is this process's part.
type Mean struct {
	Exchange
	Count int
}

func (Mean) Name() string { return "dist.Mean" }

func (o Mean) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := in.Float(0, "x")
	if err != nil {
		return adapter.Def{}, err
	}
	n := kernel.Product(x.Shape)
	share := mul(element(0), constant(1/float64(o.Count)))
	return adapter.Def{
		Dtype: x.Wide(), Collective: o.Collective,
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.Sequence{
				kernel.Reduce{Lines: kernel.Lines{Outer: 1, Length: n, Inner: 1}, X: a.In[0], Y: a.Out},
				evaluate(a.Out, share, laidOut{Buffer: a.Out}),
				o.sum(a.Out, a.Out),
			}
		},
		Grads: []adapter.Grad{{Kernel: func(a adapter.Args) kernel.Call {
			return evaluate(a.Grad, share, laidOut{a.Upstream, kernel.Layout{Shape: []int{n}, Strides: []int{0}}})
		}}},
	}, nil
}
