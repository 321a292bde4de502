package ops_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// hostBackends has every set of CPU kernels, and each machine that takes half types.
func hostBackends() []backend {
	all := kernelBackends()
	return append(slices.Clip(all[:len(all)-1]), halfTape, planned, simulated)
}

// requireAsIfWidened runs a graph on its inputs as they are, and on float32 copies. The results
// must have the same bits, once each gradient is rounded to the type of its input.
func requireAsIfWidened(t *testing.T, b backend, c trial) {
	t.Helper()
	got := c.run(t, b)
	narrow := c.inputs
	c.inputs = nil
	for _, v := range narrow {
		c.inputs = append(c.inputs, valueOf(tensor.Float32, floats(v), v.Shape()...))
	}
	want := c.run(t, b)
	require.Equal(t, tensor.Float32, got.outputs[0].Dtype())
	require.Equal(t, floats(want.outputs[0]), floats(got.outputs[0]))
	for i, g := range got.grads {
		require.Equal(t, narrow[i].Dtype(), g.Dtype())
		require.Positive(t, largest(floats(g)))
		require.Equal(t, rounded(g.Dtype(), floats(want.grads[i])), floats(g), "gradient %d", i)
	}
}

func TestProductsOfFloat32AndHalfWeights(t *testing.T) {
	const in, out = 70, 83
	onEach(t, append(hostBackends(), onGPUUnpooled), func(t *testing.T, b backend) {
		for i, rows := range []int{2, 7, 50, 1} {
			r, dt := seeded(rows), halfTypes[i%2]
			x, dy := randomValue(r, tensor.Float32, 1, rows, in), [][]float64{normals(r, rows*out, 1)}
			bias := randomValue(r, []tensor.Dtype{dt, tensor.Float32}[i/2], 1, out)
			requireAsIfWidened(t, b, trial{
				inputs: []gorgonia.Value{x, randomValue(r, dt, 1, out, in), bias}, wrt: 3, upstream: dy,
				build: func(in []*node) []*node { return []*node{must(ops.Linear(in[0], in[1], in[2]))} },
			})
			c := segmentCase{lengths: []int{rows / 3, 0, rows - rows/3}, weights: 3, in: in, out: out, columnMajor: i/2 == 0}
			requireAsIfWidened(t, b, trial{
				inputs: []gorgonia.Value{x, randomValue(r, dt, 1, c.weightShape()...)}, wrt: 2, upstream: dy,
				build: func(in []*node) []*node { return []*node{must(c.build(in[0], in[1]))} },
			})
		}
	})
}

// A GPU widens so large a weight in pieces, along each axis in one of the three products.
func TestLargeHalfWeightsOnTheGPU(t *testing.T) {
	onEach(t, []backend{onGPUUnpooled}, func(t *testing.T, b backend) {
		for _, size := range [][3]int{{5, 70, 83}, {3, 2050, 8203}} {
			rows, in, out := size[0], size[1], size[2]
			requireAsIfWidened(t, b, trial{
				inputs: []gorgonia.Value{
					valueOf(tensor.Float32, dyadic(0, rows*in), rows, in), valueOf(half.BFloat16, dyadic(1, out*in), out, in), valueOf(half.BFloat16, dyadic(2, out), out),
				},
				wrt: 3, upstream: [][]float64{dyadic(3, rows*out)},
				build: func(in []*node) []*node { return []*node{must(ops.Linear(in[0], in[1], in[2]))} },
			})
		}
	})
}

// With so many rows the compiler joins products of one x, which it must not do across types of weights.
func TestProductsOfWeightsOfSeveralTypes(t *testing.T) {
	const rows, width = 512, 16
	r := seeded(1)
	inputs := []gorgonia.Value{valueOf(tensor.Float32, dyadic(0, rows*width), rows, width)}
	for i, dt := range []tensor.Dtype{half.BFloat16, half.BFloat16, half.Float16, tensor.Float32} {
		inputs = append(inputs, valueOf(dt, dyadic(i+1, width*width), width, width))
	}
	requireAsIfWidened(t, planned, trial{
		inputs: inputs, upstream: [][]float64{dyadic(r.IntN(9), rows*width)},
		build: func(in []*node) []*node {
			y := must(ops.Linear(in[0], in[1], nil))
			for _, w := range in[2:] {
				y = must(ops.Add(y, must(ops.Linear(in[0], w, nil))))
			}
			return []*node{y}
		},
	})
}

func TestHalfWeightsAreNotCopied(t *testing.T) {
	g := gorgonia.NewGraph()
	x, w := leaf(g, "x", randomValue(seeded(1), tensor.Float32, 1, 3, 64)), leaf(g, "w", randomValue(seeded(2), half.BFloat16, 1, 48, 64))
	get(gorgonia.Grad(must(gorgonia.Sum(must(ops.Linear(x, w, nil)))), x))
	vm := get(ops.NewMachine(g))
	require.Contains(t, fmt.Sprint(vm), "float32[3 48]")
	require.NotContains(t, fmt.Sprint(vm), "float32[48 64]")
	require.NoError(t, vm.Close())
}
