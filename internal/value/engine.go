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
		return cpu.Backend{}.Run("Add", kernel.Binary{Func: kernel.Add, A: first, B: b, Y: out})
	})
}
