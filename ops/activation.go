package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// GELU returns x·Φ(x), where Φ is the standard normal distribution function: the exact form, as in PyTorch by default.
func GELU(x *Node) (*Node, error) {
	const name = "ops.GELU"
	in, err := adapter.DescribeFloat("x", x)
	if err != nil {
		return nil, invalid(name, err)
	}
	return adapter.Apply(adapter.Def{
		Name: name, Dtype: in.Dtype, Shape: in.Shape, InPlace: true,
		Forward: func(a adapter.Args) kernel.Call { return kernel.Activate{Func: kernel.GELU, X: a.In[0], Out: a.Out} },
		Grads: []adapter.Grad{{Inputs: []int{0}, Over: adapter.OverUpstream, Kernel: func(a adapter.Args) kernel.Call {
			return kernel.Activate{Func: kernel.GELUGrad, X: a.In[0], Y: a.Upstream, Out: a.Grad}
		}}},
	}, x)
}

// SwiGLU returns gate·σ(gate)·up, for two nodes of one type and shape.
func SwiGLU(gate, up *Node) (*Node, error) {
	const name = "ops.SwiGLU"
	in, err := alike("gate", gate, "up", up)
	if err != nil {
		return nil, invalid(name, err)
	}
	return adapter.Apply(adapter.Def{
		Name: name, Dtype: in.Dtype, Shape: in.Shape, InPlace: true,
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.Activate{Func: kernel.SwiGLU, X: a.In[0], Y: a.In[1], Out: a.Out}
		},
		Grads: []adapter.Grad{
			{Of: 0, Inputs: []int{0, 1}, Over: adapter.OverUpstream, Kernel: func(a adapter.Args) kernel.Call {
				return kernel.Activate{Func: kernel.SwiGLUGrad, X: a.In[0], Y: a.In[1], Z: a.Upstream, Out: a.Grad}
			}},
			{Of: 1, Inputs: []int{0}, Over: adapter.OverUpstream, Kernel: func(a adapter.Args) kernel.Call {
				return kernel.Activate{Func: kernel.SwiGLU, X: a.In[0], Y: a.Upstream, Out: a.Grad}
			}},
		},
	}, gate, up)
}
