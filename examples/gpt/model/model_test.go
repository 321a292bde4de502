package model_test

import (
	"errors"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/gpt/model"
	"github.com/fusegrad/fusegrad/examples/internal/device"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops/cuda"
)

const batch = 2

type trainer struct {
	*model.GPT
	t           *testing.T
	ids, labels []int
	loss        *gorgonia.Node
	weights     gorgonia.Nodes
	vm          gorgonia.VM
}

type newMachine func(*gorgonia.ExprGraph, gorgonia.Nodes) (gorgonia.VM, error)

func on(d device.Device) newMachine {
	return func(g *gorgonia.ExprGraph, weights gorgonia.Nodes) (gorgonia.VM, error) { return d.Machine(g, weights) }
}

func tape(g *gorgonia.ExprGraph, _ gorgonia.Nodes) (gorgonia.VM, error) {
	return gorgonia.NewTapeMachine(g), nil
}

func newTrainer(t *testing.T, classic bool, dt tensor.Dtype, machine newMachine) *trainer {
	c := model.Config{Vocabulary: 301, Context: 12, Width: 16, Heads: 2, Layers: 2, Classic: classic, Dropout: 0.1}
	gpt, err := model.New(c, dt, 1)
	require.NoError(t, err)
	r, g := &trainer{GPT: gpt, t: t, ids: make([]int, batch*c.Context), labels: make([]int, batch*c.Context)}, gorgonia.NewGraph()
	input := func(name string, ids []int) *gorgonia.Node {
		return gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(batch, c.Context), tensor.WithBacking(ids)), gorgonia.WithName(name))
	}
	r.loss, err = nn.Sequential{
		gpt.Features(dt, gorgonia.NodeFromAny(g, 5, gorgonia.WithName("seed"))),
		nn.LinearCrossEntropyLoss{Output: gpt.Tokens.Tied(), Labels: input("labels", r.labels)},
	}.Forward(input("ids", r.ids))
	require.NoError(t, err)
	r.weights = gpt.Params.Nodes(g)
	_, err = gorgonia.Grad(r.loss, r.weights...)
	require.NoError(t, err)
	r.vm, err = machine(g, r.weights)
	require.NoError(t, err)
	return r
}

func (r *trainer) run(step int) float64 {
	random := rand.New(rand.NewPCG(1, uint64(step)))
	for i := range r.ids {
		r.ids[i] = random.IntN(20)
		r.labels[i] = r.ids[max(i-1, 0)] + 280
	}
	r.vm.Reset()
	require.NoError(r.t, r.vm.RunAll())
	if loss, single := r.loss.Value().Data().(float32); single {
		return float64(loss)
	}
	return r.loss.Value().Data().(float64)
}

func (r *trainer) train() (losses []float64) {
	solver := nn.NewAdamW(0.01)
	solver.ClipNorm, solver.DecayGroups, solver.Schedule = 1, nn.DecayMatrices, nn.WarmupCosine(4, 32, 0.1)
	for step := range 32 {
		losses = append(losses, r.run(step))
		require.NoError(r.t, solver.Step(gorgonia.NodesToValueGrads(r.weights)))
	}
	return losses
}

func TestFloat32TracksFloat64(t *testing.T) {
	for _, kind := range []string{"cpu", "cuda"} {
		t.Run(kind, func(t *testing.T) {
			dev, err := device.Open(kind, 0)
			if errors.Is(err, cuda.ErrNoDevice) {
				t.Skip("skipping a GPU test:", err)
			}
			require.NoError(t, err)
			for _, classic := range []bool{false, true} {
				want := newTrainer(t, classic, tensor.Float64, tape).train()
				require.Less(t, want[31], want[0]-1)
				require.InEpsilonSlice(t, want, newTrainer(t, classic, tensor.Float32, on(dev)).train(), 1e-4)
			}
			require.NoError(t, dev.Close())
		})
	}
}

func TestEveryGradientAgreesWithFiniteDifferences(t *testing.T) {
	for _, machine := range []newMachine{tape, on(device.Device{})} {
		for _, classic := range []bool{false, true} {
			r, random := newTrainer(t, classic, tensor.Float64, machine), rand.New(rand.NewPCG(3, 4))
			for i, p := range r.Params.All() {
				const h = 1e-7
				r.run(0)
				grad, err := r.weights[i].Grad()
				require.NoError(t, err)
				weights, slope := p.Value().Float64s(), 0.0
				direction := make([]float64, len(weights))
				for j, g := range grad.Data().([]float64) {
					direction[j] = random.NormFloat64()
					slope += g * direction[j]
				}
				after := func(step float64) float64 {
					for j, d := range direction {
						weights[j] += step * d
					}
					return r.run(0)
				}
				require.InDelta(t, (after(h)-after(-2*h))/(2*h), slope, 1e-7+1e-6*math.Abs(slope), p.Name())
			}
		}
	}
}
