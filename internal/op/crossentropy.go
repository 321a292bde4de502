package op

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// CrossEntropy is the softmax cross-entropy of logits and labels.
type CrossEntropy struct {
	Loss
	InPlace bool // the gradient may overwrite the logits
}

func (o CrossEntropy) Name() string {
	if o.Parts {
		return o.Shard.name("ops.CrossEntropyParts")
	}
	return o.Shard.name("ops.CrossEntropy")
}

func (o CrossEntropy) Define(in adapter.Operands) (adapter.Def, error) {
	logits, err := in.Float(0, "logits")
	if err != nil {
		return adapter.Def{}, err
	}
	l, err := o.on(logits, in)
	if err != nil {
		return adapter.Def{}, err
	}
	forward := func(a adapter.Args, upstream float64) kernel.Call {
		c := kernel.CrossEntropy{LossParams: l.params(), LossInputs: l.inputs(a), State: l.state(a.Out), Upstream: upstream, DX: a.Grad}
		if !o.Parts {
			return o.Shard.CrossEntropy(c)
		}
		extras := l.extrasIn(a.Out)
		calls := kernel.Sequence{kernel.CountKept(c, extras.Kept)}
		if o.Predictions { // before the gradient may overwrite the logits
			calls = append(calls, kernel.Fill{Dst: extras.Class}, kernel.Fill{Dst: extras.Entropy},
				kernel.Predictions{LossParams: c.LossParams, LossInputs: c.LossInputs, Class: extras.Class, Entropy: extras.Entropy})
		}
		return append(calls, o.Shard.CrossEntropy(c))
	}
	def := adapter.Def{
		Dtype: logits.Wide(), Shape: l.shape(), Problem: l.problem, Collective: o.Shard.Collective,
		Results: l.results(o.Factor),
		Forward: func(a adapter.Args) kernel.Call { return forward(a, 0) },
		Grads: []adapter.Grad{{Inputs: upTo(in.Len()), Output: true, Early: l.early(forward), Kernel: func(a adapter.Args) kernel.Call {
			return kernel.CrossEntropyGrad{LossParams: l.params(), LossInputs: l.inputs(a), State: l.state(a.Out), Upstream: l.upstream(a), DX: a.Grad}
		}}},
	}
	if o.InPlace {
		def.Grads[0].Over = adapter.OverInput
	}
	if o.Learnt {
		def.Grads = append(def.Grads, adapter.Grad{Of: 1, Inputs: slices.Delete(upTo(in.Len()), 1, 2), Output: true, Kernel: func(a adapter.Args) kernel.Call {
			return l.targetsGrad(a, a.In[0], 0, a.Grad)
		}})
	}
	return def, nil
}
