package main

import (
	"math"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// lossWorkloads are those of distillation, and of fine-tuning a small pretrained model.
func lossWorkloads() []workload {
	return []workload{
		training("js-divergence", "float32", 512, 50257),
		training("linear-divergence", "float32", 512, 256, 50257),
		training("frozen-loss", "float32", 1024, 576, 49152),
		training("frozen-loss", "float32", 1024, 576, 49152).ignoring(75),
	}
}

func gpuLossWorkloads() (all []workload) {
	loss := training("linear-loss", "bfloat16", 8192, 4096, 128256)
	for _, loss.scratchMiB = range []int{0, 2304} {
		all = append(all, loss)
	}
	return append(all, training("linear-loss", "bfloat16", 8192, 4096, 128256).ignoring(75), training("master-loss", "bfloat16", 8192, 4096, 128256),
		training("linear-divergence", "bfloat16", 8192, 2048, 128256), training("js-divergence", "bfloat16", 16384, 50304))
}

// The shape of a linear loss is rows, inputs, classes.
func fusedLinearLoss(g *graph) (*node, error) {
	x := g.variable("x", g.Shape[:2]...)
	var opts []ops.LossOption
	if g.scratchMiB != 0 {
		opts = append(opts, ops.WithScratchLimit(g.scratchMiB<<20))
	}
	weight := g.head("weight", g.dtype())
	g.variables = append(g.variables, weight)
	return ops.LinearCrossEntropy(x, weight, g.someLabels(), opts...)
}

// fusedFrozenLoss has weights that are bfloat16 and get no gradient. PyTorch has a float32 copy of them.
func fusedFrozenLoss(g *graph) (*node, error) {
	return ops.LinearCrossEntropy(g.variable("x", g.Shape[:2]...), g.head("weight", half.BFloat16), g.someLabels())
}

// fusedMasterLoss has float32 weights, which every run casts on both sides.
func fusedMasterLoss(g *graph) (*node, error) {
	x, weight := g.variable("x", g.Shape[:2]...), g.head("weight", tensor.Float32)
	g.variables = append(g.variables, weight)
	return ops.LinearCrossEntropy(x, weight, g.someLabels())
}

// fusedLinearDivergence has a frozen teacher that is as wide as the student.
func fusedLinearDivergence(g *graph) (*node, error) {
	x, teacher := g.variable("x", g.Shape[:2]...), g.input("teacher", g.normal(g.dtype(), g.Shape[:2]))
	weight := g.head("weight", g.dtype())
	g.variables = append(g.variables, weight)
	return ops.LinearKLDivergence(x, weight, teacher, g.head("teacher's weight", g.dtype()))
}

func fusedJSDivergence(g *graph) (*node, error) {
	return ops.JSDivergence(g.variable("student", g.Shape...), g.teacher(), 0.5)
}

// head is the weights of a linear loss, scaled to give logits of about 1.
func (g *graph) head(name string, dt tensor.Dtype) *node {
	g.deviation = 1 / math.Sqrt(float64(g.Shape[1]))
	return g.input(name, g.normal(dt, []int{g.Shape[2], g.Shape[1]}))
}

// someLabels ignores the workload's share of the rows.
func (g *graph) someLabels() *node {
	labels := g.labels()
	for _, row := range g.random.Perm(len(labels))[:len(labels)*g.Ignored/100] {
		labels[row] = -100
	}
	return g.input("labels", tensor.New(tensor.WithBacking(labels)))
}
