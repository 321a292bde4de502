package ops_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

func errorOf[T any](_ T, err error) error { return err }

func unbound(g *gorgonia.ExprGraph, name string, dt tensor.Dtype, shape ...int) *node {
	return gorgonia.NewTensor(g, dt, len(shape), gorgonia.WithShape(shape...), gorgonia.WithName(name))
}

func TestBadArgumentsFailWhenTheGraphIsBuilt(t *testing.T) {
	g := gorgonia.NewGraph()
	x, ids := unbound(g, "x", tensor.Float32, 2, 3), unbound(g, "ids", tensor.Int, 2)
	wide, three := unbound(g, "wide", tensor.Float64, 2, 3), unbound(g, "three", tensor.Float32, 3)
	loss := func(opts ...ops.LossOption) error { return errorOf(ops.CrossEntropy(x, ids, opts...)) }
	params := nn.NewParams(tensor.Float32, 1)
	linear, embedding := get(nn.NewLinear(params, "l", 4, 2)), get(nn.NewEmbedding(params, "e", 4, 2))
	scaled := func(opts ...ops.MaskOption) error { return errorOf(ops.ScaledSoftMax(x, 1, opts...)) }
	stack, classes := unbound(g, "stack", tensor.Float32, 2, 3, 4), unbound(g, "classes", tensor.Float32, 5, 3)
	segment := func(opts ...ops.SegmentOption) error { return errorOf(ops.SegmentMatMul(x, stack, ids, opts...)) }
	linearLoss := func(opts ...ops.LossOption) error { return errorOf(ops.LinearCrossEntropy(x, classes, ids, opts...)) }
	_, _, statsErr := ops.SoftMaxStats(x, 2)

	for message, err := range map[string]error{
		"ops.SoftMax: x is nil": errorOf(ops.SoftMax(nil)),
		"ops.SoftMax: axis 2 is outside [-2, 2) for x of shape [2 3]":                       errorOf(ops.SoftMax(x, 2)),
		"ops.LogSoftMax: axis -3 is outside":                                                errorOf(ops.LogSoftMax(x, -3)),
		"ops.SoftMin: got axes [0 1]; want at most one":                                     errorOf(ops.SoftMin(x, 0, 1)),
		"ops.SoftMax: x has type int":                                                       errorOf(ops.SoftMax(ids)),
		"ops.LogSumExp: x is a scalar":                                                      errorOf(ops.LogSumExp(gorgonia.NewScalar(g, tensor.Float32), 0)),
		"ops.SoftMax: x has no shape":                                                       errorOf(ops.SoftMax(gorgonia.NewMatrix(g, tensor.Float32))),
		"ops.SoftMax: x has shape [2 0], which holds no elements":                           errorOf(ops.SoftMax(unbound(g, "empty", tensor.Float32, 2, 0))),
		"ops.SoftMaxStats: axis 2 is outside":                                               statsErr,
		"ops.Reshape: x of shape [2 3] cannot take shape [4 -1]":                            errorOf(ops.Reshape(x, tensor.Shape{4, -1})),
		"cannot take shape [-1 -1]":                                                         errorOf(ops.Reshape(x, tensor.Shape{-1, -1})),
		"cannot take shape [2 2]":                                                           errorOf(ops.Reshape(x, tensor.Shape{2, 2})),
		"ops.CrossEntropy: labels is nil":                                                   errorOf(ops.CrossEntropy(x, nil)),
		"labels are int [3]; for logits float32 [2 3]":                                      errorOf(ops.CrossEntropy(x, unbound(g, "long", tensor.Int, 3))),
		"ops.CrossEntropyParts: labels are float64 [2 3]":                                   errorOf(ops.CrossEntropyParts(x, wide)),
		"belongs to another graph":                                                          errorOf(ops.CrossEntropy(x, unbound(gorgonia.NewGraph(), "ids", tensor.Int, 2))),
		"ignore index 0 needs class labels":                                                 errorOf(ops.CrossEntropy(x, x, ops.WithIgnoreIndex(0))),
		"label smoothing is 1.5":                                                            loss(ops.WithLabelSmoothing(1.5)),
		"label smoothing is NaN":                                                            loss(ops.WithLabelSmoothing(nan)),
		"logit scale is +Inf":                                                               loss(ops.WithLogitScale(inf)),
		"z-loss weight is -1":                                                               loss(ops.WithZLoss(-1)),
		"soft cap is -2":                                                                    loss(ops.WithSoftCap(-2)),
		"reduction is 3":                                                                    loss(ops.WithReduction(3)),
		"option 0 is nil":                                                                   loss(nil),
		"the LSE has shape [3]; want [2]":                                                   loss(ops.WithLSE(three)),
		"and soft cap 5":                                                                    loss(ops.WithLSE(three), ops.WithSoftCap(5)),
		"class weights node has type float64; want float32":                                 loss(ops.WithClassWeights(wide)),
		"nn.Linear: x is float32 [2 3]; l.weight wants float32 [... 4]":                     errorOf(linear.Forward(x)),
		"nn.Linear: its Weight is not a matrix":                                             errorOf(new(nn.Linear).Forward(x)),
		"nn.Embedding: ids has type float32":                                                errorOf(embedding.Forward(x)),
		`nn.NewLinear: the name "l.weight" is taken`:                                        errorOf(nn.NewLinear(params, "l", 1, 1)),
		"nn.NewEmbedding: z.weight cannot have shape [0 3]":                                 errorOf(nn.NewEmbedding(params, "z", 0, 3)),
		"parameters have type int":                                                          errorOf(nn.NewLinear(nn.NewParams(tensor.Int, 1), "l", 1, 1)),
		"ops.Cast: to is int; want float32":                                                 errorOf(ops.Cast(x, tensor.Int)),
		"ops.Cast: to is no type":                                                           errorOf(ops.Cast(x, tensor.Dtype{})),
		"ops.Cast: x has type int":                                                          errorOf(ops.Cast(ids, tensor.Float32)),
		"ops.ScaledSoftMax: scale is NaN":                                                   errorOf(ops.ScaledSoftMax(x, nan)),
		"a causal mask or a window needs scores of shape [..., queries, keys], not [3]":     errorOf(ops.ScaledSoftMax(three, 1, ops.WithCausal())),
		"exclude each other":                                                                scaled(ops.WithCausal(), ops.WithCausalBottomRight()),
		"the mask is nil":                                                                   scaled(ops.WithMask(nil)),
		"the mask is given twice":                                                           scaled(ops.WithMask(three), ops.WithMask(x)),
		"the mask has type int; want bool, uint8 or a float type":                           scaled(ops.WithMask(ids)),
		"the additive mask has type float64; want float32":                                  scaled(ops.WithAdditiveMask(wide)),
		"the mask has shape [2], which does not broadcast to [2 3]":                         scaled(ops.WithMask(unbound(g, "two", tensor.Bool, 2))),
		"the mask has shape [1 2 3], which does not broadcast":                              scaled(ops.WithMask(unbound(g, "deep", tensor.Bool, 1, 2, 3))),
		"ops.PlanOf: x is not the result of a fused softmax or loss":                        errorOf(ops.PlanOf(x)),
		"ops.ForcePlan: the node is nil":                                                    ops.ForcePlan(nil, ops.PlanOnline),
		"cannot take plan online; want one of [auto across]":                                ops.ForcePlan(must(ops.SoftMax(x, 0)), ops.PlanOnline),
		"cannot take plan Plan(9)":                                                          ops.ForcePlan(must(ops.SoftMax(x)), 9),
		"nn.LossScaler: loss is float32 [3]":                                                errorOf(nn.NewLossScaler(nn.NewAdamW(1)).Scale(three)),
		"ops.SegmentMatMul: x is float32 [2 3] and weights is float32 [5 3]":                errorOf(ops.SegmentMatMul(x, classes, ids)),
		"weights [2 3 4] is taken as [n out in]; for [n in out], leave out WithColumnMajor": segment(ops.WithColumnMajor()),
		"segments is float32 [3]; want a vector of int":                                     errorOf(ops.SegmentMatMul(x, stack, three)),
		"there are 3 segments for 2 matrices":                                               errorOf(ops.SegmentMatMul(x, stack, unbound(g, "lengths", tensor.Int, 3))),
		"there are 1 segments and 2 weight indices":                                         segment(ops.WithOffsets(), ops.WithWeightIndices(ids)),
		`the GPU back end is "sm70"`:                                                        segment(ops.WithGPUBackend("sm70")),
		"the scratch limit is 10 bytes; 2 segments need":                                    segment(ops.WithSegmentScratchLimit(10)),
		"ops.LinearCrossEntropy: x is float32 [2 3] and weight is float64 [2 3]":            errorOf(ops.LinearCrossEntropy(x, wide, ids)),
		"probabilities would be as large as the logits":                                     errorOf(ops.LinearCrossEntropy(x, classes, x)),
		"the bias has shape [3]; want [5]":                                                  linearLoss(ops.WithBias(three)),
		"WithInPlaceBackward does not apply":                                                linearLoss(ops.WithInPlaceBackward()),
		"the scratch limit is 100 bytes; 2 rows of 5 classes need":                          linearLoss(ops.WithScratchLimit(100)),
		"apply only to LinearCrossEntropy":                                                  loss(ops.WithBias(three)),
		"nn.NewMoE: top-k is 3; want from 1 to the number of experts, 2":                    errorOf(nn.NewMoE(params, "m", 4, 4, 2, 3)),
		"nn.NewMultiLoRA: base has no Weight":                                               errorOf(nn.NewMultiLoRA(params, "r", nil, 2, 2)),
		"nn.SegmentLinear: its Weight is not a stack":                                       errorOf(new(nn.SegmentLinear).Over(ids).Forward(x)),
		"nn.LinearCrossEntropyLoss: its Weight is not a matrix":                             errorOf(nn.LinearCrossEntropyLoss{}.Forward(x)),
		"nn.Sequential: layer 1 is nil":                                                     errorOf(nn.Sequential{nn.Tanh{}, nil}.Forward(x)),
	} {
		require.ErrorContains(t, err, message)
	}
}

func TestBadValuesFailWhenTheGraphRuns(t *testing.T) {
	onEach(t, []backend{plainTape, simulated, onGPU}, func(t *testing.T, b backend) {
		g := gorgonia.NewGraph()
		x := unbound(g, "x", tensor.Float32, 2, 3)
		y := must(ops.SoftMax(x))
		vm := b.start(t, g, nil)
		require.Error(t, vm.RunAll(), "nothing is bound")
		changed := valueOf(tensor.Float32, nil, 2, 3).(*tensor.Dense)
		require.NoError(t, gorgonia.Let(x, changed))
		require.NoError(t, changed.T())
		vm.Reset()
		require.ErrorContains(t, vm.RunAll(), "the value of x is float32 [3 2]; want float32 [2 3]")
		require.NoError(t, gorgonia.Let(x, valueOf(tensor.Float32, nil, 2, 3)))
		vm.Reset()
		require.NoError(t, vm.RunAll())
		require.InDeltaSlice(t, repeated(1.0/3, 6), floats(y.Value()), 1e-7)
		require.NoError(t, vm.Close())
	})
}

func TestABadLabelLeavesTheLogitsAlone(t *testing.T) {
	g, logits := gorgonia.NewGraph(), valueOf(tensor.Float32, []float64{1, 2, 3, 4}, 2, 2)
	x := leaf(g, "x", logits)
	get(gorgonia.Grad(must(ops.CrossEntropy(x, leaf(g, "y", labelsOf([]int{0, 2}, 2)), ops.WithInPlaceBackward())), x))
	require.ErrorContains(t, gorgonia.NewTapeMachine(g).RunAll(), "label 2 in row 1")
	require.Equal(t, []float64{1, 2, 3, 4}, floats(logits))
}
