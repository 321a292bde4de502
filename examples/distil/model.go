package main

import (
	"errors"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
)

// A model guesses a word from the one before. All have the same names for their parameters, and can still share a graph.
type model struct {
	params *nn.Params
	body   nn.Layer
	output *nn.Linear
}

func newModel(width int) (*model, error) {
	params := nn.NewParams(tensor.Float32, 1)
	embedding, embeddingErr := nn.NewEmbedding(params, "embedding", vocabulary, width)
	output, outputErr := nn.NewLinear(params, "output", width, vocabulary)
	return &model{params, nn.Sequential{embedding, nn.Tanh{}}, output}, errors.Join(embeddingErr, outputErr)
}

type lossFunc func(b *batch) (*gorgonia.Node, error)

func (m *model) crossEntropy(b *batch) (*gorgonia.Node, error) {
	return nn.Sequential{m.body, nn.LinearCrossEntropyLoss{Output: m.output, Labels: b.next}}.Forward(b.words)
}

func (m *model) divergenceFrom(teacher *model, beta float64) lossFunc {
	return func(b *batch) (*gorgonia.Node, error) {
		states, err := teacher.body.Forward(b.words)
		if err != nil {
			return nil, err
		}
		loss := nn.LinearDivergenceLoss{Output: m.output, TeacherOutput: teacher.output, Teacher: states, Beta: beta}
		return nn.Sequential{m.body, loss}.Forward(b.words)
	}
}
