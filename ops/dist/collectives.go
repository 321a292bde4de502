package dist

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// collective orders an op among the others, and ends the job if it fails.
func (m *Mesh) collective(c adapter.Collective) *adapter.Collective {
	c.Fail = func(op string, err error) { m.world.fail(fmt.Errorf("%s: %w", op, err)) }
	return &c
}

// open checks an op's operand, here and against the other ranks, and returns its group.
func (m *Mesh) open(op string, x *Node, axes []string, describe func(adapter.Operand) (string, error)) (in adapter.Operand, g *group, err error) {
	defer named(op, &err)
	if err := m.check(axes); err != nil {
		return in, nil, err
	}
	if in, err = adapter.DescribeFloat("x", x); err != nil {
		return in, nil, err
	}
	what, err := describe(in)
	if err == nil {
		err = m.world.agree(fmt.Sprintf("%s along %q of %v %s", op, axes, in.Dtype, what))
	}
	if err == nil {
		g, err = m.along(axes...)
	}
	return in, g, err
}

// openAlike is open for an x that has one shape within the group, but may have another in the next.
func (m *Mesh) openAlike(op string, x *Node, axes []string) (adapter.Operand, *group, []string, error) {
	if len(axes) == 0 && m != nil {
		axes = m.names
	}
	in, g, err := m.open(op, x, axes, func(adapter.Operand) (string, error) { return "over " + m.String(), nil })
	if err == nil {
		err = g.confirm(fmt.Sprint(op, " of shape ", []int(in.Shape)))
	}
	return in, g, slices.Clone(axes), err
}

// AllReduce returns the sum of x over the ranks along some axes, or along all if none is named.
// The result is one value for them all, so the backward pass sends nothing. Half types are added in float32.
func (m *Mesh) AllReduce(x *Node, axes ...string) (*Node, error) {
	const name = "dist.AllReduce"
	in, g, axes, err := m.openAlike(name, x, axes)
	if err != nil {
		return nil, err
	}
	return adapter.Apply(adapter.Def{
		Name: name, Params: g.name, Dtype: in.Dtype, Shape: in.Shape, InPlace: true, Collective: m.collective(adapter.Collective{Joins: m.axes(axes)}),
		Forward: func(a adapter.Args) kernel.Call { return g.sumInto(a.Out, a.In[0]) },
		Grads: []adapter.Grad{{
			Over: adapter.OverUpstream, Kernel: func(a adapter.Args) kernel.Call { return kernel.Copy{Src: a.Upstream, Dst: a.Grad} },
		}},
	}, x)
}

// Fork returns x, which is the same on the ranks along some axes (or along all), for
// each to use in its own way. The backward pass all-reduces the gradient.
func (m *Mesh) Fork(x *Node, axes ...string) (*Node, error) { return m.fork("dist.Fork", x, axes) }

func (m *Mesh) fork(name string, x *Node, axes []string) (*Node, error) {
	in, g, axes, err := m.openAlike(name, x, axes)
	if err != nil {
		return nil, err
	}
	return adapter.Apply(adapter.Def{
		Name: name, Params: g.name, Dtype: in.Dtype, Shape: in.Shape, InPlace: true, Collective: m.collective(adapter.Collective{Backward: true, Forks: m.axes(axes)}),
		Forward: func(a adapter.Args) kernel.Call { return kernel.Copy{Src: a.In[0], Dst: a.Out} },
		Grads:   []adapter.Grad{{Over: adapter.OverUpstream, Kernel: func(a adapter.Args) kernel.Call { return g.sumInto(a.Grad, a.Upstream) }}},
	}, x)
}

// open is Mesh.open for an x of the given shape.
func (p Partition) open(op string, x *Node, shape []int, axes []string, options string) (adapter.Operand, *group, error) {
	if err := p.check(); err != nil {
		return adapter.Operand{}, nil, fmt.Errorf("%s: %w", op, err)
	}
	return p.mesh.open(op, x, axes, func(in adapter.Operand) (string, error) {
		if !slices.Equal(in.Shape, shape) {
			return "", fmt.Errorf("got shape %v; for %v, this rank wants %v", []int(in.Shape), p, shape)
		}
		return p.String() + options, nil
	})
}

// wholeAlong is the shard's shape, but whole where it is cut along a mesh axis.
func (p Partition) wholeAlong(op, axis string) ([]int, kernel.Lines, error) {
	shape, i := p.Shape(), slices.Index(p.spec, axis)
	if i < 0 || axis == "" {
		return nil, kernel.Lines{}, fmt.Errorf("%s: the spec %q does not use the mesh axis %q", op, p.spec, axis)
	}
	shape[i] = p.whole[i]
	return shape, kernel.Along(shape, i), nil
}

// AllGather joins the shards x along a mesh axis. The result is one value for
// those ranks, so each one's gradient is its own part, and the backward pass sends nothing.
func (p Partition) AllGather(x *Node, axis string) (*Node, error) {
	const name = "dist.AllGather"
	shape, lines, err := p.wholeAlong(name, axis)
	if err != nil {
		return nil, err
	}
	in, g, err := p.open(name, x, p.shard, []string{axis}, "")
	if err != nil {
		return nil, err
	}
	s := split{g, lines}
	return adapter.Apply(adapter.Def{
		Name: name, Params: fmt.Sprint(p, axis), Dtype: in.Dtype, Shape: shape, Collective: p.mesh.collective(adapter.Collective{Joins: p.mesh.axes([]string{axis})}),
		Forward: func(a adapter.Args) kernel.Call { return s.gather(a.Out, a.In[0]) },
		Grads:   []adapter.Grad{{Kernel: func(a adapter.Args) kernel.Call { return s.cut(a.Upstream, a.Grad, g.comm.Rank) }}},
	}, x)
}

// ReduceScatter returns this rank's shard of the sum of x over a mesh axis. x has the
// shape that [Partition.AllGather] returns. The backward pass is an all-gather.
func (p Partition) ReduceScatter(x *Node, axis string) (*Node, error) {
	const name = "dist.ReduceScatter"
	shape, lines, err := p.wholeAlong(name, axis)
	if err != nil {
		return nil, err
	}
	in, g, err := p.open(name, x, shape, []string{axis}, "")
	if err != nil {
		return nil, err
	}
	s := split{g, lines}
	return adapter.Apply(adapter.Def{
		Name: name, Params: fmt.Sprint(p, axis), Dtype: in.Dtype, Shape: p.shard,
		Collective: p.mesh.collective(adapter.Collective{Backward: true, Forks: p.mesh.axes([]string{axis}), Scatters: true}),
		Forward:    func(a adapter.Args) kernel.Call { return s.reduceScatter(a.Out, a.In[0]) },
		Grads:      []adapter.Grad{{Kernel: func(a adapter.Args) kernel.Call { return s.gather(a.Grad, a.Upstream) }}},
	}, x)
}

// Mean returns the mean of the whole tensor of which x is this rank's shard. It is float32
// if x is of a half type. It costs one all-reduce of one number, and the backward pass sends nothing.
func (p Partition) Mean(x *Node) (*Node, error) {
	const name = "dist.Mean"
	in, g, err := p.open(name, x, p.shard, used(p.spec), "")
	if err != nil {
		return nil, err
	}
	weight, size := 1/float64(kernel.Product(p.whole)), kernel.Product(p.shard)
	return adapter.Apply(adapter.Def{
		Name: name, Params: p.String(), Dtype: in.Wide(), Collective: p.mesh.collective(adapter.Collective{Joins: p.mesh.axes(p.spec)}),
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.Sequence{
				kernel.Reduce{Lines: kernel.Lines{Outer: 1, Length: size, Inner: 1}, X: a.In[0], Y: a.Out},
				kernel.Blend{A: weight, X: a.Out, Out: a.Out}, g.Sum(a.Out),
			}
		},
		Grads: []adapter.Grad{{Kernel: func(a adapter.Args) kernel.Call { return spread(a.Upstream, weight, a.Grad) }}},
	}, x)
}

// spread sets every element of dst to weight times the one element of src.
func spread(src kernel.Buffer, weight float64, dst kernel.Buffer) kernel.Call {
	const apart = 16
	return kernel.WithScratch(2*apart, func(scratch kernel.Buffer) kernel.Call {
		wide, stored := scratch.As(src.Type).Slice(0, 1), scratch.Slice(apart, apart).As(dst.Type).Slice(0, 1)
		return kernel.Sequence{
			kernel.Blend{A: weight, X: src, Out: wide}, kernel.Cast{Src: wide, Dst: stored},
			kernel.StridedCopy{Shape: []int{dst.Len}, SrcStrides: []int{0}, DstStrides: []int{1}, Src: stored, Dst: dst},
		}
	})
}
