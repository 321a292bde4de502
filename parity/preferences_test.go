package parity

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// lossJob is one for preferences.py.
type lossJob struct {
	Loss, Model                  string
	Settings                     map[string]any
	Policy, Reference, Old, Mask [][]float32
	Advantages                   []float32
	layer                        nn.Layer
}

func TestLossesAreThoseOfTRL(t *testing.T) {
	needPython(t)
	random := rand.New(rand.NewPCG(1, 2))
	logProbs := func() (rows [][]float32) {
		for range 4 {
			rows = append(rows, []float32{-random.Float32(), -random.Float32(), -random.Float32()})
		}
		return rows
	}
	base := lossJob{
		Model: modeltest.ChatFolder(t, "llama"), Policy: logProbs(), Reference: logProbs(), Old: logProbs(),
		Mask: [][]float32{{1, 1, 1}, {1, 0, 0}, {1, 1, 0}, {1, 1, 1}}, Advantages: []float32{1.5, -0.5, 0.25, -1.25},
	}
	g := gorgonia.NewGraph()
	input := func(name string, values []float32, shape ...int) *gorgonia.Node {
		return gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values)), gorgonia.WithName(name))
	}
	matrix := func(name string, rows [][]float32) *gorgonia.Node { return input(name, slices.Concat(rows...), 4, 3) }
	reference, mask := matrix("reference", base.Reference), matrix("mask", base.Mask)

	var jobs []lossJob
	add := func(loss string, settings map[string]any, layer nn.Layer) {
		job := base
		job.Loss, job.Settings, job.layer = loss, settings, layer
		jobs = append(jobs, job)
	}
	add("dpo", map[string]any{}, nn.DPOLoss{Reference: reference, CompletionMask: mask})
	add("dpo", map[string]any{"beta": 2}, nn.DPOLoss{Reference: reference, CompletionMask: mask, Beta: 2})
	grpo := nn.GRPOLoss{Advantages: input("advantages", base.Advantages, 4), CompletionMask: mask, Old: matrix("old", base.Old), Reference: reference}
	add("grpo", map[string]any{}, grpo)
	for name, average := range map[string]nn.GRPOAverage{"bnpo": nn.AverageTokens, "grpo": nn.AverageSequences, "dr_grpo": nn.AveragePositions} {
		grpo.Average, grpo.Beta, grpo.Epsilon, grpo.EpsilonHigh, grpo.WeighKL = average, 0.5, 0.1, 0.3, name == "bnpo"
		add("grpo", map[string]any{"loss_type": name, "beta": 0.5, "epsilon": 0.1, "epsilon_high": 0.3, "use_bias_correction_kl": grpo.WeighKL}, grpo)
	}
	for _, beta := range []float64{0, 0.3, 1} {
		add("divergence", map[string]any{"beta": beta, "temperature": 0.125},
			nn.JSDivergenceLoss{Teacher: reference, Beta: beta, Options: []ops.LossOption{ops.WithLogitScale(8)}})
	}

	results := make([][2]gorgonia.Value, len(jobs))
	for i, job := range jobs {
		policy := matrix(fmt.Sprint("policy ", i), job.Policy)
		loss, err := job.layer.Forward(policy)
		require.NoError(t, err)
		gradients, err := gorgonia.Grad(loss, policy)
		require.NoError(t, err)
		gorgonia.Read(loss, &results[i][0])
		gorgonia.Read(gradients[0], &results[i][1])
	}
	vm, err := ops.Compile(g)
	require.NoError(t, err)
	require.NoError(t, vm.RunAll())
	for i, want := range askPython[[][]float64](t, "preferences.py", jobs) {
		what := fmt.Sprint(jobs[i].Loss, jobs[i].Settings)
		modeltest.Near(t, want[:1], modeltest.Floats(t, results[i][0]), 1e-5, what)
		modeltest.Near(t, want[1:], modeltest.Floats(t, results[i][1]), 1e-5, what+": gradient")
	}
}
