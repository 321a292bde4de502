package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Add returns a + b, for two nodes of one type and shape, as in a residual connection.
// Unlike gorgonia.Add it takes half types, and two inputs never share one gradient.
func Add(a, b *Node) (*Node, error) {
	const name = "ops.Add"
	in, err := alike("a", a, "b", b)
	if err != nil {
		return nil, invalid(name, err)
	}
	return adapter.Apply(adapter.Def{
		Name: name, Dtype: in.Dtype, Shape: in.Shape, InPlace: true,
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.Binary{Func: kernel.Add, A: a.In[0], B: a.In[1], Y: a.Out}
		},
		Grads: gradsOfFirst(2, adapter.Grad{Identity: true, Kernel: func(a adapter.Args) kernel.Call {
			return kernel.Copy{Src: a.Upstream, Dst: a.Grad}
		}}),
	}, a, b)
}
