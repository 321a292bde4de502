package nn_test

import (
	"fmt"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// logProbs adds a model of three words to g, with the log-probabilities of two answers to the word 0: "1 1" and "2 2".
func logProbs(g *gorgonia.ExprGraph, params *nn.Params) *gorgonia.Node {
	return must(nn.Sequential{
		must(nn.NewEmbedding(params, "embed", 3, 8)),
		nn.LinearCrossEntropyLoss{
			Output: must(nn.NewLinear(params, "output", 8, 3)), Labels: ids(g, "next", 1, 1, 2, 2),
			Options: []ops.LossOption{ops.WithReduction(ops.ReduceNone)},
		},
		nn.Neg{},
		nn.Reshape{To: tensor.Shape{2, 2}},
	}.Forward(ids(g, "words", 0, 1, 0, 2)))
}

func descend(loss *gorgonia.Node, params *nn.Params) {
	weights := params.Nodes(loss.Graph())
	must(gorgonia.Grad(loss, weights...))
	vm, solver := must(ops.Compile(loss.Graph())), nn.NewAdamW(0.1)
	for range 40 {
		check(vm.Train(solver, gorgonia.NodesToValueGrads(weights)))
	}
}

// A policy learns to prefer the first answer. Its reference is a frozen copy in the same graph.
func ExampleDPOLoss() {
	g, policy, reference := gorgonia.NewGraph(), nn.NewParams(tensor.Float32, 1), nn.NewParams(tensor.Float32, 1)
	loss := must(nn.DPOLoss{Reference: logProbs(g, reference)}.Forward(logProbs(g, policy)))
	descend(loss, policy)
	fmt.Printf("from 0.69 to %.2f\n", loss.Value().Data())
	// Output: from 0.69 to 0.00
}

// The second answer did better than the group's mean, and becomes likely.
func ExampleGRPOLoss() {
	g, policy := gorgonia.NewGraph(), nn.NewParams(tensor.Float32, 1)
	tokens := logProbs(g, policy)
	loss := must(nn.GRPOLoss{
		Advantages:     gorgonia.NodeFromAny(g, tensor.New(tensor.WithBacking([]float32{-1, 1})), gorgonia.WithName("advantages")),
		CompletionMask: gorgonia.NodeFromAny(g, tensor.Ones(tensor.Float32, 2, 2), gorgonia.WithName("mask")),
	}.Forward(tokens))
	var probabilities gorgonia.Value
	gorgonia.Read(must(ops.Exp(tokens)), &probabilities)
	descend(loss, policy)
	fmt.Printf("%.2f\n", probabilities.Data())
	// Output: [0.00 0.00 1.00 1.00]
}
