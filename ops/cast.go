package ops

import (
	"fmt"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Cast returns x in another floating-point type: float32, float64, or one of
// package half. Each element is rounded once, to nearest even, and one that is
// too large becomes an infinity. The gradient is cast back. If x has that type
// already, Cast returns x itself.
func Cast(x *Node, to tensor.Dtype) (*Node, error) {
	const name = "ops.Cast"
	in, err := adapter.DescribeFloat("x", x)
	switch {
	case err != nil:
		return nil, invalid(name, err)
	case !value.TypeOf(to).IsFloat():
		return nil, invalid(name, fmt.Errorf("to is %s; want %s", value.Name(to), value.FloatNames))
	case to == in.Dtype:
		return x, nil
	}
	return adapter.Apply(adapter.Def{
		Name: name, Params: to.String(), Dtype: to, Shape: in.Shape,
		Forward: func(a adapter.Args) kernel.Call { return kernel.Cast{Src: a.In[0], Dst: a.Out} },
		Grads:   []adapter.Grad{{Kernel: func(a adapter.Args) kernel.Call { return kernel.Cast{Src: a.Upstream, Dst: a.Grad} }}},
	}, x)
}
