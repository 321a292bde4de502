package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// SoftMax is the softmax of x along an axis, or that of −x, or the logarithm of either.
type SoftMax struct {
	Axis     int
	Min, Log bool
}

func (o SoftMax) Name() string {
	switch {
	case o.Min:
		return "ops.SoftMin"
	case o.Log:
		return "ops.LogSoftMax"
	default:
		return "ops.SoftMax"
	}
}

func (o SoftMax) Define(in adapter.Operands) (adapter.Def, error) {
	x, axis, err := alongAxis(in, o.Axis)
	if err != nil {
		return adapter.Def{}, err
	}
	o.Axis = axis
	scale := 1.0
	if o.Min {
		scale = -1
	}
	problem := x.Problem(axis)
	problem.Writes = true
	def := adapter.Def{
		Op: o, Dtype: x.Dtype, Shape: x.Shape, Problem: problem,
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.SoftMax{Lines: problem.Lines, Scale: scale, Log: o.Log, X: a.In[0], Y: a.Out}
		},
		Grads: []adapter.Grad{{Output: true, Over: adapter.OverUpstream, Kernel: func(a adapter.Args) kernel.Call {
			return kernel.SoftMaxGrad{Lines: problem.Lines, Scale: scale, Log: o.Log, Y: a.Out, DY: a.Upstream, DX: a.Grad}
		}}},
	}
	if !o.Log {
		def.Probabilities, def.Log = true, SoftMax{Axis: axis, Min: o.Min, Log: true}
	}
	return def, nil
}
