package value

import (
	"errors"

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
	o := tensor.ParseFuncOpts(opts...)
	if o.Incr() != nil {
		return nil, errors.New("half tensors cannot be added with tensor.WithIncr")
	}
	sum := o.Reuse()
	if sum == nil && !o.Safe() {
		sum = a
	} else if sum == nil {
		sum = tensor.New(tensor.Of(s.Dtype), tensor.WithShape(s.Shape...), tensor.WithEngine(e))
	}
	left, leftErr := s.Read(a, new(kernel.Buffer))
	right, rightErr := s.Read(b, new(kernel.Buffer))
	if err := errors.Join(leftErr, rightErr); err != nil {
		return nil, errors.Join(errors.New("a term of a half-precision sum"), err)
	}
	return sum, s.Update(sum, func(out kernel.Buffer) error {
		return cpu.Backend{}.Run("Add", kernel.Binary{Func: kernel.Add, A: left, B: right, Y: out})
	})
}
