package op

import (
	"fmt"
	"math"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Norm is an RMS norm along the last axis, or if Centred a layer norm. Its operands
// are x, a gain and perhaps a bias, the last two in the type that x is computed in.
type Norm struct {
	Centred bool
	Epsilon float64
}

func (o Norm) Name() string {
	if o.Centred {
		return "ops.LayerNorm"
	}
	return "ops.RMSNorm"
}

func (o Norm) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := o.check(in)
	if err != nil {
		return adapter.Def{}, err
	}
	width := x.Shape[len(x.Shape)-1]
	forward := func(a adapter.Args) kernel.Norm {
		return kernel.Norm{Width: width, Centred: o.Centred, Epsilon: o.Epsilon, X: a.In[0], Gain: a.In[1], Bias: optional(a.In, 2), Y: a.Out}
	}
	return adapter.Def{
		Dtype: x.Dtype, Shape: x.Shape, Joint: true,
		Forward: func(a adapter.Args) kernel.Call { return forward(a) },
		Grads: gradsOfFirst(in.Len(), adapter.Grad{Inputs: []int{0, 1}, Kernel: func(a adapter.Args) kernel.Call {
			return kernel.NormGrad{Norm: forward(a), DY: a.Upstream, DX: a.Grads[0], DGain: a.Grads[1], DBias: optional(a.Grads, 2)}
		}}),
	}, nil
}

func (o Norm) check(in adapter.Operands) (adapter.Operand, error) {
	x, last, err := alongAxis(in, -1)
	if err == nil {
		err = Within("epsilon", o.Epsilon, 0, math.MaxFloat32, "a finite number, 0 or more")
	}
	if err != nil {
		return x, err
	}
	for i, name := range []string{"gain", "bias"}[:in.Len()-1] {
		vector, err := in.Any(1+i, name)
		if err != nil {
			return x, err
		}
		if vector.Expect(x.Wide(), x.Shape[last:]) != nil {
			return x, fmt.Errorf("%s; for x of shape %v, want %s [%d]", describe(vector), []int(x.Shape), x.Companions(), x.Shape[last])
		}
	}
	return x, nil
}
