// Package half provides the float16 and bfloat16 types, two bytes an element.
//
// They are storage formats: the fused ops load them, compute in float32 and
// round once. Losses and row statistics of half values are float32. ops.Cast
// converts within a graph, and the functions here convert values outside one.
//
// The fused ops take half values on any of Gorgonia's machines. Most of
// Gorgonia's own ops do not: see [NewTapeMachine].
package half

import (
	"errors"
	"fmt"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/bfloat"
	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

var (
	// Float16 is IEEE 754 binary16: 11 significant bits, up to 65504. Its
	// elements are Float16 of github.com/x448/float16.
	Float16 tensor.Dtype = value.Float16
	// BFloat16 has 8 significant bits and the range of float32. Its elements are [BF16].
	BFloat16 tensor.Dtype = value.BFloat16
)

// BF16 is the bits of one bfloat16. Its method Float32 gives its value, and String prints that.
type BF16 = bfloat.BFloat16

// NewBF16 rounds v to the nearest bfloat16, and a tie to even.
func NewBF16(v float32) BF16 { return bfloat.From(v) }

// New returns a tensor of type dt that holds values, rounded. With no shape it is a vector.
func New(dt tensor.Dtype, values []float32, shape ...int) (*tensor.Dense, error) {
	if len(shape) == 0 {
		shape = []int{len(values)}
	}
	if kernel.Quotient(len(values), shape) != 1 {
		return nil, fmt.Errorf("half.New: %d values do not fill shape %v", len(values), shape)
	}
	return convert("half.New", tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values)), dt)
}

// Convert returns a copy of v in another floating-point type. v may be a view, or on a GPU.
//
// A half tensor prints its bits, since package tensor takes its elements for
// integers. Print its Data, or its conversion to float32.
func Convert(v gorgonia.Value, to tensor.Dtype) (*tensor.Dense, error) {
	return convert("half.Convert", v, to)
}

// Float32s returns a copy of the elements of v, of any floating-point type, in row-major order.
func Float32s(v gorgonia.Value) ([]float32, error) {
	t, err := convert("half.Float32s", v, tensor.Float32)
	if err != nil {
		return nil, err
	}
	return t.Float32s(), nil
}

// Fill sets every element of t, of any floating-point type, to v.
func Fill(t tensor.Tensor, v float64) error {
	spec, err := describe(t)
	if err == nil {
		err = spec.Update(t, func(b kernel.Buffer) error { return cpu.Backend{}.Run("", kernel.Fill{Value: v, Dst: b}) })
	}
	if err != nil {
		return fmt.Errorf("half.Fill: the tensor %w", err)
	}
	return nil
}

func describe(v gorgonia.Value) (value.Spec, error) {
	if t, isDense := v.(*tensor.Dense); v == nil || isDense && t == nil {
		return value.Spec{}, errors.New("is nil")
	}
	spec := value.Spec{Dtype: v.Dtype(), Shape: v.Shape().Clone()}
	if !spec.Type().IsFloat() {
		return spec, fmt.Errorf("has type %s; want %s", value.Name(spec.Dtype), value.FloatNames)
	}
	if spec.Len() == 0 {
		return spec, fmt.Errorf("has shape %v, which holds no elements", []int(spec.Shape))
	}
	return spec, nil
}

func convert(name string, v gorgonia.Value, to tensor.Dtype) (*tensor.Dense, error) {
	if !value.TypeOf(to).IsFloat() {
		return nil, fmt.Errorf("%s: cannot convert to %s; want %s", name, value.Name(to), value.FloatNames)
	}
	spec, err := describe(v)
	var src kernel.Buffer
	if err == nil {
		src, err = spec.Fetch(v)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: the value %w", name, err)
	}
	spec.Dtype = to
	dst, err := spec.AllocHost()
	if err == nil {
		err = cpu.Backend{}.Run(name, kernel.Cast{Src: src, Dst: dst})
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return spec.Dense(dst), nil
}
