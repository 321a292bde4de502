package main

import (
	"cmp"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/blas"
	"github.com/fusegrad/fusegrad/ops/half"
)

type node = gorgonia.Node

// recipe builds an op with the fused ops, and as a Gorgonia user would without them.
type recipe struct {
	fused, native func(g *graph) (*node, error)
	// The fewest passes over the tensor, reads and writes together.
	forwardPasses, trainingPasses float64
}

func alongAxis(op func(*node, ...int) (*node, error)) func(*graph) (*node, error) {
	return func(g *graph) (*node, error) { return op(g.variable("x", g.Shape...), g.axis()) }
}

var recipes = map[string]recipe{
	"copy": {
		fused:         func(g *graph) (*node, error) { return ops.Reshape(g.variable("x", g.Shape...), tensor.Shape{-1}) },
		forwardPasses: 2,
	},
	"softmax":     {alongAxis(ops.SoftMax), alongAxis(gorgonia.SoftMax), 2, 5},
	"log-softmax": {alongAxis(ops.LogSoftMax), alongAxis(gorgonia.LogSoftMax), 2, 5},
	"log-sum-exp": {
		func(g *graph) (*node, error) { return ops.LogSumExp(g.variable("x", g.Shape...), g.axis()) },
		func(g *graph) (*node, error) { return native.LogSumExp(g.variable("x", g.Shape...), g.axis()) },
		1, 3,
	},
	"causal": {
		func(g *graph) (*node, error) {
			return ops.ScaledSoftMax(g.variable("x", g.Shape...), scoreScale, ops.WithCausal())
		},
		nativeMasked, 1.5, 3.5,
	},
	"masked": {fusedMasked, nativeMasked, 2, 5},
	"cast": {
		fused:         func(g *graph) (*node, error) { return ops.Cast(g.variable("x", g.Shape...), half.BFloat16) },
		forwardPasses: 1.5, trainingPasses: 3,
	},
	"cross-entropy": {fusedCrossEntropy, nativeCrossEntropy, 1, 2},
	"divergence": {
		func(g *graph) (*node, error) { return ops.KLDivergence(g.variable("student", g.Shape...), g.teacher()) },
		func(g *graph) (*node, error) {
			return gorgonia.Mean(gorgonia.Must(native.KLDivergence(g.variable("student", g.Shape...), g.teacher(), 1)))
		},
		2, 3,
	},
	"blas":              {fused: func(g *graph) (*node, error) { g.blas = blas.Implementation{}; return nativeLinear(g) }, native: nativeLinear},
	"segments":          {fused: fusedSegments},
	"grouped":           {fused: fusedSegments},
	"ragged":            {fused: fusedSegments},
	"experts":           {fused: fusedExperts},
	"frozen":            {fused: fusedFrozen},
	"linear-loss":       {fused: fusedLinearLoss},
	"master-loss":       {fused: fusedMasterLoss},
	"frozen-loss":       {fused: fusedFrozenLoss},
	"linear-divergence": {fused: fusedLinearDivergence},
	"js-divergence":     {fused: fusedJSDivergence, forwardPasses: 2, trainingPasses: 3},
	"attention":         {fused: fusedAttention},
	"rms-norm":          ofOne(5, func(g *graph, x *node) (*node, error) { return ops.RMSNorm(x, g.variable("gain", g.Shape[1]), 1e-5) }),
	"layer-norm": ofOne(5, func(g *graph, x *node) (*node, error) {
		return ops.LayerNorm(x, g.variable("gain", g.Shape[1]), g.variable("bias", g.Shape[1]), 1e-5)
	}),
	"gelu":        ofOne(5, func(_ *graph, x *node) (*node, error) { return ops.GELU(x) }),
	"swiglu":      ofOne(8, func(g *graph, x *node) (*node, error) { return ops.SwiGLU(x, g.variable("up", g.Shape...)) }),
	"add":         ofOne(3, func(g *graph, x *node) (*node, error) { return ops.Add(x, g.variable("other", g.Shape...)) }),
	"rotary":      ofOne(4, func(_ *graph, x *node) (*node, error) { return ops.Rotary(x, 10000, 0) }),
	"split-heads": ofOne(4, func(g *graph, x *node) (*node, error) { return ops.SplitHeads(x, g.Shape[2]/64) }),
	"merge-heads": ofOne(4, func(_ *graph, x *node) (*node, error) { return ops.MergeHeads(x) }),
	"dropout": ofOne(4, func(g *graph, x *node) (*node, error) {
		return ops.Dropout(x, 0.1, g.seed())
	}),
	"linear": {fused: fusedLinear, native: nativeLinear},
}

// ofOne is a recipe of an op on x of the workload's shape. passes is for the one direction in which it is timed.
func ofOne(passes float64, op func(g *graph, x *node) (*node, error)) recipe {
	return recipe{fused: func(g *graph) (*node, error) { return op(g, g.variable("x", g.Shape...)) }, forwardPasses: passes, trainingPasses: passes}
}

const scoreScale = 0.125

// fusedMasked hides a tenth of the scores, the same in every head.
func fusedMasked(g *graph) (*node, error) {
	mask := tensor.New(tensor.Of(tensor.Bool), tensor.WithShape(g.Shape[0], 1, g.Shape[2], g.Shape[3]))
	for i := range mask.Bools() {
		mask.Bools()[i] = g.random.IntN(10) == 0
	}
	return ops.ScaledSoftMax(g.variable("x", g.Shape...), scoreScale, ops.WithMask(g.input("mask", mask)))
}

// nativeMasked adds a mask as large as the scores. What it holds makes no difference to the time.
func nativeMasked(g *graph) (*node, error) {
	scaled := gorgonia.Must(gorgonia.HadamardProd(g.variable("x", g.Shape...), gorgonia.NewConstant(float32(scoreScale))))
	return gorgonia.SoftMax(gorgonia.Must(gorgonia.Add(scaled, g.input("mask", g.normal(g.dtype(), g.Shape)))))
}

func fusedCrossEntropy(g *graph) (*node, error) {
	logits := g.variable("logits", g.Shape...)
	g.usedUp = logits
	return ops.CrossEntropy(logits, g.input("labels", tensor.New(tensor.WithBacking(g.labels()))), ops.WithInPlaceBackward())
}

func nativeCrossEntropy(g *graph) (*node, error) {
	return nativeLoss(g, g.variable("logits", g.Shape...))
}

// The shape of a linear workload is rows, inputs, outputs.
func fusedLinear(g *graph) (*node, error) {
	layer, err := nn.NewLinear(nn.NewParams(g.dtype(), 1), "linear", g.Shape[1], g.Shape[2])
	if err != nil {
		return nil, err
	}
	layer.Bias = nil
	weight, err := layer.Weight.Node(g.ExprGraph)
	if err != nil {
		return nil, err
	}
	g.variables, g.tensors = append(g.variables, weight), append(g.tensors, weight)
	return layer.Forward(g.variable("x", g.Shape[:2]...))
}

func nativeLinear(g *graph) (*node, error) {
	return gorgonia.Mul(g.variable("x", g.Shape[:2]...), g.variable("weight", g.Shape[1:]...))
}

// The shape of a segments workload is segments, rows of each, inputs, outputs.
func fusedSegments(g *graph) (*node, error) {
	count, rows, in, out := g.Shape[0], g.Shape[1], g.Shape[2], g.Shape[3]
	lengths, opts := slices.Repeat([]int{rows}, count), []ops.SegmentOption{ops.WithGPUBackend(cmp.Or(g.backend, "auto"))}
	if g.Lengths != nil {
		lengths, opts = g.Lengths, append(opts, ops.WithWeightIndices(g.input("indices", tensor.New(tensor.WithBacking(g.Indices)))))
	}
	return ops.SegmentMatMul(g.variable("x", count*rows, in), g.variable("weights", count, in, out), g.input("lengths", tensor.New(tensor.WithBacking(lengths))), opts...)
}

func (g *graph) seed() *node { return g.input("seed", tensor.New(tensor.WithBacking([]int{1}))) }

func (g *graph) paddingMask() *node {
	keys := g.Shape[2]
	mask := tensor.New(tensor.Of(tensor.Bool), tensor.WithShape(len(g.Padding), 1, 1, keys))
	for i := range mask.Bools() {
		mask.Bools()[i] = i%keys < g.Padding[i/keys]
	}
	return g.input("mask", mask)
}

func fusedAttention(g *graph) (*node, error) {
	opts := []ops.MaskOption{ops.WithCausal(), ops.WithScoreCap(g.Cap)}
	if g.Dropout != 0 {
		opts = append(opts, ops.WithDropout(g.Dropout, g.seed()))
	}
	if g.Padding != nil {
		opts = append(opts, ops.WithMask(g.paddingMask()))
	}
	if g.Window != 0 {
		opts = append(opts, ops.WithWindow(g.Window-1, 0))
	}
	if g.Documents != nil {
		var ids []int
		for id, length := range g.Documents {
			ids = append(ids, slices.Repeat([]int{id}, length)...)
		}
		opts = append(opts, ops.WithDocuments(g.input("documents", tensor.New(tensor.WithBacking(ids)))))
	}
	return ops.Attention(g.variable("q", g.Shape...), g.variable("k", g.Shape...), g.variable("v", g.Shape...), opts...)
}
