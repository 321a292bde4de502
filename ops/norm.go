package ops

import (
	"fmt"
	"math"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// RMSNorm returns gain·x/√(mean(x²) + epsilon), along the last axis. gain has one element
// for each of a row, and the type of x, or float32 if that is a half type.
func RMSNorm(x, gain *Node, epsilon float64) (*Node, error) {
	return norm("ops.RMSNorm", false, epsilon, x, gain)
}

// LayerNorm is [RMSNorm] of x less the mean of its row, plus bias, which is like gain and may be nil.
func LayerNorm(x, gain, bias *Node, epsilon float64) (*Node, error) {
	if bias == nil {
		return norm("ops.LayerNorm", true, epsilon, x, gain)
	}
	return norm("ops.LayerNorm", true, epsilon, x, gain, bias)
}

func norm(name string, centred bool, epsilon float64, inputs ...*Node) (*Node, error) {
	in, last, err := alongAxis(name, inputs[0], -1)
	if err != nil {
		return nil, err
	}
	width := in.Shape[last]
	err = within("epsilon", epsilon, 0, math.MaxFloat32, "a finite number, 0 or more")
	for i := 1; err == nil && i < len(inputs); i++ {
		inputs[i], err = widened([]string{1: "gain", 2: "bias"}[i], inputs[i], in, width)
	}
	if err != nil {
		return nil, invalid(name, err)
	}
	forward := func(a adapter.Args) kernel.Norm {
		return kernel.Norm{Width: width, Centred: centred, Epsilon: epsilon, X: a.In[0], Gain: a.In[1], Bias: third(a.In), Y: a.Out}
	}
	return adapter.Apply(adapter.Def{
		Name: name, Params: fmt.Sprint("epsilon ", epsilon), Dtype: in.Dtype, Shape: in.Shape, Joint: true,
		Forward: func(a adapter.Args) kernel.Call { return forward(a) },
		Grads: gradsOfFirst(len(inputs), adapter.Grad{Inputs: []int{0, 1}, Kernel: func(a adapter.Args) kernel.Call {
			return kernel.NormGrad{Norm: forward(a), DY: a.Upstream, DX: a.Grads[0], DGain: a.Grads[1], DBias: third(a.Grads)}
		}}),
	}, inputs...)
}

func third(buffers []kernel.Buffer) kernel.Buffer {
	if len(buffers) < 3 {
		return kernel.Buffer{}
	}
	return buffers[2]
}

// widened checks a vector that goes with x, and returns it in the type that x is computed in.
func widened(what string, n *Node, x adapter.Operand, length int) (*Node, error) {
	o, err := adapter.Describe(what, n)
	if err != nil {
		return nil, err
	}
	if !x.GoesWith(o.Dtype) || o.Expect(o.Dtype, []int{length}) != nil {
		return nil, fmt.Errorf("%s is %v %v; for x of shape %v, want %s [%d]", what, o.Dtype, []int(o.Shape), []int(x.Shape), x.Companions(), length)
	}
	return Cast(n, x.Wide())
}
