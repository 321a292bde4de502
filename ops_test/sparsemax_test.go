package ops_test

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

var sparseMaxOp = axisOp{name: "SparseMax", outputs: 1, build: variadic(ops.SparseMax), reference: sparseMaxReference}

// sparseMaxReference sorts, as Martins and Astudillo (2016) do.
func sparseMaxReference(x []float64, upstream [][]float64) ([][]float64, []float64) {
	top := slices.Max(x)
	if math.IsNaN(top) || math.IsInf(top, 0) {
		return [][]float64{repeated(nan, len(x))}, repeated(nan, len(x))
	}
	var sum, threshold float64
	for i, gap := range slices.Sorted(slices.Values(mapped(x, func(_ int, v float64) float64 { return top - v }))) {
		sum += gap
		if float64(i+1)*gap < 1+sum {
			threshold = (1 + sum) / float64(i+1)
		}
	}
	y := mapped(x, func(_ int, v float64) float64 { return max(threshold-(top-v), 0) })
	return [][]float64{y}, sparseMaxGradient(y, upstream[0])
}

// supportOf is 1 where a probability is not 0.
func supportOf(y []float64) []float64 {
	return mapped(y, func(_ int, p float64) float64 { return math.Ceil(p) })
}

func sparseMaxGradient(y, dy []float64) []float64 {
	kept := supportOf(y)
	mean := total(mapped(dy, func(i int, v float64) float64 { return v * kept[i] })) / total(kept)
	return mapped(dy, func(i int, v float64) float64 { return (v - mean) * kept[i] })
}

// The gradient jumps where an element meets the threshold, so it is held to the y that the op gave.
func sparseMaxProperty(t *testing.T, b backend, d dice) []bounded {
	shape, a := d.shape(1), arithmeticOf(d.dt, b)
	x := d.spoil(randomValue(d.Rand, d.dt, oneOf(d, 0.02, 0.3, 2), shape...), nan, inf, -inf, 6e4, -6e4)
	c, lines := sparseMaxOp.trial(x, d.IntN(2*len(shape))-len(shape))
	t.Log(d.dt, lines)
	got := c.run(t, b)
	y, _ := sparseMaxOp.reference.along(lines, floats(x), c.upstream)
	_, ofY := lineReference(func(y []float64, _ [][]float64) ([][]float64, []float64) {
		// The threshold is a mean of the kept elements' distances from the top, none of which is over max y.
		kept := total(supportOf(y))
		return nil, repeated((kept+4)*a.unit*slices.Max(y), len(y))
	}).along(lines, y[0], c.upstream)
	ofDX, dx := lineReference(func(y []float64, upstream [][]float64) ([][]float64, []float64) {
		dy := allExactly(mapped(y, func(i int, p float64) float64 { return math.Ceil(p) * upstream[0][i] }))
		kept := total(supportOf(y))
		mean := a.over(a.sum(len(y), func(i int) inexact { return dy[i] }), exactly(kept))
		return [][]float64{errorsOf(inexacts(len(y), func(i int) inexact { return a.sub(dy[i], mean) }))}, sparseMaxGradient(y, upstream[0])
	}).along(lines, floats(got.outputs[0]), c.upstream)
	return withBounds(got.results(), [][]float64{y[0], dx}, [][]float64{ofY, ofDX[0]})
}

func TestSparseMaxAgainstNativeGraphAndFiniteDifferences(t *testing.T) {
	onEach(t, append(kernelBackends(), planned), func(t *testing.T, b backend) {
		for axis := range 2 {
			checkGradient(t, b,
				func(in ...*node) (*node, error) { return nn.SparseMax{Axes: []int{axis}}.Forward(in[0]) },
				func(in ...*node) (*node, error) { return native.SparseMax(in[0], axis) },
				varied(randomValue(seeded(1), tensor.Float64, 0.5, 4, 6)))
		}
	})
}

func TestSparseMaxOfLongRowsAndTies(t *testing.T) {
	const long = 70001
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		for _, x := range []gorgonia.Value{
			randomValue(seeded(1), tensor.Float64, 0.01, 1, long),
			valueOf(tensor.Float32, repeated(3e38, long), 1, long),
			valueOf(tensor.Float32, []float64{1, 0, 0, 0.5, 0.5, -inf, -3e38, 3e38, 0}, 3, 3),
		} {
			sparseMaxOp.verify(t, b, x, -1)
		}
	})
}

func TestSparseMaxTrainsAmongNativeOps(t *testing.T) {
	g := gorgonia.NewGraph()
	w := leaf(g, "w", valueOf(tensor.Float32, []float64{0.1, 0, 0.2}, 1, 3))
	target := []float64{0.75, 0.25, 0}
	y := must(ops.SparseMax(must(gorgonia.Tanh(w))))
	get(gorgonia.Grad(must(gorgonia.Sum(must(gorgonia.Square(must(gorgonia.Sub(y, leaf(g, "target", valueOf(tensor.Float32, target, 1, 3)))))))), w))
	var got gorgonia.Value
	gorgonia.Read(y, &got)
	vm, solver := get(ops.Compile(g)), gorgonia.NewVanillaSolver(gorgonia.WithLearnRate(0.3))
	for range 60 {
		require.NoError(t, vm.Train(solver, []gorgonia.ValueGrad{w}))
	}
	require.InDeltaSlice(t, target, floats(got), 1e-4)
}
