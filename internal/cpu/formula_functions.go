package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// argumentOrder says how a microkernel takes the arguments of a term.
type argumentOrder uint8

const (
	inOrder argumentOrder = iota
	swapped
	commutes
)

// functionOf gives the microkernels of a term. A RoundTerm has none.
func (e engine[T]) functionOf(t kernel.Term) (simd.Function[T], argumentOrder) {
	switch t.Kind {
	case kernel.UnaryTerm:
		return e.unaryFunction(kernel.UnaryFunc(t.Func)), inOrder
	case kernel.BinaryTerm:
		return e.binaryFunction(kernel.BinaryFunc(t.Func))
	case kernel.ActivationTerm:
		return simd.Function[T]{e.activation(kernel.Activation(t.Func)).Rows}, inOrder
	case kernel.SelectTerm:
		return e.Functions.Select, inOrder
	default:
		return simd.Function[T]{}, inOrder
	}
}

func (e engine[T]) unaryFunction(which kernel.UnaryFunc) simd.Function[T] {
	if which == kernel.Tanh {
		return simd.Function[T]{e.Tanh.Rows}
	}
	f := &e.Functions
	return *[...]*simd.Function[T]{
		kernel.Abs: &f.Abs, kernel.Sign: &f.Sign, kernel.Ceil: &f.Ceil, kernel.Floor: &f.Floor, kernel.Neg: &f.Neg,
		kernel.Square: &f.Square, kernel.Cube: &f.Cube, kernel.Sqrt: &f.Sqrt, kernel.Inverse: &f.Inverse, kernel.InverseSqrt: &f.InverseSqrt,
		kernel.Exp: &f.Exp, kernel.Expm1: &f.Expm1, kernel.Log: &f.Log, kernel.Log2: &f.Log2, kernel.Log1p: &f.Log1p,
		kernel.Sigmoid: &f.Sigmoid, kernel.Softplus: &f.Softplus, kernel.Sin: &f.Sin, kernel.Cos: &f.Cos,
	}[which]
}

func (e engine[T]) binaryFunction(which kernel.BinaryFunc) (simd.Function[T], argumentOrder) {
	f := &e.Functions
	entry := [...]struct {
		function *simd.Function[T]
		order    argumentOrder
	}{
		kernel.Add:          {&f.Add, commutes},
		kernel.Sub:          {&f.Sub, inOrder},
		kernel.Mul:          {&f.Mul, commutes},
		kernel.Div:          {&f.Div, inOrder},
		kernel.Pow:          {&f.Pow, inOrder},
		kernel.Less:         {&f.Greater, swapped},
		kernel.Greater:      {&f.Greater, inOrder},
		kernel.LessEqual:    {&f.GreaterEqual, swapped},
		kernel.GreaterEqual: {&f.GreaterEqual, inOrder},
		kernel.Equal:        {&f.Equal, commutes},
		kernel.NotEqual:     {&f.NotEqual, commutes},
		kernel.Maximum:      {&f.Maximum, commutes},
		kernel.Minimum:      {&f.Minimum, commutes},
	}[which]
	return *entry.function, entry.order
}

func (e engine[T]) activation(which kernel.Activation) *simd.Kernel[T] {
	return [...]*simd.Kernel[T]{
		kernel.GELU: &e.GELU, kernel.GELUGrad: &e.GELUGrad, kernel.SwiGLU: &e.SwiGLU, kernel.SwiGLUGrad: &e.SwiGLUGrad,
	}[which]
}

// prefetches reports whether the microkernel of a term does.
func prefetches(t kernel.Term) bool {
	switch t.Kind {
	case kernel.UnaryTerm:
		f := kernel.UnaryFunc(t.Func)
		return f != kernel.Tanh && f != kernel.Sin && f != kernel.Cos
	case kernel.BinaryTerm:
		return kernel.BinaryFunc(t.Func) != kernel.Pow
	default:
		return t.Kind != kernel.RoundTerm
	}
}
