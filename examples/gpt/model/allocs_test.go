package model_test

import (
	"math"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/gpt/model"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// compileStep returns a machine for the loss and the gradients of float32 weights, computed in dt.
func compileStep(t *testing.T, c model.Config, dt tensor.Dtype) (gorgonia.VM, []gorgonia.ValueGrad) {
	gpt, err := model.New(c, tensor.Float32, 1)
	require.NoError(t, err)
	g := gorgonia.NewGraph()
	ids := gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(2, c.Context), tensor.WithBacking(tensor.Range(tensor.Int, 0, 2*c.Context))), gorgonia.WithName("ids"))
	features := gpt.Features(dt, gorgonia.NodeFromAny(g, 5, gorgonia.WithName("seed")))
	loss, err := nn.Sequential{features, nn.LinearCrossEntropyLoss{Output: gpt.Tokens.Tied(), Labels: ids}}.Forward(ids)
	require.NoError(t, err)
	weights := gpt.Params.Nodes(g)
	_, err = gorgonia.Grad(loss, weights...)
	require.NoError(t, err)
	vm, err := ops.NewMachine(g)
	require.NoError(t, err)
	return vm, gorgonia.NodesToValueGrads(weights)
}

func TestASteadyStepOnTheCPUAllocatesNextToNothing(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, dt := range []tensor.Dtype{tensor.Float32, half.BFloat16} {
		for _, classic := range []bool{false, true} {
			// As deep as GPT-2 small, and just wide enough for the work to be shared among workers.
			c := model.Config{Vocabulary: 600, Context: 64, Width: 64, Heads: 2, Layers: 12, Classic: classic, Dropout: 0.1}
			vm, weights := compileStep(t, c, dt)
			solver := nn.NewAdamW(0.01)
			solver.ClipNorm, solver.DecayGroups, solver.Schedule = 1, nn.DecayMatrices, nn.WarmupCosine(4, 32, 0.1)
			for _, workers := range []int{1, 3} {
				runtime.GOMAXPROCS(workers)
				fewest := uint64(math.MaxUint64)
				for range 4 {
					var before, after runtime.MemStats
					runtime.ReadMemStats(&before)
					require.NoError(t, vm.RunAll())
					require.NoError(t, solver.Step(weights))
					runtime.ReadMemStats(&after)
					fewest = min(fewest, after.Mallocs-before.Mallocs)
				}
				t.Logf("%v, classic %v, %d workers: %d allocations", dt, classic, workers, fewest)
				require.Less(t, fewest, uint64(100))
			}
		}
	}
}
