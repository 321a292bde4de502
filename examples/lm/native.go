package main

import (
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops/dist"
)

// nativeLoss is fusedLoss in Gorgonia's own ops, on the same weights. It needs one-hot labels.
func (m *model) nativeLoss(contexts *gorgonia.Node, _ dist.Partition) (objective, error) {
	g, must := contexts.Graph(), gorgonia.Must
	linear := func(l *nn.Linear, x *gorgonia.Node) *gorgonia.Node {
		return must(native.Linear(x, must(l.Weight.Node(g)), must(l.Bias.Node(g))))
	}
	x := must(native.Embedding(must(m.embed.Weight.Node(g)), contexts))
	x = must(native.Reshape(x, tensor.Shape{batchSize, contextWords * embeddingWidth}))
	logits := linear(m.output, must(gorgonia.Tanh(linear(m.hidden, x))))

	oneHot := tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(logits.Shape()...))
	targets := gorgonia.NewMatrix(g, tensor.Float32, gorgonia.WithShape(logits.Shape()...), gorgonia.WithName("targets"))
	loss, err := native.CrossEntropy(logits, targets, native.Loss{OneHot: true})
	return objective{loss, func(labels []int) error {
		oneHot.Zero()
		for row, label := range labels {
			if label != padding {
				oneHot.Float32s()[row*oneHot.Shape()[1]+label] = 1
			}
		}
		return gorgonia.Let(targets, oneHot)
	}}, err
}
