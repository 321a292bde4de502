package ops

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// SoftMaxStats returns the maximum of x along axis, and Σ exp(x − max). Both
// keep the axis, with size 1, and both are differentiable: tied maxima share
// their gradient equally. Where the maximum is not finite, the sum is NaN.
// Both are float32 if x is of a half type.
func SoftMaxStats(x *Node, axis int) (max, sum *Node, err error) {
	const name = "ops.SoftMaxStats"
	in, axis, err := alongAxis(name, x, axis)
	if err != nil {
		return nil, nil, err
	}
	sweep := in.Sweep(axis)
	n := sweep.Count()
	pack, err := adapter.ApplyPack(adapter.Def{
		Name: name, Params: fmt.Sprint("axis ", axis), Dtype: in.Wide(), Sweep: sweep,
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.Stats{Lines: sweep.Lines, X: a.In[0], Max: a.Out.Slice(0, n), Sum: a.Out.Slice(n, n)}
		},
		Grads: []adapter.Grad{{
			Inputs: []int{0}, Output: true,
			Kernel: func(a adapter.Args) kernel.Call {
				return kernel.StatsGrad{
					Lines: sweep.Lines, X: a.In[0], Max: a.Out.Slice(0, n), Sum: a.Out.Slice(n, n),
					DMax: a.Upstream.Slice(0, n), DSum: a.Upstream.Slice(n, n), DX: a.Grad,
				}
			},
		}},
	}, 2*n, x)
	if err != nil {
		return nil, nil, err
	}
	in.Shape[axis] = 1
	if max, err = pack.Part(0, in.Shape, true); err != nil {
		return nil, nil, err
	}
	if sum, err = pack.Part(n, in.Shape, true); err != nil {
		return nil, nil, err
	}
	return max, sum, nil
}
