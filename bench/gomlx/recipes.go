package main

import (
	"math/rand/v2"

	"github.com/gomlx/gomlx/pkg/core/graph"
	"github.com/gomlx/gomlx/pkg/core/tensors"
	"github.com/gomlx/gomlx/pkg/ml/layers/activations"
	"github.com/gomlx/gomlx/pkg/ml/nn"
	"github.com/gomlx/gomlx/pkg/ml/train/losses"
)

type node = graph.Node

// recipe is a formula of some variables, and then some fixed inputs.
type recipe struct {
	variables [][]int
	fixed     []*tensors.Tensor
	result    []int
	formula   func(in []*node) *node
}

func labels(rows, classes int) []*tensors.Tensor {
	values := make([]int32, rows)
	for i := range values {
		values[i] = int32(rand.IntN(classes))
	}
	return []*tensors.Tensor{tensors.FromFlatDataAndDimensions(values, rows, 1)}
}

func loss(logits, labels *node) *node {
	return graph.ReduceAllMean(losses.SparseCategoricalCrossEntropyLogits([]*node{labels}, []*node{logits}))
}

func causal(scores *node) *node {
	sizes := scores.Shape().Dimensions
	visible := graph.BroadcastToDims(graph.ExpandLeftToRank(graph.LowerTriangular(scores.Graph(), sizes[3]), 4), sizes...)
	return graph.MaskedSoftmax(graph.MulScalar(scores, 0.125), visible, -1)
}

func recipeFor(w workload) recipe {
	s := w.Shape
	ofOne := func(f func(x *node) *node) recipe {
		return recipe{[][]int{s}, nil, s, func(in []*node) *node { return f(in[0]) }}
	}
	switch w.Op {
	case "softmax":
		return ofOne(func(x *node) *node { return graph.Softmax(x, w.Axis) })
	case "log-softmax":
		return ofOne(func(x *node) *node { return graph.LogSoftmax(x, w.Axis) })
	case "causal":
		return ofOne(causal)
	case "gelu":
		return ofOne(activations.Gelu)
	case "swiglu":
		return recipe{[][]int{s, s}, nil, s, func(in []*node) *node { return graph.Mul(activations.Swish(in[0]), in[1]) }}
	case "add":
		return recipe{[][]int{s, s}, nil, s, func(in []*node) *node { return graph.Add(in[0], in[1]) }}
	case "layer-norm":
		return recipe{[][]int{s, {1, s[1]}, {1, s[1]}}, nil, s, func(in []*node) *node { return nn.LayerNorm(in[0], []int{1}, 1e-5, in[1], in[2], nil) }}
	case "cross-entropy":
		return recipe{[][]int{s}, labels(s[0], s[1]), nil, func(in []*node) *node { return loss(in[0], in[1]) }}
	case "linear":
		if w.Backward { // GoMLX's gradient of a product holds every term of every sum, which would not fit
			return recipe{}
		}
		return recipe{[][]int{s[:2], s[1:]}, nil, []int{s[0], s[2]}, func(in []*node) *node { return graph.MatMul(in[0], in[1]) }}
	default:
		return recipe{}
	}
}
