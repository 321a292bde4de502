package main

import (
	"math"
	"math/rand/v2"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/internal/device"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops/dist"
	"github.com/fusegrad/fusegrad/ops/half"
)

const (
	batchSize    = 256
	learningRate = 1e-2
	weightDecay  = 0.3
)

type trainer struct {
	config
	*model
	dev                  device.Device
	data                 *dataset
	mesh                 *dist.Mesh
	logits               dist.Partition
	random               *rand.Rand
	training, evaluation *lossGraph
	adamW                *nn.AdamW
	solver               gorgonia.Solver // adamW, behind the sum over the ranks, and a loss scaler for float16
}

// lossGraph computes the loss of one batch. Two of them share the model's weights.
type lossGraph struct {
	objective
	first, rows int // this rank's part of the batch
	contexts    *gorgonia.Node
	weights     gorgonia.Nodes
	value       gorgonia.Value
	vm          gorgonia.VM
}

func newTrainer(c config, w *dist.World, dev device.Device, data *dataset) (t *trainer, err error) {
	t = &trainer{config: c, dev: dev, data: data, random: rand.New(rand.NewPCG(c.seed, 0))}
	activations, err := device.Dtype(c.dtype)
	if err != nil {
		return nil, err
	}
	if t.model, err = newModel(len(data.Words), activations, c.seed); err != nil {
		return nil, err
	}
	if t.mesh, err = w.Mesh(dist.Axis{Name: "data", Size: -1}); err != nil {
		return nil, err
	}
	if t.logits, err = t.mesh.Partition(tensor.Shape{batchSize, len(data.Words)}, dist.Spec{"data"}); err != nil {
		return nil, err
	}
	t.adamW = nn.NewAdamW(learningRate)
	t.adamW.WeightDecay = weightDecay
	if t.training, err = t.newLossGraph(true); err != nil {
		return nil, err
	}
	t.evaluation, err = t.newLossGraph(false)
	return t, err
}

func (t *trainer) newLossGraph(withGradients bool) (l *lossGraph, err error) {
	g, build := gorgonia.NewGraph(), t.fusedLoss
	if t.native {
		build = t.nativeLoss
	}
	l = &lossGraph{first: t.logits.Start()[0], rows: t.logits.Shape()[0]}
	l.contexts = intVector(g, "contexts", l.rows*contextWords)
	if l.objective, err = build(l.contexts, t.logits); err != nil {
		return nil, err
	}
	gorgonia.Read(l.loss, &l.value)
	l.weights = t.params.Nodes(g)
	if withGradients {
		if err := t.differentiate(l.loss, l.weights); err != nil {
			return nil, err
		}
	}
	if t.native && t.device == "cpu" {
		l.vm = gorgonia.NewTapeMachine(g)
		return l, nil
	}
	l.vm, err = t.dev.Machine(g, l.weights)
	return l, err
}

func (t *trainer) differentiate(cost *gorgonia.Node, weights gorgonia.Nodes) (err error) {
	t.solver = t.adamW
	if t.activations == half.Float16 {
		scaler := nn.NewLossScaler(t.adamW)
		if cost, err = scaler.Scale(cost); err != nil {
			return err
		}
		t.solver = scaler
	}
	if t.solver, err = t.mesh.DataParallel(t.solver, "data"); err != nil {
		return err
	}
	_, err = gorgonia.Grad(cost, weights...)
	return err
}

// run returns the mean loss of predicting the words at up to batchSize positions.
func (l *lossGraph) run(ids, positions []int) (float64, error) {
	contexts, labels := make([]int, batchSize*contextWords), slices.Repeat([]int{padding}, batchSize)
	for row, at := range positions {
		copy(contexts[row*contextWords:], ids[at-contextWords:at])
		labels[row] = ids[at]
	}
	if err := letInts(l.contexts, contexts[l.first*contextWords:][:l.rows*contextWords]); err != nil {
		return 0, err
	}
	if err := l.setLabels(labels[l.first:][:l.rows]); err != nil {
		return 0, err
	}
	l.vm.Reset()
	if err := l.vm.RunAll(); err != nil {
		return 0, err
	}
	return float64(l.value.Data().(float32)), nil
}

// train reports, ten times, the mean loss since the last report.
func (t *trainer) train(report func(step int, loss float64)) error {
	weights := gorgonia.NodesToValueGrads(t.training.weights)
	var unseen []int
	var sum, count float64
	for step := 1; step <= t.steps; step++ {
		if len(unseen) < batchSize {
			unseen = slices.Clone(t.data.training)
			t.random.Shuffle(len(unseen), func(i, j int) { unseen[i], unseen[j] = unseen[j], unseen[i] })
		}
		loss, err := t.training.run(t.data.ids, unseen[:batchSize])
		if err != nil {
			return err
		}
		t.adamW.LearningRate = learningRate * (1 - float64(step-1)/float64(t.steps))
		if err := t.solver.Step(weights); err != nil {
			return err
		}
		unseen, sum, count = unseen[batchSize:], sum+loss, count+1
		if step*10/t.steps > (step-1)*10/t.steps {
			report(step, sum/count)
			sum, count = 0, 0
		}
	}
	return nil
}

// perplexity is measured on the held-out words.
func (t *trainer) perplexity() (float64, error) {
	var sum float64
	for batch := range slices.Chunk(t.data.heldOut, batchSize) {
		loss, err := t.evaluation.run(t.data.ids, batch)
		if err != nil {
			return 0, err
		}
		sum += loss * float64(len(batch))
	}
	return math.Exp(sum / float64(len(t.data.heldOut))), nil
}
