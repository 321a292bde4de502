package main

import (
	"errors"
	"math"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// productWorkloads are those of experts, and of fine-tuning SmolLM2-135M with adapters of rank 16.
func productWorkloads() []workload {
	all := []workload{
		training("experts", "float32", 1024, 512, 1024, 8, 2),
		training("frozen", "float32", 1024, 576, 576),
		training("frozen", "float32", 1024, 576, 1536),
		training("frozen", "float32", 1024, 1536, 576),
		training("linear", "float32", 1024, 576, 16),
		training("linear", "float32", 1024, 16, 1536),
	}
	// Without the CPU's own dot products PyTorch has no fast bfloat16 product, and a ratio would only flatter us.
	if isa, err := cpu.ISA(); err == nil && isa.Float32.GEMM.Pairs != nil {
		all = append(all, forward("linear", "bfloat16", 1536, 1536, 1536), training("linear", "bfloat16", 1536, 1536, 1536))
	}
	return all
}

// The shape of an experts workload is tokens, width, hidden, experts, and how many of those a token takes.
func fusedExperts(g *graph) (*node, error) {
	width, hidden, experts := g.Shape[1], g.Shape[2], g.Shape[3]
	params := nn.NewParams(g.dtype(), 1)
	// NewGatedMoE would draw each of some hundreds of millions of weights. These have the same variance.
	add := func(name string, shape ...int) (*nn.Param, error) {
		g.deviation = 1 / math.Sqrt(float64(3*shape[len(shape)-1]))
		defer func() { g.deviation = 1 }()
		return params.Add(name, g.normal(g.dtype(), shape).(*tensor.Dense))
	}
	router, routerErr := add("router", experts, width)
	gateUp, gateUpErr := add("gate_up", experts, 2*hidden, width)
	down, downErr := add("down", experts, width, hidden)
	if err := errors.Join(routerErr, gateUpErr, downErr); err != nil {
		return nil, err
	}
	layer := &nn.GatedMoE{Router: &nn.Linear{Weight: router}, GateUp: gateUp, Down: down, TopK: g.Shape[4], Renormalize: true}
	y, err := layer.Forward(g.variable("x", g.Shape[:2]...))
	weights := params.Nodes(g.ExprGraph)
	g.variables, g.tensors = append(g.variables, weights...), append(g.tensors, weights...)
	return y, err
}

// fusedFrozen is a linear layer whose weights are bfloat16 and get no gradient. PyTorch has a float32 copy of them.
func fusedFrozen(g *graph) (*node, error) {
	return ops.Linear(g.variable("x", g.Shape[:2]...), g.input("weight", g.normal(half.BFloat16, []int{g.Shape[2], g.Shape[1]})), nil)
}

func gpuProductWorkloads() (all []workload) {
	for _, shape := range [][]int{{77, 99, 4096, 4096}, {8, 1024, 4096, 4096}} {
		older := training("segments", "float16", shape...)
		older.backend = "sm80"
		all = append(all, older)
	}
	return append(all, training("experts", "bfloat16", 16384, 2048, 1024, 64, 8))
}
