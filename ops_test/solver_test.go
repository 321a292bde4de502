package ops_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

func train(t *testing.T, vm gorgonia.VM, solver gorgonia.Solver, weights gorgonia.Nodes, steps int) {
	t.Helper()
	for range steps {
		require.NoError(t, vm.RunAll())
		require.NoError(t, solver.Step(gorgonia.NodesToValueGrads(weights)))
		vm.Reset()
	}
}

// The expected weights are those of torch.optim.AdamW 2.13, in float64, after seven steps on logsumexp(w²).
func TestAdamWMatchesPyTorch(t *testing.T) {
	cases := []struct {
		solver nn.AdamW
		want   []float64
	}{
		{nn.AdamW{LearningRate: 0.1, Beta1: 0.8, Beta2: 0.95, Epsilon: 1e-3, WeightDecay: 0.2},
			[]float64{0.2112633238446896, -1.1124892352068372, -0.1057136760840674, 0.0}},
		{*nn.NewAdamW(0.1), []float64{0.2935704249914844, -1.3041825383704333, -0.13162445236996084, 0.0}},
	}
	check := func(t *testing.T, start func(w *node) gorgonia.VM) {
		for _, c := range cases {
			for _, dt := range floatTypes {
				w := leaf(gorgonia.NewGraph(), "w", valueOf(dt, []float64{1, -2, 0.5, 0}, 4))
				get(gorgonia.Grad(must(ops.LogSumExp(must(gorgonia.Square(w)), 0)), w))
				vm, solver := start(w), c.solver
				train(t, vm, &solver, gorgonia.Nodes{w}, 7)
				require.NoError(t, vm.Close())
				requireClose(t, "weights", dt, floats(w.Value()), c.want)
			}
		}
	}
	onEach(t, append(kernelBackends(), dualTape), func(t *testing.T, b backend) {
		check(t, func(w *node) gorgonia.VM { return b.start(t, w.Graph(), gorgonia.Nodes{w}) })
	})
	onEachDevice(t, func(t *testing.T, d *machine.Device) {
		check(t, func(w *node) gorgonia.VM { return newMachine(t, d, w.Graph(), machine.Config{Keep: gorgonia.Nodes{w}}) })
	})
}

func TestAdamWUpdatesBothTermsOfASum(t *testing.T) {
	g := gorgonia.NewGraph()
	a, b := leaf(g, "a", valueOf(tensor.Float64, []float64{0, 0}, 2)), leaf(g, "b", valueOf(tensor.Float64, []float64{0, 0}, 2))
	get(gorgonia.Grad(must(ops.LogSumExp(must(gorgonia.Add(a, b)), 0)), a, b))
	train(t, gorgonia.NewTapeMachine(g), nn.NewAdamW(0.5), gorgonia.Nodes{a, b}, 1)
	require.InDeltaSlice(t, repeated(-0.5, 4), append(floats(a.Value()), floats(b.Value())...), 1e-6)
}

func TestAdamWChangesNothingOnBadArguments(t *testing.T) {
	g := gorgonia.NewGraph()
	w, unused := leaf(g, "w", valueOf(tensor.Float64, []float64{1, 2}, 2)), leaf(g, "unused", valueOf(tensor.Float64, []float64{1}, 1))
	get(gorgonia.Grad(must(ops.LogSumExp(w, 0)), w))
	require.NoError(t, gorgonia.NewTapeMachine(g).RunAll())
	for message, step := range map[string]func() error{
		"nn.AdamW: parameter 1 (unused): it has no gradient": func() error { return nn.NewAdamW(1).Step([]gorgonia.ValueGrad{w, unused}) },
		"parameter 1 (w): its weights are listed twice":      func() error { return nn.NewAdamW(1).Step([]gorgonia.ValueGrad{w, w}) },
		"parameter 1 is nil":                                 func() error { return nn.NewAdamW(1).Step([]gorgonia.ValueGrad{w, nil}) },
		"LearningRate is NaN":                                func() error { return nn.NewAdamW(nan).Step([]gorgonia.ValueGrad{w}) },
		"Beta2 is 1":                                         func() error { return (&nn.AdamW{Beta2: 1}).Step([]gorgonia.ValueGrad{w}) },
	} {
		require.ErrorContains(t, step(), message)
		require.Equal(t, []float64{1, 2}, floats(w.Value()))
	}
}

func TestSolversTrainFusedAndNativeGraphsAlike(t *testing.T) {
	solvers := map[string]func() gorgonia.Solver{
		"vanilla":  func() gorgonia.Solver { return gorgonia.NewVanillaSolver(gorgonia.WithLearnRate(0.1)) },
		"momentum": func() gorgonia.Solver { return gorgonia.NewMomentum(gorgonia.WithLearnRate(0.1)) },
		"Adam":     func() gorgonia.Solver { return gorgonia.NewAdamSolver(gorgonia.WithLearnRate(0.01)) },
		"RMSProp":  func() gorgonia.Solver { return gorgonia.NewRMSPropSolver(gorgonia.WithLearnRate(0.01)) },
		"AdamW":    func() gorgonia.Solver { return nn.NewAdamW(0.01) },
	}
	trained := func(t *testing.T, b backend, solver gorgonia.Solver, build func(languageModel, int) *node) []float64 {
		m := newLanguageModel(tensor.Float64)
		loss := build(m, 9)
		weights := m.params.Nodes(loss.Graph())
		get(gorgonia.Grad(loss, weights...))
		vm := b.start(t, loss.Graph(), weights)
		train(t, vm, solver, weights, 4)
		require.NoError(t, vm.Close())
		return m.weights()
	}
	for name, solver := range solvers {
		want := trained(t, dualTape, solver(), languageModel.nativeLoss)
		require.NotEqual(t, newLanguageModel(tensor.Float64).weights(), want, name)
		onEach(t, []backend{plainTape, dualTape, simulated, onGPU}, func(t *testing.T, b backend) {
			requireClose(t, name, tensor.Float64, trained(t, b, solver(), languageModel.loss), want)
		})
	}
}

func TestGradientsAccumulateUnderDualValues(t *testing.T) {
	m := newLanguageModel(tensor.Float64)
	_, once := m.evaluate(t, plainTape, m.loss(4))
	loss := m.loss(4)
	weights := m.params.Nodes(loss.Graph())
	get(gorgonia.Grad(loss, weights...))
	vm := dualTape.start(t, loss.Graph(), weights)
	for range 3 {
		require.NoError(t, vm.RunAll())
		vm.Reset()
	}
	var sum []float64
	for _, w := range weights {
		sum = append(sum, floats(get(w.Grad()))...)
	}
	requireClose(t, "three runs", tensor.Float64, sum, mapped(once, func(_ int, v float64) float64 { return 3 * v }))
}
