package ops

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// LogSumExp returns log Σ exp(x) along axis, which is dropped from the shape.
// A row of −Inf gives −Inf, and one that holds +Inf gives +Inf. The result is
// float32 if x is of a half type.
func LogSumExp(x *Node, axis int) (*Node, error) {
	const name = "ops.LogSumExp"
	in, axis, err := alongAxis(name, x, axis)
	if err != nil {
		return nil, err
	}
	sweep := in.Sweep(axis)
	n := sweep.Count()
	pack, err := adapter.ApplyPack(adapter.Def{
		Name: name, Params: fmt.Sprint("axis ", axis), Dtype: in.Wide(), Sweep: sweep,
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.LogSumExp{Lines: sweep.Lines, X: a.In[0], Y: a.Out.Slice(0, n), Max: a.Out.Slice(n, n), Sum: a.Out.Slice(2*n, n)}
		},
		Grads: []adapter.Grad{{
			Inputs: []int{0}, Output: true,
			Kernel: func(a adapter.Args) kernel.Call {
				return kernel.LogSumExpGrad{
					Lines: sweep.Lines, X: a.In[0], Max: a.Out.Slice(n, n), Sum: a.Out.Slice(2*n, n),
					DY: a.Upstream.Slice(0, n), DX: a.Grad,
				}
			},
		}},
	}, 3*n, x)
	if err != nil {
		return nil, err
	}
	return pack.Result(0, slices.Delete(in.Shape, axis, axis+1))
}
