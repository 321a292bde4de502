package op

import (
	"fmt"
	"math"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// TopK finds the K largest elements of each row of x, the largest first. Its results are their
// indices in the row and their positions in x, both as int32. [Take] turns the latter into values.
type TopK struct{ K int }

func (TopK) Name() string { return "ops.TopK" }

func (o TopK) Define(in adapter.Operands) (adapter.Def, error) {
	x, last, err := alongAxis(in, -1)
	if err == nil {
		err = o.Check(x, last)
	}
	if err != nil {
		return adapter.Def{}, err
	}
	lines, shape := kernel.Along(x.Shape, last), withAxis(x.Shape, last, o.K)
	n := kernel.Product(shape)
	return adapter.Def{
		Dtype: tensor.Int32, Shape: tensor.Shape{2 * n},
		Results: []adapter.Result{statistic(0, shape), statistic(n, shape)},
		Forward: func(a adapter.Args) kernel.Call {
			return widened(a.In[0], func(scores kernel.Buffer) kernel.Call {
				return kernel.Route{Tokens: lines.Outer, Experts: lines.Length, K: o.K, Scores: scores, Expert: a.Out.Slice(0, n), Choice: a.Out.Slice(n, n)}
			})
		},
	}, nil
}

// Check reports whether the op will serve for an axis of x, once that is the last.
func (o TopK) Check(x adapter.Operand, axis int) error {
	if o.K < 1 || o.K > x.Shape[axis] {
		return fmt.Errorf("k is %d; for axis %d of x of shape %v, want from 1 to %d", o.K, axis, []int(x.Shape), x.Shape[axis])
	}
	if kernel.Product(x.Shape) > math.MaxInt32 {
		return fmt.Errorf("x has shape %v; want at most %d elements", []int(x.Shape), math.MaxInt32)
	}
	return nil
}

// widened gives a call x in the type that it is computed in.
func widened(x kernel.Buffer, call func(kernel.Buffer) kernel.Call) kernel.Call {
	if !x.Type.IsHalf() {
		return call(x)
	}
	return withScratch(x.Type.Compute(), []int{x.Len}, func(wide []kernel.Buffer) kernel.Call {
		return kernel.Sequence{kernel.Cast{Src: x, Dst: wide[0]}, call(wide[0])}
	})
}
