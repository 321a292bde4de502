package main

import (
	"errors"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/dist"
)

const (
	contextWords   = 3
	embeddingWidth = 32
	hiddenWidth    = 128
	// padding is the label of the rows that fill up a last batch. The loss ignores it.
	padding = -100
)

// model predicts a word from the few before it.
type model struct {
	params         *nn.Params
	activations    tensor.Dtype
	embed          *nn.Embedding
	hidden, output *nn.Linear
}

func newModel(vocabulary int, activations tensor.Dtype, seed uint64) (*model, error) {
	m := &model{params: nn.NewParams(tensor.Float32, seed), activations: activations}
	var errs [3]error
	m.embed, errs[0] = nn.NewEmbedding(m.params, "embed", vocabulary, embeddingWidth)
	m.hidden, errs[1] = nn.NewLinear(m.params, "hidden", contextWords*embeddingWidth, hiddenWidth)
	m.output, errs[2] = nn.NewLinear(m.params, "output", hiddenWidth, vocabulary)
	return m, errors.Join(errs[:]...)
}

// features are what the output layer turns into logits.
func (m *model) features() nn.Layer {
	return nn.Sequential{
		m.embed,
		nn.Cast{To: m.activations},
		nn.Reshape{To: tensor.Shape{-1, contextWords * embeddingWidth}},
		m.hidden,
		nn.Tanh{},
	}
}

// objective is a batch's mean loss, with a function that sets the batch's labels.
type objective struct {
	loss      *gorgonia.Node
	setLabels func(labels []int) error
}

// fusedLoss is the mean over the rows of all ranks.
func (m *model) fusedLoss(contexts *gorgonia.Node, logits dist.Partition) (objective, error) {
	g, must := contexts.Graph(), gorgonia.Must
	labels := intVector(g, "labels", logits.Shape()[0])
	x, err := m.features().Forward(contexts)
	if err != nil {
		return objective{}, err
	}
	cast := func(p *nn.Param) *gorgonia.Node { return must(ops.Cast(must(p.Node(g)), m.activations)) }
	loss, err := logits.LinearCrossEntropy(x, cast(m.output.Weight), labels, ops.WithBias(cast(m.output.Bias)))
	return objective{loss, func(ids []int) error { return letInts(labels, ids) }}, err
}

func intVector(g *gorgonia.ExprGraph, name string, n int) *gorgonia.Node {
	return gorgonia.NewVector(g, tensor.Int, gorgonia.WithShape(n), gorgonia.WithName(name))
}

func letInts(n *gorgonia.Node, ids []int) error {
	return gorgonia.Let(n, tensor.New(tensor.WithShape(len(ids)), tensor.WithBacking(ids)))
}
