package ops

import (
	"fmt"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Reshape returns x in another shape, one size of which may be −1 to be worked
// out. It replaces gorgonia.Reshape, whose result shares its input's memory
// unknown to the machine, so that later ops overwrite values and gradients.
// This one copies, unless nothing else needs the input.
func Reshape(x *Node, to tensor.Shape) (*Node, error) {
	const name = "ops.Reshape"
	in, err := adapter.Describe("x", x)
	if err == nil && value.TypeOf(in.Dtype) == 0 {
		err = fmt.Errorf("x has type %v, which is not supported", in.Dtype)
	}
	if err == nil {
		to, err = resolveShape(in.Shape, to)
	}
	if err != nil {
		return nil, invalid(name, err)
	}
	def := adapter.Def{
		Name: name, Dtype: in.Dtype, Shape: to, InPlace: true,
		Forward: func(a adapter.Args) kernel.Call { return kernel.Copy{Src: a.In[0], Dst: a.Out} },
	}
	if in.IsFloat() {
		def.Grads = []adapter.Grad{{
			Over:   adapter.OverUpstream,
			Kernel: func(a adapter.Args) kernel.Call { return kernel.Copy{Src: a.Upstream, Dst: a.Grad} },
		}}
	}
	return adapter.Apply(def, x)
}

func resolveShape(from, to []int) ([]int, error) {
	shape, free := slices.Clone(to), slices.Index(to, -1)
	if free >= 0 {
		shape[free] = 1
		shape[free] = kernel.Quotient(kernel.Product(from), shape)
	}
	if kernel.Quotient(kernel.Product(from), shape) != 1 {
		return nil, fmt.Errorf("x of shape %v cannot take shape %v", from, to)
	}
	return shape, nil
}
