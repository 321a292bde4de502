package ops_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// opCase is an op on inputs of some shapes, with all that it is compared to.
type opCase struct {
	name   string
	shapes [][]int
	// positive keeps the inputs in [0.25, 2.25]. Otherwise they are as far from 0, on either side.
	positive bool
	indices  gorgonia.Value // a last input, if any
	op       grad.Func
	native   grad.Func
	shape    []int // of the result
	// reference returns the result and each gradient.
	reference func(in [][]float64, dy []float64) [][]float64
}

func (c opCase) inputs(dt tensor.Dtype) (inputs []gorgonia.Value) {
	r := seeded(len(c.name))
	for _, shape := range c.shapes {
		values := make([]float64, kernel.Product(shape))
		for i := range values {
			values[i] = 0.25 + 2*r.Float64()
			if !c.positive && r.IntN(2) == 0 {
				values[i] = -values[i]
			}
		}
		inputs = append(inputs, valueOf(dt, values, shape...))
	}
	if c.indices != nil {
		inputs = append(inputs, c.indices)
	}
	return inputs
}

// typesOn lists the float types that a back end can differentiate in.
func typesOn(b backend) []tensor.Dtype {
	if b.lisp {
		return floatTypes
	}
	return allTypes
}

func (c opCase) checkAgainstReference(t *testing.T, b backend, dt tensor.Dtype) {
	t.Helper()
	inputs := c.inputs(dt)
	var in [][]float64
	for _, v := range inputs[:len(c.shapes)] {
		in = append(in, floats(v))
	}
	dy := rounded(dt, normals(seeded(9), kernel.Product(c.shape), 1))
	o := trial{inputs: inputs, wrt: len(in), upstream: [][]float64{dy}, build: func(nodes []*node) []*node {
		y := must(c.op(nodes...))
		require.Equal(t, fmt.Sprint(dt, c.shape), fmt.Sprint(y.Dtype(), []int(y.Shape())), c.name)
		return []*node{y}
	}}.run(t, b)
	want := c.reference(in, dy)
	for i, got := range append(o.outputs, o.grads...) {
		requireNear(t, fmt.Sprint("result ", i, " of ", c.name, c.shapes, dt), dt, floats(got), want[i], 1)
	}
	for i := range in {
		require.Equal(t, in[i], floats(inputs[i]), "%s has changed an input", c.name)
	}
}

func testAgainstReferences(t *testing.T, cases []opCase) {
	t.Helper()
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		for _, c := range cases {
			for _, dt := range typesOn(b) {
				// Gorgonia cannot give a half scalar a dual value.
				if !isHalf(dt) || !b.accumulates || len(c.shapes[0]) > 0 {
					c.checkAgainstReference(t, b, dt)
				}
			}
		}
	})
}

// testAgainstNativeGraphs also takes finite differences, under a random upstream gradient.
func testAgainstNativeGraphs(t *testing.T, cases []opCase) {
	t.Helper()
	onEach(t, []backend{plainTape, planned, onGPU}, func(t *testing.T, b backend) {
		for _, c := range cases {
			t.Run(c.name, func(t *testing.T) {
				for _, dt := range allTypes {
					checkGradient(t, b, c.op, c.native, allVaried(c.inputs(dt))...)
				}
			})
		}
	})
}

func ofFirst(f func(*node) (*node, error)) grad.Func {
	return func(in ...*node) (*node, error) { return f(in[0]) }
}
