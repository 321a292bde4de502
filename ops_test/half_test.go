package ops_test

import (
	"fmt"
	"math"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

func everyValue(dt tensor.Dtype) gorgonia.Value {
	spec := value.Spec{Dtype: dt, Shape: tensor.Shape{1 << 16}}
	b := spec.NewHost()
	for i := range b.Len {
		kernel.Elements[uint16](b)[i] = uint16(i)
	}
	return spec.Wrap(b)
}

func cast(t *testing.T, b backend, v gorgonia.Value, through ...tensor.Dtype) gorgonia.Value {
	t.Helper()
	y := leaf(gorgonia.NewGraph(), "x", v)
	for _, dt := range through {
		y = must(nn.Cast{To: dt}.Forward(y))
	}
	vm := b.start(t, y.Graph(), nil)
	require.NoError(t, vm.RunAll())
	require.NoError(t, vm.Close())
	return y.Value()
}

func TestEveryHalfValueRoundTrips(t *testing.T) {
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for _, dt := range halfTypes {
			all := everyValue(dt)
			for _, wide := range floatTypes {
				requireSame(t, floats(all), floats(cast(t, b, all, wide)))
				back := cast(t, b, all, wide, dt)
				requireSame(t, floats(all), floats(back))
				require.Equal(t, uint16(0x8000), kernel.Elements[uint16](packed(back))[0x8000], "−0 keeps its sign")
			}
		}
	})
}

// roundingCases has, for each two neighbouring values of dt, their midpoint and a number just to each side of it.
func roundingCases(dt tensor.Dtype, nudge func(v, toward float64) float64) (inputs, want []float64) {
	values := floats(everyValue(dt))
	for bits := 0; !math.IsInf(values[bits], 0); bits++ {
		low, high := values[bits], values[bits+1]
		middle, even := low+ulp(dt, low)/2, values[bits+bits%2]
		inputs = append(inputs, nudge(middle, 0), middle, nudge(middle, inf), -nudge(middle, 0), -middle, -nudge(middle, inf))
		want = append(want, low, even, high, -low, -even, -high)
	}
	return append(inputs, nan, inf, -inf, 1e300, 1e-300), append(want, nan, inf, -inf, inf, 0)
}

func TestCastsRoundOnceToNearestEven(t *testing.T) {
	nudges := map[tensor.Dtype]func(v, toward float64) float64{
		tensor.Float64: math.Nextafter,
		tensor.Float32: func(v, toward float64) float64 { return float64(math.Nextafter32(float32(v), float32(toward))) },
	}
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for i, dt := range halfTypes {
			for from, nudge := range nudges {
				inputs, want := roundingCases(dt, nudge)
				requireSame(t, want, rounded(dt, inputs))
				requireSame(t, want, floats(cast(t, b, valueOf(from, inputs, len(inputs)), dt)))
			}
			other := everyValue(halfTypes[1-i])
			requireSame(t, rounded(dt, floats(other)), floats(cast(t, b, other, dt)))

			lowPayload := tensor.New(tensor.WithBacking(make([]float32, 64)))
			for j := range 64 {
				lowPayload.Float32s()[j] = math.Float32frombits([]uint32{0x7f800001, 0xffffffff}[j%2])
			}
			requireSame(t, repeated(nan, 64), floats(cast(t, b, lowPayload, dt)))
		}
	})
}

func TestCastIsDifferentiableBetweenAnyTwoTypes(t *testing.T) {
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		for _, from := range allTypes {
			for _, to := range allTypes {
				for _, shape := range [][]int{{1}, {3, 37}} {
					x := randomValue(seeded(1), from, 1, shape...)
					dy := floats(randomValue(seeded(2), to, 1, x.Size()))
					got := trial{inputs: []gorgonia.Value{x}, upstream: [][]float64{dy}, build: one(nn.Cast{To: to}.Forward)}.run(t, b)
					require.Equal(t, []tensor.Dtype{to, from}, []tensor.Dtype{got.outputs[0].Dtype(), got.grads[0].Dtype()})
					requireSame(t, rounded(to, floats(x)), floats(got.outputs[0]))
					requireSame(t, rounded(from, dy), floats(got.grads[0]))
				}
			}
			checkGradient(t, b.withoutAccumulation(), func(in ...*node) (*node, error) { return ops.Cast(in[0], tensor.Float64) },
				func(in ...*node) (*node, error) { return gorgonia.Neg(must(gorgonia.Neg(in[0]))) }, varied(randomValue(seeded(1), from, 1, 5)))
		}
	})
}

// withoutAccumulation swaps a machine that cannot serve grad.Check for the plain one.
func (b backend) withoutAccumulation() backend {
	if b.accumulates {
		return plainTape
	}
	return b
}

func TestAHalfScalar(t *testing.T) {
	onEach(t, []backend{plainTape, simulated, onGPU}, func(t *testing.T, b backend) {
		got := trial{inputs: []gorgonia.Value{gorgonia.NewF32(1.001)}, upstream: [][]float64{{3}}, build: one(nn.Cast{To: half.BFloat16}.Forward)}.run(t, b)
		require.Equal(t, []float64{1, 3}, append(floats(got.outputs[0]), floats(got.grads[0])...))
	})
}

// halfGraphs use each of Gorgonia's ops that half.NewTapeMachine lets through, on a 4×6 input.
var halfGraphs = map[string]func(x *node) *node{
	"two consumers": func(x *node) *node {
		return add(must(ops.Reshape(x, tensor.Shape{6, 4})), must(ops.Reshape(must(nn.Tanh{}.Forward(x)), tensor.Shape{6, 4})))
	},
	"Add of itself": func(x *node) *node { return add(x, x) },
	"rows":          func(x *node) *node { return must(gorgonia.Slice(x, gorgonia.S(1, 3))) },
	"one row":       func(x *node) *node { return must(gorgonia.Slice(x, gorgonia.S(2))) },
	"one column":    func(x *node) *node { return must(gorgonia.Slice(x, nil, gorgonia.S(2))) },
	"two slices": func(x *node) *node {
		return add(must(gorgonia.Slice(x, nil, gorgonia.S(0, 4))), must(gorgonia.Slice(x, nil, gorgonia.S(2, 6))))
	},
	"Transpose":      func(x *node) *node { return must(gorgonia.Transpose(x)) },
	"Reshape":        func(x *node) *node { return must(gorgonia.Reshape(must(nn.Tanh{}.Forward(x)), tensor.Shape{2, 12})) },
	"Concat rows":    func(x *node) *node { return must(gorgonia.Concat(0, x, must(nn.Tanh{}.Forward(x)))) },
	"Concat columns": func(x *node) *node { return must(gorgonia.Concat(1, x, must(nn.Tanh{}.Forward(x)))) },
}

func TestHalfValuesAmongGorgoniasOps(t *testing.T) {
	onEach(t, []backend{halfTape, dualTape, allDual, traced, simulated, onGPUUnpooled}, func(t *testing.T, b backend) {
		for name, build := range halfGraphs {
			for _, dt := range halfTypes {
				t.Run(fmt.Sprint(name, " ", dt), func(t *testing.T) {
					run := func(b backend, dt tensor.Dtype) outcome {
						size := build(unbound(gorgonia.NewGraph(), "x", dt, 4, 6)).DataSize()
						return trial{inputs: []gorgonia.Value{valueOf(dt, dyadic(1, 24), 4, 6)}, upstream: [][]float64{dyadic(2, size)},
							build: func(in []*node) []*node { return []*node{build(in[0])} }}.run(t, b)
					}
					got, want := run(b, dt), run(plainTape, tensor.Float64)
					requireClose(t, "value", dt, floats(got.outputs[0]), floats(want.outputs[0]))
					requireClose(t, "gradient", dt, floats(got.grads[0]), floats(want.grads[0]))
				})
			}
		}
	})
}

func TestTheHalfMachineNamesEachOpThatNeedsACast(t *testing.T) {
	g := gorgonia.NewGraph()
	x, w := unbound(g, "x", half.Float16, 2, 2), unbound(g, "w", half.Float16, 2, 2)
	must(gorgonia.Sum(x, 0))
	must(gorgonia.Mul(x, w))
	must(gorgonia.Slice(unbound(g, "v", half.BFloat16, 3), gorgonia.S(1)))
	must(gorgonia.Exp(must(ops.Cast(w, tensor.Float32))))
	_, err := half.NewTapeMachine(g)
	require.ErrorContains(t, err, "half.NewTapeMachine: op Σ[0] of (x Float16 [2 2]) cannot run in half precision; cast its operands to float32 with ops.Cast")
	require.ErrorContains(t, err, "A × B of (x Float16 [2 2], w Float16 [2 2])")
	require.ErrorContains(t, err, "of (v BFloat16 [3])")
	require.Len(t, err.(interface{ Unwrap() error }).Unwrap().(interface{ Unwrap() []error }).Unwrap(), 3)
}

func TestADeviceRefusesHalfValuesForAnOpWithoutAKernel(t *testing.T) {
	y := must(gorgonia.Sparsemax(unbound(gorgonia.NewGraph(), "x", half.Float16, 2, 2)))
	_, err := machine.New(machine.NewDevice(newSimulator()), y.Graph(), machine.Config{})
	require.ErrorContains(t, err, "cannot run in half precision")
}

func TestASlicesGradientIsNeverSilentlyZero(t *testing.T) {
	_, err := trial{inputs: []gorgonia.Value{valueOf(tensor.Float32, dyadic(1, 24), 4, 6)}, upstream: [][]float64{dyadic(2, 12)},
		build: func(in []*node) []*node { return []*node{halfGraphs["rows"](must(ops.Cast(in[0], half.BFloat16)))} }}.try(t, plainTape)
	require.ErrorContains(t, err, "needs half.NewTapeMachine")
}

func TestHalfOpsMakeNoFloat32Copy(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	const size = 1 << 23
	for _, shape := range [][]int{{1 << 12, 1 << 11}, {1, size}, {1 << 17, 64}} {
		for axis := range shape {
			g := gorgonia.NewGraph()
			x, dy := leaf(g, "x", valueOf(half.BFloat16, nil, shape...)), leaf(g, "dy", valueOf(half.BFloat16, nil, shape...))
			get(gorgonia.Backpropagate(gorgonia.Nodes{must(ops.SoftMax(x, axis))}, gorgonia.Nodes{dy}, gorgonia.Nodes{x}))
			vm := gorgonia.NewTapeMachine(g)
			require.Equal(t, 2, allocatedBy(func() { require.NoError(t, vm.RunAll()) })/(2*size), "the output and the gradient")
		}
	}
}
