package dist

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/op"
)

// collective orders an op among the others, and ends the job if it fails.
func (m *Mesh) collective(c adapter.Collective) *adapter.Collective {
	c.Fail = func(name string, err error) { m.world.fail(fmt.Errorf("%s: %w", name, err)) }
	return &c
}

func (m *Mesh) exchange(g *group, c adapter.Collective) op.Exchange {
	return op.Exchange{Group: g, Collective: m.collective(c)}
}

// open checks an op's operand, here and against the other ranks, and returns its group.
func (m *Mesh) open(name string, x *Node, axes []string, describe func(adapter.Operand) (string, error)) (in adapter.Operand, g *group, err error) {
	defer named(name, &err)
	if err := m.check(axes); err != nil {
		return in, nil, err
	}
	if in, err = adapter.DescribeFloat("x", x); err != nil {
		return in, nil, err
	}
	what, err := describe(in)
	if err == nil {
		err = m.world.agree(fmt.Sprintf("%s along %q of %v %s", name, axes, in.Dtype, what))
	}
	if err == nil {
		g, err = m.along(axes...)
	}
	return in, g, err
}

// openAlike is open for an x that has one shape within the group, but may have another in the next.
func (m *Mesh) openAlike(name string, x *Node, axes []string) (*group, []string, error) {
	if len(axes) == 0 && m != nil {
		axes = m.names
	}
	in, g, err := m.open(name, x, axes, func(adapter.Operand) (string, error) { return "over " + m.String(), nil })
	if err == nil {
		err = g.confirm(fmt.Sprint(name, " of shape ", []int(in.Shape)))
	}
	return g, axes, err
}

// AllReduce returns the sum of x over the ranks along some axes, or along all if none is named.
// The result is one value for them all, so the backward pass sends nothing. Half types are added in float32.
func (m *Mesh) AllReduce(x *Node, axes ...string) (*Node, error) {
	name := op.AllReduce{}.Name()
	g, axes, err := m.openAlike(name, x, axes)
	if err != nil {
		return nil, err
	}
	return adapter.ApplyOp(op.AllReduce{Exchange: m.exchange(g, adapter.Collective{Joins: m.axes(axes)})}, x)
}

// Fork returns x, which is the same on the ranks along some axes (or along all), for
// each to use in its own way. The backward pass all-reduces the gradient.
func (m *Mesh) Fork(x *Node, axes ...string) (*Node, error) { return m.fork(op.Fork{}.Name(), x, axes) }

func (m *Mesh) fork(name string, x *Node, axes []string) (*Node, error) {
	g, axes, err := m.openAlike(name, x, axes)
	if err != nil {
		return nil, err
	}
	return adapter.ApplyAs(name, op.Fork{Exchange: m.exchange(g, adapter.Collective{Backward: true, Forks: m.axes(axes)})}, x)
}

// open is Mesh.open for an x of the given shape.
func (p Partition) open(name string, x *Node, shape []int, axes []string, options string) (*group, error) {
	if err := p.check(); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	_, g, err := p.mesh.open(name, x, axes, func(in adapter.Operand) (string, error) {
		if !slices.Equal(in.Shape, shape) {
			return "", fmt.Errorf("got shape %v; for %v, this rank wants %v", []int(in.Shape), p, shape)
		}
		return p.String() + options, nil
	})
	return g, err
}

// wholeAlong is the shard's shape, but whole where it is cut along a mesh axis, and which of its axes that is.
func (p Partition) wholeAlong(name, axis string) (shape []int, cut int, err error) {
	shape, cut = p.Shape(), slices.Index(p.spec, axis)
	if cut < 0 || axis == "" {
		return nil, 0, fmt.Errorf("%s: the spec %q does not use the mesh axis %q", name, p.spec, axis)
	}
	shape[cut] = p.whole[cut]
	return shape, cut, nil
}

// AllGather joins the shards x along a mesh axis. The result is one value for
// those ranks, so each one's gradient is its own part, and the backward pass sends nothing.
func (p Partition) AllGather(x *Node, axis string) (*Node, error) {
	name := op.AllGather{}.Name()
	whole, cut, err := p.wholeAlong(name, axis)
	if err != nil {
		return nil, err
	}
	g, err := p.open(name, x, p.shard, []string{axis}, "")
	if err != nil {
		return nil, err
	}
	exchange := p.mesh.exchange(g, adapter.Collective{Joins: p.mesh.axes([]string{axis})})
	return adapter.ApplyOp(op.AllGather{Exchange: exchange, Whole: whole, Axis: cut}, x)
}

// ReduceScatter returns this rank's shard of the sum of x over a mesh axis. x has the
// shape that [Partition.AllGather] returns. The backward pass is an all-gather.
func (p Partition) ReduceScatter(x *Node, axis string) (*Node, error) {
	name := op.ReduceScatter{}.Name()
	whole, cut, err := p.wholeAlong(name, axis)
	if err != nil {
		return nil, err
	}
	g, err := p.open(name, x, whole, []string{axis}, "")
	if err != nil {
		return nil, err
	}
	exchange := p.mesh.exchange(g, adapter.Collective{Backward: true, Forks: p.mesh.axes([]string{axis}), Scatters: true})
	return adapter.ApplyOp(op.ReduceScatter{Exchange: exchange, Whole: whole, Part: p.shard, Axis: cut}, x)
}

// Mean returns the mean of the whole tensor of which x is this rank's shard. It is float32
// if x is of a half type. It costs one all-reduce of one number, and the backward pass sends nothing.
func (p Partition) Mean(x *Node) (*Node, error) {
	g, err := p.open(op.Mean{}.Name(), x, p.shard, used(p.spec), "")
	if err != nil {
		return nil, err
	}
	exchange := p.mesh.exchange(g, adapter.Collective{Joins: p.mesh.axes(p.spec)})
	return adapter.ApplyOp(op.Mean{Exchange: exchange, Count: kernel.Product(p.whole)}, x)
}
