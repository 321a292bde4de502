package value

import (
	"errors"
	"fmt"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// HalfEngine is Gorgonia's engine with an Add for the half types. That is all
// that Gorgonia needs to sum gradients, to keep dual values and to slice.
type HalfEngine struct{ gorgonia.StandardEngine }

// Add implements tensor.Adder.
func (e HalfEngine) Add(a, b tensor.Tensor, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	s := Spec{a.Dtype(), a.Shape()}
	if !s.Type().IsHalf() {
		return e.StandardEngine.Add(a, b, opts...)
	}
	other, err := s.Read(b, new(kernel.Buffer))
	if err != nil {
		return nil, fmt.Errorf("the second term %w", err)
	}
	return e.add(s, a, other, opts)
}

// AddScalar implements tensor.Adder.
func (e HalfEngine) AddScalar(a tensor.Tensor, b any, leftTensor bool, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	s := Spec{a.Dtype(), a.Shape()}
	scalar, isTensor := b.(tensor.Tensor)
	if !s.Type().IsHalf() || !isTensor {
		return e.StandardEngine.AddScalar(a, b, leftTensor, opts...)
	}
	other, err := Spec{Dtype: s.Dtype}.Read(scalar, new(kernel.Buffer))
	if err != nil {
		return nil, fmt.Errorf("the scalar term %w", err)
	}
	return e.add(s, a, other, opts)
}

func (e HalfEngine) add(s Spec, a tensor.Tensor, b kernel.Buffer, opts []tensor.FuncOpt) (tensor.Tensor, error) {
	o := tensor.ParseFuncOpts(opts...)
	if o.Incr() != nil {
		return nil, errors.New("half tensors cannot be added with tensor.WithIncr")
	}
	first, err := s.Read(a, new(kernel.Buffer))
	if err != nil {
		return nil, fmt.Errorf("the first term %w", err)
	}
	sum := o.Reuse()
	if sum == nil && !o.Safe() {
		sum = a
	} else if sum == nil {
		sum = s.Dense(s.NewHost())
		tensor.WithEngine(e)(sum)
	}
	return sum, s.Update(sum, func(out kernel.Buffer) error {
		return cpu.Backend{}.Run("Add", addition(out, first, b))
	})
}

var sumFormula = kernel.Formula{
	Terms: []kernel.Term{
		{Kind: kernel.InputTerm, Func: 0}, {Kind: kernel.InputTerm, Func: 1},
		{Kind: kernel.BinaryTerm, Func: int(kernel.Add), Args: [3]int{0, 1}},
	},
	Results: []int{2},
}

// addition sets out, which may be a, to a + b. A b of one element repeats.
func addition(out, a, b kernel.Buffer) kernel.Map {
	layouts := make([]kernel.Layout, 2)
	if b.Len < out.Len {
		layouts[1] = kernel.Layout{Shape: []int{out.Len}, Strides: []int{0}}
	}
	return kernel.Map{Formula: sumFormula, Layouts: layouts, In: []kernel.Buffer{a, b}, Out: []kernel.Buffer{out}}
}
