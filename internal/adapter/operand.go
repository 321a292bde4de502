package adapter

import (
	"fmt"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Operand is an argument of an op that is known to be a usable node.
type Operand struct {
	Name  string
	Dtype tensor.Dtype
	Shape tensor.Shape
}

// Describe checks that n is a node with a value of known, non-empty shape.
func Describe(name string, n *Node) (Operand, error) {
	if n == nil {
		return Operand{}, fmt.Errorf("%s is nil", name)
	}
	if n.Type() == nil {
		return Operand{}, fmt.Errorf("%s is a statement, which has no value", name)
	}
	o := Operand{name, n.Dtype(), n.Shape()}
	if len(o.Shape) == 0 && !n.IsScalar() {
		return o, fmt.Errorf("%s has no shape; give it one with gorgonia.WithShape", name)
	}
	for _, d := range o.Shape {
		if d <= 0 {
			return o, fmt.Errorf("%s has shape %v, which holds no elements", name, []int(o.Shape))
		}
	}
	if _, err := kernel.SizeOf(value.TypeOf(o.Dtype), o.Shape...); err != nil {
		return o, fmt.Errorf("%s: %w", name, err)
	}
	return o, nil
}

// DescribeFloat is Describe for an argument that must be floating-point.
func DescribeFloat(name string, n *Node) (Operand, error) {
	o, err := Describe(name, n)
	if err == nil && !o.IsFloat() {
		err = fmt.Errorf("%s has type %v; want %s", name, o.Dtype, value.FloatNames)
	}
	return o, err
}

// IsFloat reports whether o is of a floating-point type that kernels take.
func (o Operand) IsFloat() bool { return value.TypeOf(o.Dtype).IsFloat() }

// IsIndex reports whether o can hold labels or ids.
func (o Operand) IsIndex() bool { return value.TypeOf(o.Dtype).IsIndex() }

// Wide is the type that o is computed in, and that its statistics have.
func (o Operand) Wide() tensor.Dtype { return value.Compute(o.Dtype) }

// GoesWith reports whether kernels can read a value of type dt alongside o.
func (o Operand) GoesWith(dt tensor.Dtype) bool { return dt == o.Dtype || dt == o.Wide() }

// Companions names the types that go with o.
func (o Operand) Companions() string {
	if o.Wide() == o.Dtype {
		return o.Dtype.String()
	}
	return fmt.Sprint(o.Dtype, " or ", o.Wide())
}

// Problem describes the lines of o along a resolved axis.
func (o Operand) Problem(axis int) *kernel.Problem {
	return &kernel.Problem{Lines: kernel.Along(o.Shape, axis), Type: value.TypeOf(o.Dtype)}
}

// Axis resolves an axis of o, counting a negative one from the end.
func (o Operand) Axis(axis int) (int, error) {
	rank := len(o.Shape)
	if rank == 0 {
		return 0, fmt.Errorf("%s is a scalar, which has no axis %d", o.Name, axis)
	}
	if axis < -rank || axis >= rank {
		return 0, fmt.Errorf("axis %d is outside [%d, %d) for %s of shape %v", axis, -rank, rank, o.Name, []int(o.Shape))
	}
	return (axis + rank) % rank, nil
}

// Expect checks the type of o, and its shape apart from axes of size 1.
func (o Operand) Expect(dt tensor.Dtype, shape tensor.Shape) error {
	if o.Dtype != dt {
		return fmt.Errorf("%s has type %v; want %v", o.Name, o.Dtype, dt)
	}
	if !value.SameLayout(o.Shape, shape) {
		return fmt.Errorf("%s has shape %v; want %v", o.Name, []int(o.Shape), []int(shape))
	}
	return nil
}
