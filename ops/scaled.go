package ops

import (
	"errors"
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/option"
)

// ScaledSoftMax returns the softmax of scale·x along the last axis, without the
// places that the options hide. For attention, x is [..., queries, keys].
//
// A hidden place has probability and gradient exactly 0, whatever it held and
// whatever its upstream gradient is. A row with nothing visible, or with only
// −Inf, is all zeros.
func ScaledSoftMax(x *Node, scale float64, opts ...MaskOption) (*Node, error) {
	m := new(masking)
	err := option.Apply(&m.Mask, opts)
	name := m.Shard.Name("ops.ScaledSoftMax")
	if m.Scale != nil {
		err = errors.Join(err, errors.New("WithScale applies only to Attention; the scale is an argument here"))
	}
	if err = errors.Join(err, finite("scale", scale)); err != nil {
		return nil, invalid(name, err)
	}
	in, axis, err := alongAxis(name, x, -1)
	if err != nil {
		return nil, err
	}
	if err := m.layOut(in); err != nil {
		return nil, invalid(name, err)
	}
	sweep := in.Sweep(axis)
	sweep.Writes, sweep.Masked = true, true
	inputs, rows := append([]*Node{x}, m.nodes()...), sweep.Outer
	params := fmt.Sprint("scale ", scale, " ", m)
	call := func(a adapter.Args, y, stats kernel.Buffer) kernel.MaskedSoftMax {
		c := kernel.MaskedSoftMax{Lines: sweep.Lines, Masks: m.with(a.In[1:]), Scale: scale, X: a.In[0], Y: y}
		if stats.Present() {
			c.Peak, c.Sum = stats.Slice(0, rows), stats.Slice(rows, rows)
		}
		return c
	}
	forward := func(a adapter.Args) kernel.Call { return call(a, a.Out, kernel.Buffer{}) }
	if m.Shard.SameRows != nil {
		// The exchange has a node of its own, so that computing the result again needs no other process.
		stats, err := adapter.Apply(adapter.Def{
			Name: name, Params: "statistics " + params, Dtype: in.Wide(), Shape: []int{3, rows}, Collective: m.Shard.Collective,
			Forward: func(a adapter.Args) kernel.Call {
				return m.Shard.MaskedSoftMaxStats(call(a, kernel.Buffer{}, a.Out), a.Out.Slice(2*rows, rows))
			},
		}, inputs...)
		if err != nil {
			return nil, err
		}
		inputs = append(inputs, stats)
		forward = func(a adapter.Args) kernel.Call { return call(a, a.Out, a.In[len(inputs)-1]) }
	}
	def := adapter.Def{
		Name: name, Params: params, Dtype: in.Dtype, Shape: in.Shape, Sweep: sweep, Collective: m.Shard.Collective, Forward: forward,
		Grads: []adapter.Grad{{
			Output: true, Over: adapter.OverUpstream,
			Kernel: func(a adapter.Args) kernel.Call {
				return m.Shard.MaskedSoftMaxGrad(kernel.MaskedSoftMaxGrad{Lines: sweep.Lines, Causal: m.Causal, Scale: scale, Y: a.Out, DY: a.Upstream, DX: a.Grad})
			},
		}},
	}
	if m.Rewritten && m.AddNode != nil {
		def.Grads = append(def.Grads, m.softMaxMaskGrad(in.Shape))
	}
	def.SoftMax = &adapter.SoftMax{Axis: axis}
	if m.Shard.Collective == nil && m.Shard.SameRows == nil && in.Dtype == in.Wide() {
		def.SoftMax.Log = m.logDef(def, scale)
	}
	return adapter.Apply(def, inputs...)
}
