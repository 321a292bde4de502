package op

import (
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// LogSumExp is log Σ exp(x) along an axis, which it drops.
type LogSumExp struct{ Axis int }

func (LogSumExp) Name() string { return "ops.LogSumExp" }

func (o LogSumExp) Define(in adapter.Operands) (adapter.Def, error) {
	x, axis, err := alongAxis(in, o.Axis)
	if err != nil {
		return adapter.Def{}, err
	}
	problem := x.Problem(axis)
	n := problem.Count()
	return adapter.Def{
		Op: LogSumExp{axis}, Dtype: x.Wide(), Shape: tensor.Shape{3 * n}, Problem: problem,
		Results: []adapter.Result{result(0, withAxis(x.Shape, axis))},
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.LogSumExp{Lines: problem.Lines, X: a.In[0], Y: a.Out.Slice(0, n), Max: a.Out.Slice(n, n), Sum: a.Out.Slice(2*n, n)}
		},
		Grads: []adapter.Grad{{Inputs: []int{0}, Output: true, Kernel: func(a adapter.Args) kernel.Call {
			return kernel.LogSumExpGrad{
				Lines: problem.Lines, X: a.In[0], Max: a.Out.Slice(n, n), Sum: a.Out.Slice(2*n, n),
				DY: a.Upstream.Slice(0, n), DX: a.Grad,
			}
		}}},
	}, nil
}
