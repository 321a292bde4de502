package main

import (
	"cmp"
	"errors"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/internal/device"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops/dist"
)

const (
	dataAxis = "data"
	padding  = -100 // a label that the loss ignores
)

// lossGraph computes the mean loss of a batch, of which this rank has a share.
type lossGraph struct {
	share              dist.Partition
	ids, labels, seed  *gorgonia.Node
	loss, vote, wishes *gorgonia.Node
	weights            gorgonia.Nodes
	vm                 device.Machine
}

func intMatrix(g *gorgonia.ExprGraph, name string, shape ...int) *gorgonia.Node {
	return gorgonia.NewMatrix(g, tensor.Int, gorgonia.WithShape(shape...), gorgonia.WithName(name))
}

func letInts(n *gorgonia.Node, ids []int) error {
	return gorgonia.Let(n, tensor.New(tensor.WithShape(n.Shape()...), tensor.WithBacking(ids)))
}

// newLossGraph is for training if it is given a way to differentiate.
func (s *session) newLossGraph(mesh *dist.Mesh, differentiate func(*lossGraph) error) (l *lossGraph, err error) {
	g, l := gorgonia.NewGraph(), new(lossGraph)
	if l.share, err = mesh.Partition(tensor.Shape{s.Batch, s.Context, s.Vocabulary}, dist.Spec{dataAxis}); err != nil {
		return nil, err
	}
	l.ids, l.labels = intMatrix(g, "ids", l.share.Shape()[:2]...), intMatrix(g, "labels", l.share.Shape()[:2]...)
	if differentiate != nil {
		l.seed = gorgonia.NewScalar(g, tensor.Int, gorgonia.WithName("seed"))
	}
	x, err := s.gpt.Features(s.activations, l.seed).Forward(l.ids)
	if err != nil {
		return nil, err
	}
	tied := gorgonia.Must(nn.Cast{To: s.activations}.Forward(gorgonia.Must(s.gpt.Tokens.Weight.Node(g))))
	if l.loss, err = l.share.LinearCrossEntropy(x, tied, l.labels); err != nil {
		return nil, err
	}
	l.weights = s.gpt.Params.Nodes(g)
	if differentiate != nil {
		// The ranks get a signal at different moments, and must stop after the same step.
		l.vote = gorgonia.NewScalar(g, tensor.Float32, gorgonia.WithName("stop"), gorgonia.WithValue(float32(0)))
		l.wishes, err = mesh.AllReduce(l.vote)
		if err = cmp.Or(err, differentiate(l)); err != nil {
			return nil, err
		}
	}
	l.vm, err = s.dev.Machine(g, l.weights)
	return l, err
}

// run returns the mean loss of the passages of text that begin at starts, of which there may be too few for a batch.
// Given a solver, it also takes a step on them.
func (l *lossGraph) run(text, starts []int, solver gorgonia.Solver) (loss float64, err error) {
	first, rows, context := l.share.Start()[0], l.share.Shape()[0], l.share.Shape()[1]
	ids, labels := make([]int, rows*context), slices.Repeat([]int{padding}, rows*context)
	for row, at := range starts[min(first, len(starts)):min(first+rows, len(starts))] {
		copy(ids[row*context:], text[at:at+context])
		copy(labels[row*context:], text[at+1:at+1+context])
	}
	if err := errors.Join(letInts(l.ids, ids), letInts(l.labels, labels)); err != nil {
		return 0, err
	}
	if solver != nil {
		err = l.vm.Train(solver, gorgonia.NodesToValueGrads(l.weights))
	} else {
		err = l.vm.RunAll()
	}
	if err != nil {
		return 0, err
	}
	return float64(l.loss.Value().Data().(float32)), nil
}
