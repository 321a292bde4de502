package nn

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Tanh is the hyperbolic tangent of each element.
type Tanh struct{}

// Forward implements [Layer].
func (Tanh) Forward(x *Node) (*Node, error) {
	const name = "nn.Tanh"
	in, err := adapter.DescribeFloat("x", x)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return adapter.Apply(adapter.Def{
		Name: name, Dtype: in.Dtype, Shape: in.Shape,
		Forward: func(a adapter.Args) kernel.Call { return kernel.Unary{Func: kernel.Tanh, X: a.In[0], Y: a.Out} },
		Grads: []adapter.Grad{{
			Output: true, Over: adapter.OverUpstream,
			Kernel: func(a adapter.Args) kernel.Call { return kernel.TanhGrad{Y: a.Out, DY: a.Upstream, DX: a.Grad} },
		}},
	}, x)
}
