package op

import (
	"errors"
	"fmt"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// MatMul is Batch products of an M×K matrix of its first operand and a K×N matrix of its second, whatever
// their shapes say. Either may be stored transposed. A third operand is a bias, which is added to each row.
// The result has the type of the first. If that is float32, the second may be of a half type, and then so may the bias.
type MatMul struct {
	Batch, M, N, K int
	TransA, TransB bool
	Shape          []int // of the result
}

func (MatMul) Name() string { return "op.MatMul" }

func (o MatMul) Define(in adapter.Operands) (adapter.Def, error) {
	dt, err := o.check(in)
	if err != nil {
		return adapter.Def{}, err
	}
	grads := []adapter.Grad{
		{Of: 0, Inputs: []int{1}, Kernel: func(a adapter.Args) kernel.Call {
			return transposedIf(o.TransA, kernel.MatMul{Batch: o.Batch, M: o.M, N: o.K, K: o.N, TransB: !o.TransB, A: a.Upstream, B: a.In[1], C: a.Grad})
		}},
		{Of: 1, Inputs: []int{0}, Kernel: func(a adapter.Args) kernel.Call {
			return transposedIf(o.TransB, kernel.MatMul{Batch: o.Batch, M: o.K, N: o.N, K: o.M, TransA: !o.TransA, A: a.In[0], B: a.Upstream, C: a.Grad})
		}},
		{Of: 2, Kernel: func(a adapter.Args) kernel.Call {
			return o.biasGrad(a.Upstream, a.Grad)
		}},
	}
	return adapter.Def{
		Dtype: dt, Shape: o.Shape, Grads: grads[:in.Len()],
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.MatMul{
				Batch: o.Batch, M: o.M, N: o.N, K: o.K, TransA: o.TransA, TransB: o.TransB,
				A: a.In[0], B: a.In[1], Bias: optional(a.In, 2), C: a.Out,
			}
		},
	}, nil
}

func (o MatMul) biasGrad(upstream, grad kernel.Buffer) kernel.Call {
	columns := kernel.Lines{Outer: 1, Length: o.M, Inner: o.N}
	if grad.Type == upstream.Type {
		return kernel.Reduce{Lines: columns, X: upstream, Y: grad}
	}
	return withScratch(upstream.Type, []int{o.N}, func(sums []kernel.Buffer) kernel.Call {
		return kernel.Sequence{kernel.Reduce{Lines: columns, X: upstream, Y: sums[0]}, kernel.Cast{Src: sums[0], Dst: grad}}
	})
}

// factorTypes says in an error what multiplies allows.
const factorTypes = "of one type, or float32 and a half type"

// multiplies reports whether a product can take x and weights as they are.
func multiplies(x, weights adapter.Operand) bool { return weights.GoesWith(x.Dtype) }

// biasType is the type that a bias must have: that of x, unless it is that of the weights.
func biasType(x, weights, bias adapter.Operand) tensor.Dtype {
	if bias.Dtype == weights.Dtype {
		return weights.Dtype
	}
	return x.Dtype
}

func (o MatMul) check(in adapter.Operands) (dt tensor.Dtype, err error) {
	names, shapes := []string{"a", "b", "bias"}, [][]int{{o.Batch, o.M, o.K}, {o.Batch, o.K, o.N}, {o.N}}
	var operands [3]adapter.Operand
	for i := range in.Len() {
		operands[i], err = in.Float(i, names[i])
		if err == nil {
			err = holds(operands[i], shapes[i]...)
		}
		if err != nil {
			return dt, err
		}
	}
	a, b, bias := operands[0], operands[1], operands[2]
	dt = a.Dtype
	if !multiplies(a, b) {
		return dt, fmt.Errorf("b has type %v; want %v", b.Dtype, dt)
	}
	if in.Len() > 2 && bias.Dtype != biasType(a, b, bias) {
		return dt, fmt.Errorf("bias has type %v; want %v", bias.Dtype, dt)
	}
	if in.Len() > 2 && o.Batch > 1 {
		return dt, errors.New("a batch of products takes no bias")
	}
	if kernel.Product(o.Shape) != o.Batch*o.M*o.N {
		return dt, fmt.Errorf("%d matrices of %d×%d cannot take shape %v", o.Batch, o.M, o.N, o.Shape)
	}
	return dt, nil
}

// transposedIf gives the transpose of c's result, as (A·B)ᵀ = Bᵀ·Aᵀ.
func transposedIf(transpose bool, c kernel.MatMul) kernel.MatMul {
	if transpose {
		c.M, c.N = c.N, c.M
		c.A, c.B = c.B, c.A
		c.TransA, c.TransB = !c.TransB, !c.TransA
	}
	return c
}
