package ops

import (
	"fmt"
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
)

const defaultScratchLimit = 32 << 20

// invalid is the error of an op's arguments.
func invalid(op string, err error) error { return fmt.Errorf("%s: %w", op, err) }

// within checks a number that must be in [low, high].
func within(what string, v, low, high float64, want string) error {
	if !(v >= low && v <= high) {
		return fmt.Errorf("%s is %v; want %s", what, v, want)
	}
	return nil
}

func finite(what string, v float64) error {
	return within(what, v, -math.MaxFloat32, math.MaxFloat32, "a finite number")
}

// upTo lists the numbers from 0 to n − 1.
func upTo(n int) (list []int) {
	for i := range n {
		list = append(list, i)
	}
	return list
}

// gradsOfFirst is one joint gradient for each of the first n inputs.
func gradsOfFirst(n int, grad adapter.Grad) (grads []adapter.Grad) {
	for grad.Of = range n {
		grads = append(grads, grad)
	}
	return grads
}

// alike checks that two arguments are floating-point, and of one type and shape.
func alike(firstName string, first *Node, secondName string, second *Node) (adapter.Operand, error) {
	a, err := adapter.DescribeFloat(firstName, first)
	if err != nil {
		return a, err
	}
	b, err := adapter.DescribeFloat(secondName, second)
	if err == nil && (a.Dtype != b.Dtype || !slices.Equal(a.Shape, b.Shape)) {
		err = fmt.Errorf("%s is %v %v and %s is %v %v; want one type and shape", firstName, a.Dtype, []int(a.Shape), secondName, b.Dtype, []int(b.Shape))
	}
	return a, err
}
