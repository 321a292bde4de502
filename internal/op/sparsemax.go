package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// SparseMax is the projection of x onto the probabilities, along an axis.
type SparseMax struct{ Axis int }

func (SparseMax) Name() string { return "ops.SparseMax" }

func (o SparseMax) Define(in adapter.Operands) (adapter.Def, error) {
	x, axis, err := alongAxis(in, o.Axis)
	if err != nil {
		return adapter.Def{}, err
	}
	lines := kernel.Along(x.Shape, axis)
	return adapter.Def{
		Op: SparseMax{Axis: axis}, Dtype: x.Dtype, Shape: x.Shape,
		Forward: func(a adapter.Args) kernel.Call { return kernel.SparseMax{Lines: lines, X: a.In[0], Y: a.Out} },
		Grads: []adapter.Grad{{Output: true, Over: adapter.OverUpstream, Kernel: func(a adapter.Args) kernel.Call {
			return kernel.SparseMaxGrad{Lines: lines, Y: a.Out, DY: a.Upstream, DX: a.Grad}
		}}},
	}, nil
}
