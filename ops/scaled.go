package ops

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// ScaledSoftMax returns the softmax of scale·x along the last axis, without the
// places that the options hide. For attention, x is [..., queries, keys].
//
// A hidden place has probability and gradient exactly 0, whatever it held and
// whatever its upstream gradient is. A row with nothing visible, or with only
// −Inf, is all zeros.
func ScaledSoftMax(x *Node, scale float64, opts ...MaskOption) (*Node, error) {
	const name = "ops.ScaledSoftMax"
	in, axis, err := alongAxis(name, x, -1)
	if err != nil {
		return nil, err
	}
	if err := finite("scale", scale); err != nil {
		return nil, invalid(name, err)
	}
	m, err := newMasking(in, opts)
	if err != nil {
		return nil, invalid(name, err)
	}
	sweep := in.Sweep(axis)
	sweep.Writes, sweep.Masked = true, true
	return adapter.Apply(adapter.Def{
		Name: name, Params: fmt.Sprint("scale ", scale, " ", m), Dtype: in.Dtype, Shape: in.Shape, Sweep: sweep,
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.MaskedSoftMax{Lines: sweep.Lines, Masks: m.with(a.In[1:]), Scale: scale, X: a.In[0], Y: a.Out}
		},
		Grads: []adapter.Grad{{
			Output: true, Over: adapter.OverUpstream,
			Kernel: func(a adapter.Args) kernel.Call {
				return kernel.MaskedSoftMaxGrad{Lines: sweep.Lines, Causal: m.Causal, Scale: scale, Y: a.Out, DY: a.Upstream, DX: a.Grad}
			},
		}},
	}, append([]*Node{x}, m.nodes()...)...)
}
