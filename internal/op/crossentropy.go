package op

import (
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// CrossEntropy is the softmax cross-entropy of logits and labels.
type CrossEntropy struct {
	Loss
	InPlace bool // the gradient may overwrite the logits
	Parts   bool // the z-loss and each row's log-sum-exp are results too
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
		return o.Shard.CrossEntropy(kernel.CrossEntropy{LossParams: l.params(), LossInputs: l.inputs(a), State: a.Out, Upstream: upstream, DX: a.Grad})
	}
	def := adapter.Def{
		Dtype: logits.Wide(), Shape: tensor.Shape{l.StateLen()}, Problem: l.problem, Collective: o.Shard.Collective,
		Results: []adapter.Result{l.result(o.Factor)},
		Forward: func(a adapter.Args) kernel.Call { return forward(a, 0) },
		Grads: []adapter.Grad{{Inputs: upTo(in.Len()), Output: true, Early: l.early(forward), Kernel: func(a adapter.Args) kernel.Call {
			return kernel.CrossEntropyGrad{LossParams: l.params(), LossInputs: l.inputs(a), State: a.Out, Upstream: l.upstream(a), DX: a.Grad}
		}}},
	}
	if o.InPlace {
		def.Grads[0].Over = adapter.OverInput
	}
	if o.Learnt {
		def.Grads = append(def.Grads, adapter.Grad{Of: 1, Inputs: []int{0}, Kernel: func(a adapter.Args) kernel.Call {
			return l.targetsGrad(a.In[0], l.upstream(a), 0, a.Grad)
		}})
	}
	if o.Parts {
		def.Results = append(def.Results, statistic(l.locate(kernel.RowZLoss, kernel.TotalZLoss)), statistic(l.PlaneAt(kernel.RowLSE), l.rows))
	}
	return def, nil
}
