package op

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Within checks a number that must be in [low, high].
func Within(what string, v, low, high float64, want string) error {
	if !(v >= low && v <= high) {
		return fmt.Errorf("%s is %v; want %s", what, v, want)
	}
	return nil
}

// Finite checks a number that must be finite, even in float32.
func Finite(what string, v float64) error {
	return Within(what, v, -math.MaxFloat32, math.MaxFloat32, "a finite number")
}

// describe is the start of an error, such as "x is float32 [2 3]".
func describe(o adapter.Operand) string {
	return fmt.Sprintf("%s is %v %v", o.Name, o.Dtype, []int(o.Shape))
}

// movable checks an operand whose elements are only copied, and so may be of any type that a buffer holds.
func movable(in adapter.Operands, i int, name string) (adapter.Operand, error) {
	x, err := in.Any(i, name)
	if err == nil && value.TypeOf(x.Dtype) == 0 {
		err = fmt.Errorf("%s has type %v, which is not supported", name, x.Dtype)
	}
	return x, err
}

func indices(in adapter.Operands, i int, name string) (adapter.Operand, error) {
	ids, err := in.Any(i, name)
	if err == nil && !ids.IsIndex() {
		err = fmt.Errorf("%s has type %v; want int, int32 or int64", name, ids.Dtype)
	}
	return ids, err
}

// alongAxis checks the first operand of an op that works along one of its axes, and resolves the axis.
func alongAxis(in adapter.Operands, axis int) (adapter.Operand, int, error) {
	x, err := in.Float(0, "x")
	if err == nil {
		axis, err = x.Axis(axis)
	}
	return x, axis, err
}

// alike checks that the first two operands are floating-point, and of one type and shape.
func alike(in adapter.Operands, first, second string) (adapter.Operand, error) {
	a, aErr := in.Float(0, first)
	b, bErr := in.Float(1, second)
	err := cmp.Or(aErr, bErr)
	if err == nil && (a.Dtype != b.Dtype || !slices.Equal(a.Shape, b.Shape)) {
		err = fmt.Errorf("%s and %s; want one type and shape", describe(a), describe(b))
	}
	return a, err
}

// holds checks an operand that is taken to have another shape than its own.
func holds(x adapter.Operand, shape ...int) error {
	if kernel.Quotient(kernel.Product(x.Shape), shape) != 1 {
		return fmt.Errorf("%s of shape %v cannot take shape %v", x.Name, []int(x.Shape), shape)
	}
	return nil
}

// withAxis is a shape with other axes in the place of one.
func withAxis(shape []int, axis int, sizes ...int) []int {
	return slices.Concat(shape[:axis], sizes, shape[axis+1:])
}

// expect checks the type of an operand, and its shape apart from axes of size 1.
func expect(in adapter.Operands, i int, name string, dt tensor.Dtype, shape tensor.Shape) error {
	o, err := in.Any(i, name)
	if err != nil {
		return err
	}
	return o.Expect(dt, shape)
}
