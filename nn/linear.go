package nn

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Linear maps x of shape [..., in] to x·Weightᵀ + Bias, of shape [..., out].
// If x is of a half type, float32 parameters are cast to that type on the way.
// Parameters of a half type serve an x of any floating-point type.
type Linear struct {
	Weight *Param // [out, in]
	Bias   *Param // [out], or nil for none
	// Transposed says that Weight is [in, out], as GPT-2 stores it.
	Transposed bool
}

// NewLinear adds the parameters name.weight and name.bias, drawn uniformly from ±1/√in as in PyTorch.
func NewLinear(params *Params, name string, in, out int) (*Linear, error) {
	l, err := newLinear(params, name, in, out, true)
	if err != nil {
		return nil, fmt.Errorf("nn.NewLinear: %w", err)
	}
	return l, nil
}

// NewLinearWithoutBias is [NewLinear] with name.weight alone.
func NewLinearWithoutBias(params *Params, name string, in, out int) (*Linear, error) {
	l, err := newLinear(params, name, in, out, false)
	if err != nil {
		return nil, fmt.Errorf("nn.NewLinearWithoutBias: %w", err)
	}
	return l, nil
}

func newLinear(params *Params, name string, in, out int, bias bool) (l *Linear, err error) {
	l = new(Linear)
	l.Weight, err = params.add(name+".weight", uniformFor(in), out, in)
	if err == nil && bias {
		l.Bias, err = params.add(name+".bias", uniformFor(in), out)
	}
	return l, err
}

func uniformFor(in int) func(*rand.Rand) float64 {
	return func(r *rand.Rand) float64 { return (2*r.Float64() - 1) / math.Sqrt(float64(in)) }
}

const linearName = "nn.Linear"

// Forward implements [Layer].
func (l *Linear) Forward(x *Node) (*Node, error) {
	inputs, err := l.inputs(x)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", linearName, err)
	}
	if !l.Transposed {
		return adapter.ApplyAs(linearName, op.Linear{}, inputs...)
	}
	in, out := l.sizes()
	shape := x.Shape().Clone()
	shape[len(shape)-1] = out
	return adapter.ApplyAs(linearName, op.MatMul{Batch: 1, M: x.Shape().TotalSize() / in, N: out, K: in, Shape: shape}, inputs...)
}

func (l *Linear) sizes() (in, out int) {
	shape := l.Weight.value.Shape()
	if l.Transposed {
		return shape[0], shape[1]
	}
	return shape[1], shape[0]
}

// inputs checks x against the parameters, and returns it with their nodes.
func (l *Linear) inputs(x *Node) ([]*Node, error) {
	if l == nil || !l.Weight.hasRank(2) {
		return nil, errors.New("its Weight is not a matrix; make the layer with NewLinear")
	}
	in, err := adapter.DescribeFloat("x", x)
	if err != nil {
		return nil, err
	}
	w := l.Weight.value
	width, outputs := l.sizes()
	if len(in.Shape) == 0 || in.Shape[len(in.Shape)-1] != width || !l.Weight.suits(in) {
		return nil, fmt.Errorf("x is %v %v; %s wants %v [... %d]", in.Dtype, []int(in.Shape), l.Weight.name, w.Dtype(), width)
	}
	params := []*Param{l.Weight}
	if b := l.Bias; b != nil {
		if !b.hasRank(1) || b.value.Size() != outputs || b.value.Dtype() != w.Dtype() {
			return nil, fmt.Errorf("its Bias is not %v [%d], as %s wants", w.Dtype(), outputs, l.Weight.name)
		}
		params = append(params, b)
	}
	inputs := []*Node{x}
	for _, p := range params {
		n, err := p.nodeFor(x)
		if err != nil {
			return nil, err
		}
		inputs = append(inputs, n)
	}
	return inputs, nil
}
