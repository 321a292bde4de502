package main

import (
	"errors"
	"fmt"
	"io"
	"math"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/fuse"
)

func oneHot(g *graph, labels []int) *node {
	classes := g.Shape[len(g.Shape)-1]
	targets := tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(len(labels), classes))
	for row, label := range labels {
		targets.Float32s()[row*classes+label] = 1
	}
	return g.input("targets", targets)
}

func nativeLoss(g *graph, logits *node) (*node, error) {
	picked := gorgonia.Must(gorgonia.HadamardProd(oneHot(g, g.labels()), gorgonia.Must(gorgonia.LogSoftMax(logits))))
	return gorgonia.Neg(gorgonia.Must(gorgonia.Mean(gorgonia.Must(gorgonia.Sum(picked, 1)))))
}

func nativeAttention(g *graph) (*node, error) {
	scores := gorgonia.Must(gorgonia.BatchedMatMul(g.variable("q", g.Shape...), g.variable("k", g.Shape...), false, true))
	scaled := gorgonia.Must(gorgonia.Div(scores, gorgonia.NewConstant(float32(math.Sqrt(float64(g.Shape[3]))))))
	return gorgonia.BatchedMatMul(gorgonia.Must(gorgonia.SoftMax(scaled)), g.variable("v", g.Shape...))
}

// compareRewritten times each model as fuse.Rewrite leaves it, and as written with the fused ops.
func (s *suite) compareRewritten(out io.Writer) error {
	_, _ = fmt.Fprintf(out, "%s.\n\n", s.dev.name)
	printColumns(out, "case", "rewritten ms", "written with ops ms", "ratio")
	for _, c := range []struct {
		workload
		recipe
	}{
		{training("attention", "float32", 4, 8, 512, 64), recipe{native: nativeAttention, fused: func(g *graph) (*node, error) {
			return ops.Attention(g.variable("q", g.Shape...), g.variable("k", g.Shape...), g.variable("v", g.Shape...))
		}}},
		{training("softmax", "float32", 1024, 2048), recipes["softmax"]},
		{training("cross-entropy of one-hot targets", "float32", 1024, 8192), recipe{native: nativeCrossEntropy, fused: func(g *graph) (*node, error) {
			return ops.CrossEntropy(g.variable("logits", g.Shape...), oneHot(g, g.labels()))
		}}},
		{training("linear-loss, against int labels", "float32", 512, 256, 8192), recipe{fused: fusedLinearLoss, native: func(g *graph) (*node, error) {
			x := g.variable("x", g.Shape[:2]...)
			g.deviation = 1 / math.Sqrt(float64(g.Shape[1]))
			return nativeLoss(g, gorgonia.Must(gorgonia.Mul(x, g.variable("weight", g.Shape[1:]...))))
		}}},
	} {
		rewritten, err := s.prepare(c.workload, func(g *graph) (*node, error) {
			outputs, _, err := fuse.Rewrite(gorgonia.Must(c.native(g)))
			if err != nil {
				return nil, err
			}
			g.rewritten = true
			return outputs[0], nil
		})
		if err != nil {
			return err
		}
		written, err := s.prepare(c.workload, c.fused)
		const turns = 10 * rounds
		for i := 0; err == nil && i < turns; i++ {
			err = errors.Join(rewritten.sample(s.budget/turns), written.sample(s.budget/turns))
		}
		if err != nil {
			return err
		}
		a, b := rewritten.result(), written.result()
		printCells(out, c.String(), milliseconds(a), milliseconds(b), cell("%.2f", a.seconds/b.seconds))
	}
	return nil
}
