package ops_test

import (
	"bytes"
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/cuda"
)

func captureLog(t *testing.T) *bytes.Buffer {
	t.Helper()
	var text bytes.Buffer
	previous := slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(&text, nil)))
	t.Cleanup(func() { slog.SetDefault(previous) })
	return &text
}

// nativeGraphs take two positive 3×4 inputs. Between them they use every native op that has a device kernel.
func nativeGraphs() map[string]func(x, y *node) *node {
	graphs := map[string]func(x, y *node) *node{
		"scalars": func(x, y *node) *node { return must(gorgonia.Sub(sum(y), must(gorgonia.HadamardDiv(x, sum(x))))) },
		"Mul":     func(x, y *node) *node { return must(gorgonia.Mul(x, must(gorgonia.Transpose(y)))) },
		"mat-vec": func(x, y *node) *node { return must(gorgonia.Mul(x, must(gorgonia.Sum(y, 0)))) },
		"dot":     func(x, y *node) *node { return must(gorgonia.Mul(must(gorgonia.Sum(x, 0)), must(gorgonia.Mean(y, 0)))) },
		"Rectify": func(x, y *node) *node { return must(gorgonia.Rectify(must(gorgonia.Sub(x, y)))) },
		"SoftMax": func(x, y *node) *node { return add(must(gorgonia.SoftMax(x)), must(gorgonia.LogSoftMax(y, 0))) },
		"Concat":  func(x, y *node) *node { return must(gorgonia.Concat(1, x, y)) },
		"Slice": func(x, y *node) *node {
			return add(must(gorgonia.Slice(x, nil, gorgonia.S(1, 3))), must(gorgonia.Slice(y, nil, gorgonia.S(0, 2))))
		},
		"broadcast": func(x, y *node) *node {
			return must(gorgonia.BroadcastHadamardProd(x, must(gorgonia.Sum(y, 1)), nil, []byte{1}))
		},
		"ByIndices": func(x, y *node) *node {
			return must(gorgonia.ByIndices(times(x, y), leaf(x.Graph(), "ids", labelsOf([]int{2, 0, 2, 2}, 4)), 0))
		},
		"batched": func(x, y *node) *node {
			return must(gorgonia.BatchedMatMul(nativeKit.reshape(x, 2, 3, 2), nativeKit.reshape(y, 2, 3, 2), true, false))
		},
		"permuted": func(x, y *node) *node {
			return must(gorgonia.Sum(must(gorgonia.Transpose(nativeKit.reshape(times(x, y), 2, 3, 2), 1, 2, 0)), 1))
		},
	}
	for name, f := range map[string]func(*node) (*node, error){
		"Abs": gorgonia.Abs, "Sin": gorgonia.Sin, "Cos": gorgonia.Cos, "Exp": gorgonia.Exp, "Log": gorgonia.Log, "Log2": gorgonia.Log2,
		"Neg": gorgonia.Neg, "Square": gorgonia.Square, "Sqrt": gorgonia.Sqrt, "Inverse": gorgonia.Inverse, "Cube": gorgonia.Cube,
		"InverseSqrt": gorgonia.InverseSqrt, "Tanh": gorgonia.Tanh, "Sigmoid": gorgonia.Sigmoid, "Log1p": gorgonia.Log1p,
		"Expm1": gorgonia.Expm1, "Softplus": gorgonia.Softplus,
	} {
		graphs[name] = func(x, y *node) *node { return must(f(times(x, y))) }
	}
	for name, f := range map[string]func(a, b *node) (*node, error){"Sub": gorgonia.Sub, "Div": gorgonia.HadamardDiv, "Pow": gorgonia.Pow} {
		graphs[name] = func(x, y *node) *node { return must(f(x, y)) }
	}
	for name, f := range map[string]func(a, b *node, retSame bool) (*node, error){
		"Lt": gorgonia.Lt, "Gt": gorgonia.Gt, "Lte": gorgonia.Lte, "Gte": gorgonia.Gte, "Eq": gorgonia.Eq, "Ne": gorgonia.Ne,
	} {
		graphs[name] = func(x, y *node) *node { return times(times(x, y), must(f(x, y, true))) }
	}
	return graphs
}

func TestNativeOpsOnADeviceMatchTheTapeMachine(t *testing.T) {
	onEach(t, []backend{simulated, onGPUUnpooled}, func(t *testing.T, b backend) {
		for name, build := range nativeGraphs() {
			t.Run(name, func(t *testing.T) {
				warnings := captureLog(t)
				run := func(b backend, dt tensor.Dtype) outcome {
					x := valueOf(dt, []float64{1, .5, .25, 2, .75, 1.5, 1.25, .125, .375, 1.125, .625, 1.75}, 3, 4)
					y := valueOf(dt, []float64{1, .75, .125, .5, 1.5, .25, 1.25, 1, .875, .625, 1.125, .375}, 3, 4)
					g := gorgonia.NewGraph()
					size := kernel.Product(build(leaf(g, "x", x), leaf(g, "y", y)).Shape())
					return trial{inputs: []gorgonia.Value{x, y}, wrt: 2, upstream: [][]float64{dyadic(1, size)},
						build: func(in []*node) []*node { return []*node{build(in[0], in[1])} }}.run(t, b)
				}
				want := run(plainTape, tensor.Float64)
				for _, dt := range floatTypes {
					got := run(b, dt)
					requireClose(t, "value", dt, floats(got.outputs[0]), floats(want.outputs[0]))
					for i := range want.grads {
						requireClose(t, "gradient", dt, floats(got.grads[i]), floats(want.grads[i]))
					}
				}
				require.Empty(t, warnings.String())
			})
		}
	})
}

func TestAnOpWithoutAKernelRunsOnTheHostWithOneWarning(t *testing.T) {
	onEach(t, []backend{simulated, onGPU}, func(t *testing.T, b backend) {
		warnings := captureLog(t)
		run := func(b backend) []float64 {
			g := gorgonia.NewGraph()
			x := leaf(g, "x", randomValue(seeded(1), tensor.Float64, 1, 3, 4))
			y := must(ops.SoftMax(must(gorgonia.Sparsemax(must(gorgonia.Exp(must(gorgonia.Sparsemax(x))))))))
			vm := b.start(t, g, nil)
			require.NoError(t, errors.Join(vm.RunAll(), vm.Close()))
			return floats(y.Value())
		}
		requireClose(t, "value", tensor.Float64, run(b), run(plainTape))
		require.Equal(t, 1, strings.Count(warnings.String(), "runs on the host"))
		require.Contains(t, warnings.String(), "Sparsemax")
	})
}

// metered counts the bytes that cross to and from a device.
type metered struct {
	kernel.Device
	up, down int
}

func (m *metered) Upload(dst, host kernel.Buffer) error {
	m.up += host.Bytes()
	return m.Device.Upload(dst, host)
}

func (m *metered) Download(host, src kernel.Buffer) error {
	m.down += host.Bytes()
	return m.Device.Download(host, src)
}

func TestOnlyTheBatchAndTheLossCross(t *testing.T) {
	const rows, steps = 9, 5
	start := func(m languageModel, newVM func(*gorgonia.ExprGraph, gorgonia.Nodes) gorgonia.VM) (gorgonia.VM, gorgonia.Nodes) {
		loss := m.loss(rows)
		weights := m.params.Nodes(loss.Graph())
		get(gorgonia.Grad(loss, weights...))
		return newVM(loss.Graph(), weights), weights
	}
	onCPU := newLanguageModel(tensor.Float64)
	vm, weights := start(onCPU, func(g *gorgonia.ExprGraph, _ gorgonia.Nodes) gorgonia.VM { return gorgonia.NewTapeMachine(g) })
	train(t, vm, nn.NewAdamW(0.01), weights, steps)
	wantLoss, _ := onCPU.evaluate(t, plainTape, onCPU.loss(4))

	onEachDevice(t, func(t *testing.T, raw *machine.Device) {
		meter := &metered{Device: raw.Device}
		d, m, solver := machine.NewDevice(meter), newLanguageModel(tensor.Float64), nn.NewAdamW(0.01)
		initial := m.weights()
		vm, weights := start(m, func(g *gorgonia.ExprGraph, keep gorgonia.Nodes) gorgonia.VM {
			return newMachine(t, d, g, machine.Config{Keep: keep})
		})
		train(t, vm, solver, weights, steps-1)
		meter.up, meter.down = 0, 0
		train(t, vm, solver, weights, 1)
		require.Equal(t, rows*(modelContext+1)*8, meter.up)
		require.LessOrEqual(t, meter.down, 32)
		require.Equal(t, initial, m.weights(), "the host's copy waits until it is asked for")

		evaluation := m.loss(4)
		require.NoError(t, newMachine(t, d, evaluation.Graph(), machine.Config{}).RunAll())
		requireClose(t, "the loss of a second graph", tensor.Float64, floats(evaluation.Value()), []float64{wantLoss})

		require.NoError(t, d.CloseMachines())
		requireClose(t, "weights", tensor.Float64, m.weights(), onCPU.weights())
		require.IsType(t, new(tensor.Dense), weights[0].Value())
		require.ErrorContains(t, vm.RunAll(), "the machine is closed")
	})
}

func TestDeviceValuesShareMemory(t *testing.T) {
	const rows, width, classes = 512, 4, 2048
	g, params := gorgonia.NewGraph(), nn.NewParams(tensor.Float32, 1)
	loss := must(nn.Sequential{
		get(nn.NewLinear(params, "l", width, classes)),
		nn.CrossEntropyLoss{Labels: unbound(g, "y", tensor.Int, rows), Options: []ops.LossOption{ops.WithInPlaceBackward()}},
	}.Forward(unbound(g, "x", tensor.Float32, rows, width)))
	get(gorgonia.Grad(loss, params.Nodes(g)...))
	device := newSimulator()
	vm := newMachine(t, machine.NewDevice(device), g, machine.Config{Keep: params.Nodes(g)})
	require.InEpsilon(t, rows*classes*4, vm.Bytes(), 0.05, "one buffer for the logits and their gradient")
	require.NoError(t, vm.Close())
	require.Empty(t, device.live)
}

func TestKeptValuesThroughThePublicAPI(t *testing.T) {
	openGPU(t)
	device := get(cuda.Open(0))
	g := gorgonia.NewGraph()
	w := leaf(g, "w", valueOf(tensor.Float32, []float64{0, 0}, 2))
	host := w.Value()
	get(gorgonia.Grad(must(ops.LogSumExp(w, 0)), w))
	vm := get(device.NewMachine(g, cuda.KeepOnDevice(w)))
	train(t, vm, nn.NewAdamW(0.5), gorgonia.Nodes{w}, 1)
	require.IsType(t, new(value.Resident), w.Value())
	require.InDeltaSlice(t, []float32{-0.5, -0.5}, w.Value().Data(), 1e-6)
	require.NoError(t, vm.CopyToHost())
	require.InDeltaSlice(t, []float32{-0.5, -0.5}, host.Data(), 1e-6)
	require.Positive(t, device.Allocated())

	require.NoError(t, device.Close())
	require.Zero(t, device.Allocated())
	require.Same(t, host, w.Value())
	require.ErrorContains(t, vm.RunAll(), "closed")
	require.NoError(t, errors.Join(vm.Close(), device.Close()))
}

func TestOutOfGPUMemoryGivesTheSizes(t *testing.T) {
	g := gorgonia.NewGraph()
	must(ops.SoftMax(unbound(g, "x", tensor.Float32, 1<<20, 1<<18)))
	_, err := openGPU(t).NewMachine(g)
	require.Error(t, err)
	require.Regexp(t, `out of memory on .*: \d{7}\.0 MiB wanted, [\d.]+ MiB free of [\d.]+ MiB`, err.Error())
}

func TestOpeningAMissingGPUIsAClearError(t *testing.T) {
	_, err := cuda.Open(1000)
	require.ErrorIs(t, err, cuda.ErrNoDevice)
	require.ErrorContains(t, err, "cuda.Open: no usable NVIDIA GPU: ")
}

// Gorgonia cannot differentiate an outer product.
func TestOuterProductOnADevice(t *testing.T) {
	onEach(t, []backend{simulated, onGPUUnpooled}, func(t *testing.T, b backend) {
		g := gorgonia.NewGraph()
		y := must(gorgonia.OuterProd(leaf(g, "a", valueOf(tensor.Float32, []float64{1, 2}, 2)), leaf(g, "b", valueOf(tensor.Float32, []float64{3, 4, 5}, 3))))
		vm := b.start(t, g, nil)
		require.NoError(t, errors.Join(vm.RunAll(), vm.Close()))
		require.Equal(t, []float64{3, 4, 5, 6, 8, 10}, floats(y.Value()))
	})
}
