package op

import (
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// SoftMaxStats has two results: the maximum of x along an axis, and Σ exp(x − max).
type SoftMaxStats struct{ Axis int }

func (SoftMaxStats) Name() string { return "ops.SoftMaxStats" }

func (o SoftMaxStats) Define(in adapter.Operands) (adapter.Def, error) {
	x, axis, err := alongAxis(in, o.Axis)
	if err != nil {
		return adapter.Def{}, err
	}
	problem := x.Problem(axis)
	n, shape := problem.Count(), withAxis(x.Shape, axis, 1)
	peak, sum := result(0, shape), result(n, shape)
	peak.Optional, sum.Optional = true, true
	return adapter.Def{
		Op: SoftMaxStats{axis}, Dtype: x.Wide(), Shape: tensor.Shape{2 * n}, Problem: problem,
		Results: []adapter.Result{peak, sum},
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.Stats{Lines: problem.Lines, X: a.In[0], Max: peak.In(a.Out), Sum: sum.In(a.Out)}
		},
		Grads: []adapter.Grad{{Inputs: []int{0}, Output: true, Kernel: func(a adapter.Args) kernel.Call {
			return kernel.StatsGrad{
				Lines: problem.Lines, X: a.In[0], Max: peak.In(a.Out), Sum: sum.In(a.Out),
				DMax: peak.In(a.Upstream), DSum: sum.In(a.Upstream), DX: a.Grad,
			}
		}}},
	}, nil
}
