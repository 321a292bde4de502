package ops_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

func (m languageModel) mixedLoss(dt tensor.Dtype, rows int) *node {
	g := gorgonia.NewGraph()
	ids, labels := batchOf(rows)
	return must(nn.Sequential{
		m.embed, nn.Cast{To: dt}, nn.Reshape{To: tensor.Shape{rows, -1}}, m.hidden, nn.Tanh{}, m.output,
		nn.CrossEntropyLoss{Labels: leaf(g, "labels", labelsOf(labels, rows)), Options: []ops.LossOption{ops.WithInPlaceBackward()}},
	}.Forward(leaf(g, "ids", labelsOf(ids, rows, modelContext))))
}

func TestMixedPrecisionGivesFloat32WeightsTheirGradients(t *testing.T) {
	m := newLanguageModel(tensor.Float32)
	wantLoss, want := m.evaluate(t, plainTape, m.nativeLoss(9))
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		for _, dt := range halfTypes {
			loss, grads := m.evaluate(t, b, m.mixedLoss(dt, 9))
			requireClose(t, "loss", dt, []float64{loss}, []float64{wantLoss})
			requireClose(t, "gradients", dt, grads, want)
			require.NotEqual(t, want, grads)
		}
	})
}

// recorder is a solver that notes the gradient that it is given, and clears it if it is on the host.
type recorder struct{ seen [][]float64 }

func (r *recorder) Step(model []gorgonia.ValueGrad) error {
	for _, p := range model {
		r.seen = append(r.seen, floats(get(p.Grad())))
	}
	for _, p := range model {
		if t, onHost := get(p.Grad()).(*tensor.Dense); onHost {
			t.Zero()
		}
	}
	return nil
}

// Through float16, the gradient of a and of b is gain·[1, 1].
func scaledGraph(solver *nn.LossScaler, gain float64) gorgonia.Nodes {
	g := gorgonia.NewGraph()
	a, b := leaf(g, "a", valueOf(tensor.Float32, nil, 2)), leaf(g, "b", valueOf(tensor.Float32, nil, 2))
	y := must(ops.Cast(must(ops.Cast(add(a, b), half.Float16)), tensor.Float32))
	get(gorgonia.Grad(must(solver.Scale(sum(times(leaf(g, "gain", valueOf(tensor.Float32, []float64{gain, gain}, 2)), y)))), a, b))
	return gorgonia.Nodes{a, b}
}

func TestLossScaling(t *testing.T) {
	check := func(t *testing.T, start func(weights gorgonia.Nodes) gorgonia.VM) {
		run := func(gain float64, interval, steps int) (*nn.LossScaler, [][]float64) {
			inner := new(recorder)
			solver := nn.NewLossScaler(inner)
			solver.GrowthInterval = interval
			weights := scaledGraph(solver, gain)
			vm := start(weights)
			train(t, vm, solver, weights, steps)
			require.NoError(t, vm.Close())
			return solver, inner.seen
		}

		_, seen := run(0x1p-30, 2000, 1)
		require.Equal(t, [][]float64{{0x1p-30, 0x1p-30}, {0x1p-30, 0x1p-30}}, seen, "unscaled, it would round to 0")

		solver, seen := run(4, 2000, 4)
		require.Equal(t, [][]float64{{4, 4}, {4, 4}}, seen, "three steps overflow, and leave nothing behind")
		require.Equal(t, []float64{3, 8192}, []float64{float64(solver.Skipped()), solver.Factor()})

		solver, seen = run(0x1p-10, 2, 5)
		require.Equal(t, 4*65536.0, solver.Factor())
		require.Equal(t, []float64{0x1p-10, 0x1p-10}, seen[len(seen)-1])

		solver, seen = run(nan, 2000, 100)
		require.Empty(t, seen)
		require.Positive(t, solver.Factor())
	}
	onEach(t, append(kernelBackends(), dualTape), func(t *testing.T, b backend) {
		check(t, func(weights gorgonia.Nodes) gorgonia.VM { return b.start(t, weights[0].Graph(), weights) })
	})
	onEachDevice(t, func(t *testing.T, d *machine.Device) {
		check(t, func(weights gorgonia.Nodes) gorgonia.VM {
			return newMachine(t, d, weights[0].Graph(), machine.Config{Keep: weights})
		})
	})
}

func TestSolversRefuseWhatWouldTrainWrongly(t *testing.T) {
	w := leaf(gorgonia.NewGraph(), "w", valueOf(half.BFloat16, nil, 2))
	get(gorgonia.Grad(must(ops.LogSumExp(w, 0)), w))
	require.NoError(t, gorgonia.NewTapeMachine(w.Graph()).RunAll())
	require.ErrorContains(t, nn.NewAdamW(1).Step([]gorgonia.ValueGrad{w}), "keep float32 weights")
	require.ErrorContains(t, nn.NewLossScaler(nn.NewAdamW(1)).Step([]gorgonia.ValueGrad{w}), "no loss was scaled")
	require.ErrorContains(t, nn.NewLossScaler(nil).Step(nil), "it has no solver")
}
