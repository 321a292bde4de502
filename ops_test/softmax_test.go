package ops_test

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// axisOp is a member of the softmax family, with its references.
type axisOp struct {
	name          string
	outputs       int
	perLine       bool
	build, native func(x *node, axis int) []*node
	layer         func(axis int) nn.Layer
	reference     lineReference
}

func variadic(f func(*node, ...int) (*node, error)) func(*node, int) []*node {
	return func(x *node, axis int) []*node { return []*node{must(f(x, axis))} }
}

func single(f func(*node, int) (*node, error)) func(*node, int) []*node {
	return func(x *node, axis int) []*node { return []*node{must(f(x, axis))} }
}

func pair(f func(*node, int) (*node, *node, error)) func(*node, int) []*node {
	return func(x *node, axis int) []*node {
		a, b, err := f(x, axis)
		return []*node{must(a, err), b}
	}
}

var (
	softMaxOp = axisOp{"SoftMax", 1, false, variadic(ops.SoftMax), single(native.SoftMax),
		func(axis int) nn.Layer { return nn.SoftMax{Axes: []int{axis}} }, softMaxReference(1)}
	logSoftMaxOp = axisOp{"LogSoftMax", 1, false, variadic(ops.LogSoftMax), single(native.LogSoftMax),
		func(axis int) nn.Layer { return nn.LogSoftMax{Axes: []int{axis}} }, logSoftMaxReference}
	softMinOp = axisOp{"SoftMin", 1, false, variadic(ops.SoftMin), single(native.SoftMin),
		func(axis int) nn.Layer { return nn.SoftMin{Axes: []int{axis}} }, softMaxReference(-1)}
	logSumExpOp = axisOp{"LogSumExp", 1, true, single(ops.LogSumExp), single(native.LogSumExp),
		func(axis int) nn.Layer { return nn.LogSumExp{Axis: axis} }, logSumExpReference}
	statsOp = axisOp{"SoftMaxStats", 2, true, pair(ops.SoftMaxStats), pair(native.SoftMaxStats), nil, statsReference}

	family = []axisOp{softMaxOp, logSoftMaxOp, softMinOp, logSumExpOp, statsOp}
)

func (op axisOp) trial(x gorgonia.Value, axis int) (trial, kernel.Lines) {
	rank := x.Shape().Dims()
	lines := kernel.Along(x.Shape(), (axis+rank)%rank)
	c := trial{inputs: []gorgonia.Value{x}, build: func(in []*node) []*node { return op.build(in[0], axis) }}
	for i := range op.outputs {
		n := lines.Size()
		if op.perLine {
			n = lines.Count()
		}
		c.upstream = append(c.upstream, floats(randomValue(seeded(i), x.Dtype(), 1, n)))
	}
	return c, lines
}

// verify holds the op on x to its float64 reference, and x to what it was.
func (op axisOp) verify(t *testing.T, b backend, x gorgonia.Value, axis int, adjust ...func(*trial)) outcome {
	t.Helper()
	c, lines := op.trial(x, axis)
	for _, change := range adjust {
		change(&c)
	}
	before, dt := floats(x), x.Dtype()
	got := c.run(t, b)
	outputs, dx := op.reference.along(lines, before, c.upstream)
	what := fmt.Sprintf("%s of %v %v along %d, plan %v, offline %v", op.name, dt, x.Shape(), axis, c.plan, c.offline)
	requireSame(t, before, floats(x))
	if isHalf(dt) && !op.perLine {
		requireHalfSoftMax(t, what, got, outputs[0], dx, op.sensitivity(dt, lines, outputs[0], c.upstream[0]))
		return got
	}
	for i, want := range outputs {
		require.Equal(t, value.Compute(dt), got.outputs[i].Dtype())
		requireClose(t, fmt.Sprint(what, ", output ", i), value.Compute(dt), floats(got.outputs[i]), want)
	}
	requireClose(t, what+", gradient", dt, floats(got.grads[0]), dx)
	return got
}

// requireHalfSoftMax allows one unit in each element of the output. The gradient may
// be off by two units of its largest element, and by what the rounded output costs it.
func requireHalfSoftMax(t *testing.T, what string, got outcome, y, dx []float64, sensitivity func(i int) float64) {
	t.Helper()
	dt := got.outputs[0].Dtype()
	// A logarithm near 0 is that of a float32 sum near 1.
	floor := 0x1p-22 * truth(slices.ContainsFunc(y, func(v float64) bool { return v < 0 }))
	requireWithin(t, what, floats(got.outputs[0]), y, func(i int) float64 { return max(ulp(dt, y[i]), floor) })
	twoUnits := 2 * ulp(dt, largest(dx))
	requireWithin(t, what+", gradient", floats(got.grads[0]), dx, func(i int) float64 { return twoUnits + sensitivity(i) })
}

// sensitivity is how far half a unit of each element of y can move the gradient that is computed from it.
func (op axisOp) sensitivity(dt tensor.Dtype, lines kernel.Lines, y, dy []float64) func(i int) float64 {
	if op.name != "LogSoftMax" {
		return softMaxSensitivity(dt, y, dy)
	}
	sums, lineOf := make([]float64, lines.Count()), func(i int) int { return i/lines.Inner/lines.Length*lines.Inner + i%lines.Inner }
	for i, v := range dy {
		sums[lineOf(i)] += v
	}
	return func(i int) float64 {
		return math.Exp(y[i]) * math.Expm1(min(ulp(dt, y[i])/2, 1)) * math.Abs(sums[lineOf(i)])
	}
}

func softMaxSensitivity(dt tensor.Dtype, y, dy []float64) func(i int) float64 {
	top := largest(dy)
	return func(i int) float64 { return ulp(dt, y[i]*top) / 2 }
}

func requireSame(t *testing.T, want, got []float64) {
	t.Helper()
	require.True(t, slices.EqualFunc(want, got, func(a, b float64) bool { return a == b || math.IsNaN(a) && math.IsNaN(b) }),
		"not the same numbers")
}

func eachOpAndType(test func(op axisOp, dt tensor.Dtype)) {
	for _, op := range family {
		for _, dt := range allTypes {
			test(op, dt)
		}
	}
}

func transposed(x gorgonia.Value) gorgonia.Value { return get(tensor.Transpose(x.(tensor.Tensor))) }

var softMaxShapes = [][]int{{2, 8}, {4, 16}, {1, 1023}, {3, 7, 256}, {1, 4096}, {1, 2, 4096}}

func TestSoftMaxFamilyAsFunctionAndLayer(t *testing.T) {
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		eachOpAndType(func(op axisOp, dt tensor.Dtype) {
			for i, shape := range softMaxShapes {
				if *large && isHalf(dt) {
					shape = append([]int{4 * shape[0]}, shape[1:]...)
				}
				x := randomValue(seeded(i), dt, 2, shape...)
				op.verify(t, b, x, -1)
				asLayer := op
				if op.layer != nil {
					asLayer.build = func(x *node, axis int) []*node { return []*node{must(op.layer(axis).Forward(x))} }
					asLayer.verify(t, b, x, len(shape)-1)
				}
			}
		})
	})
}

func TestSoftMaxStatsLayerJoinsBothResults(t *testing.T) {
	got := trial{
		inputs:   []gorgonia.Value{valueOf(tensor.Float64, []float64{1, 1, 1, 5, 5, -inf}, 2, 3)},
		build:    one(nn.SoftMaxStats{Axis: -1}.Forward),
		upstream: [][]float64{{3, 0, 2, 0}},
	}.run(t, plainTape)
	require.Equal(t, []float64{1, 3, 5, 2}, floats(got.outputs[0]))
	require.Equal(t, []float64{1, 1, 1, 1, 1, 0}, floats(got.grads[0]))
}

func TestSoftMaxDefaultsToTheLastAxis(t *testing.T) {
	x := leaf(gorgonia.NewGraph(), "x", randomValue(seeded(1), tensor.Float32, 1, 2, 3, 4))
	require.Same(t, must(ops.SoftMax(x, 2)), must(ops.SoftMax(x)))
	require.Same(t, must(ops.SoftMax(x, -1)), must(nn.SoftMax{}.Forward(x)))
	require.NotSame(t, must(ops.SoftMax(x, 1)), must(ops.SoftMax(x)))
}

func TestSoftMinOfOneElement(t *testing.T) {
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		got := softMinOp.verify(t, b, valueOf(tensor.Float32, []float64{-3}, 1), 0)
		require.Equal(t, []float64{1}, floats(got.outputs[0]))
		require.Zero(t, floats(got.grads[0])[0])
	})
}

func TestSoftMaxFamilyOnEveryAxis(t *testing.T) {
	shapes := [][]int{{1}, {5}, {1, 9}, {9, 1}, {1, 1}, {1, 1, 6}, {3, 5, 7}, {2, 3, 1, 5}, {2, 3, 4, 5, 2}, {70, 131}}
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		eachOpAndType(func(op axisOp, dt tensor.Dtype) {
			for i, shape := range shapes {
				for axis := range shape {
					op.verify(t, b, randomValue(seeded(i), dt, 2, shape...), axis-i%2*len(shape))
				}
			}
		})
	})
}

// These shapes reach each way in which the back ends cut up their work.
func TestSoftMaxFamilyOnLargeShapes(t *testing.T) {
	heavy(t)
	cases := []struct {
		shape []int
		axis  int
	}{
		{[]int{3000, 3}, 1}, {[]int{700, 128}, 1}, {[]int{9, 513}, 1}, {[]int{5, 2049}, 1}, {[]int{3, 50257}, 1},
		{[]int{1, 1<<19 + 3}, 1}, {[]int{300, 1100}, 0}, {[]int{40000, 3}, 0}, {[]int{2, 4500, 33}, 1},
	}
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		eachOpAndType(func(op axisOp, dt tensor.Dtype) {
			if isSlower(b) && dt != tensor.Float32 {
				return
			}
			for i, c := range cases {
				op.verify(t, b, randomValue(seeded(i), dt, 2, c.shape...), c.axis)
			}
		})
	})
}

// Outputs of this size are streamed past the CPU's cache, and rows of this length wait in the GPU's shared memory.
func TestSoftMaxBeyondTheCache(t *testing.T) {
	heavy(t)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(streamingWorkers))
	onEach(t, kernelBackends()[1:], func(t *testing.T, b backend) {
		for _, shape := range [][]int{{140, 50257}, {52000, 128}} {
			x := randomValue(seeded(1), tensor.Float32, 2, shape...)
			softMaxOp.verify(t, b, x, -1, func(c *trial) { c.once = true })
			logSoftMaxOp.verify(t, b, x, -1, func(c *trial) { c.once, c.offline = true, true })
			maskCase{x: x, scale: 2, causal: bottomRight}.verify(t, b, func(c *trial) { c.once = true })
		}
	})
}

func TestSoftMaxFamilyAgainstNativeGraphAndFiniteDifferences(t *testing.T) {
	cases := []struct {
		shape []int
		axis  int
	}{{[]int{2, 8}, 1}, {[]int{4, 16}, 0}, {[]int{1, 1023}, -1}, {[]int{3, 7, 256}, 1}, {[]int{2, 3, 4, 5}, 2}, {[]int{9}, 0}}
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		eachOpAndType(func(op axisOp, dt tensor.Dtype) {
			for i, c := range cases {
				for output := range op.outputs {
					if isHalf(dt) && op.outputs > 1 { // maxima tie in a half type, and the native graph is then wrong
						continue
					}
					checkGradient(t, b,
						func(in ...*node) (*node, error) { return op.build(in[0], c.axis)[output], nil },
						func(in ...*node) (*node, error) { return op.native(in[0], c.axis)[output], nil },
						varied(randomValue(seeded(i), dt, 2, c.shape...)))
				}
			}
		})
	})
}

func TestSoftMaxFamilyOnHardInputs(t *testing.T) {
	lastOfMany := repeated(-inf, 100_000)
	lastOfMany[len(lastOfMany)-1] = 3
	inputs := []struct {
		values []float64
		shape  []int
	}{
		{[]float64{200, 0, 0, 0}, []int{2, 2}},
		{[]float64{0, 0, 200, 0}, []int{2, 2}},
		{[]float64{-1e7, -1e7, -1e7, 1e7, 1e7 + 1, 1e7 - 2}, []int{2, 3}},
		{[]float64{3e38, 0, 1, 2, 2, -1}, []int{2, 3}},
		{[]float64{-inf, -inf, -inf, 1, inf, 2, 1, -inf, 2, inf, nan, 0, 4, 4, 1}, []int{5, 3}},
		{lastOfMany, []int{1, len(lastOfMany)}},
	}
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		eachOpAndType(func(op axisOp, dt tensor.Dtype) {
			for _, in := range inputs {
				x := valueOf(dt, in.values, in.shape...)
				op.verify(t, b, x, 1)
				op.verify(t, b, transposed(x), 0)
			}
		})
		got := logSoftMaxOp.verify(t, b, valueOf(tensor.Float32, repeated(-1e7, 3), 3), 0)
		require.InDeltaSlice(t, repeated(-1.0986123, 3), floats(got.outputs[0]), 1e-6)
	})
}

func TestNaNAtEveryLaneSpoilsOnlyItsRow(t *testing.T) {
	const n = 150 // past a bundle of the widest vectors, with a ragged end
	values := normals(seeded(1), 2*n*n, 1)
	for i := range n {
		values[2*i*n+i] = nan
	}
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		eachOpAndType(func(op axisOp, dt tensor.Dtype) {
			x := valueOf(dt, values, 2*n, n)
			op.verify(t, b, x, 1)
			op.verify(t, b, transposed(x), 0)
		})
	})
}

func TestMaximumIsExactAndTiesShareItsGradient(t *testing.T) {
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		x := valueOf(tensor.Float32, []float64{0.1, 7.3, 7.3, -2, 7.3, 1, 2, 3, 4, 5.7}, 2, 5)
		got := trial{
			inputs: []gorgonia.Value{x}, upstream: [][]float64{{6, 1}},
			build: func(in []*node) []*node { return statsOp.build(in[0], 1) },
		}.run(t, b)
		require.Equal(t, []float64{floats(x)[1], floats(x)[9]}, floats(got.outputs[0]))
		require.Equal(t, tensor.Shape{2, 1}, got.outputs[1].Shape())
		require.Equal(t, []float64{0, 2, 2, 0, 2, 0, 0, 0, 0, 1}, floats(got.grads[0]))
	})
}

func TestVeryLongRowLosesNoAccuracy(t *testing.T) {
	heavy(t)
	const n = 1 << 24
	// A gentle ramp: equal-sized terms bias a running sum, and the maximum keeps moving.
	values := make([]float64, n)
	for i := range values {
		values[i] = float64(float32(i) / n / 3)
	}
	x, want := valueOf(tensor.Float32, values, n), statsOf(values)
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		c, _ := statsOp.trial(x, 0)
		c.once = true
		require.InEpsilon(t, want.sum, floats(c.run(t, b).outputs[1])[0], 1e-6)
	})
}

func TestViewsAndLazyTransposes(t *testing.T) {
	views := map[string]func(whole *tensor.Dense) (tensor.Tensor, error){
		"columns": func(w *tensor.Dense) (tensor.Tensor, error) { return w.Slice(nil, gorgonia.S(1, 4)) },
		"rows":    func(w *tensor.Dense) (tensor.Tensor, error) { return w.Slice(gorgonia.S(1, 3)) },
		"steps":   func(w *tensor.Dense) (tensor.Tensor, error) { return w.Slice(gorgonia.S(0, 4, 2), gorgonia.S(0, 6, 2)) },
		"column":  func(w *tensor.Dense) (tensor.Tensor, error) { return w.Slice(nil, gorgonia.S(2)) },
		"lazy T":  func(w *tensor.Dense) (tensor.Tensor, error) { return w, w.T() },
		"permuted": func(w *tensor.Dense) (tensor.Tensor, error) {
			if err := w.Reshape(2, 3, 4); err != nil {
				return nil, err
			}
			return w, w.T(2, 0, 1)
		},
	}
	onEach(t, []backend{plainTape, lisp, simulated, onGPU}, func(t *testing.T, b backend) {
		for name, view := range views {
			for _, op := range family {
				x, err := view(randomValue(seeded(1), tensor.Float64, 1, 4, 6).(*tensor.Dense))
				require.NoError(t, err)
				require.Equal(t, tensor.Materialize(x).Data(), floats(x), name)
				op.verify(t, b, x, -1)
			}
		}
		x := valueOf(tensor.Float32, []float64{0, 0, 1, 5}, 2, 2).(*tensor.Dense)
		require.NoError(t, x.T())
		require.InDeltaSlice(t, []float64{.269, .731, .007, .993}, floats(softMaxOp.verify(t, b, x, 1).outputs[0]), 1e-3)
	})
}

func TestTwoOpsOfOneInputStayApart(t *testing.T) {
	onEach(t, machineBackends(), func(t *testing.T, b backend) {
		x := randomValue(seeded(1), tensor.Float64, 1, 3, 3)
		got := trial{inputs: []gorgonia.Value{x}, upstream: [][]float64{repeated(1, 9), repeated(1, 9), repeated(1, 9), repeated(1, 9)},
			build: func(in []*node) []*node {
				return []*node{must(ops.SoftMax(in[0])), must(ops.LogSoftMax(in[0])), must(ops.SoftMin(in[0])), must(ops.SoftMax(in[0], 0))}
			}}.run(t, b)
		for i := range got.outputs {
			for _, other := range got.outputs[:i] {
				require.NotEqual(t, floats(other), floats(got.outputs[i]))
			}
		}
	})
}
