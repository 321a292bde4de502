package ops_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/fuse"
	"github.com/fusegrad/fusegrad/ops/half"
)

func unboundInput(g *gorgonia.ExprGraph, name string, dt tensor.Dtype, shape ...int) *node {
	return gorgonia.NewTensor(g, dt, len(shape), gorgonia.WithShape(shape...), gorgonia.WithName(name))
}

func TestSizesThatOverflow(t *testing.T) {
	g := gorgonia.NewGraph()
	x := unboundInput(g, "x", tensor.Float32, 1<<32, 1<<32)
	_, err := ops.SoftMax(x)
	require.ErrorContains(t, err, "ops.SoftMax: x: shape [4294967296 4294967296] is too large")
	table := get(nn.NewEmbedding(nn.NewParams(tensor.Float32, 1), "table", 1, 1<<10))
	_, err = table.Forward(unboundInput(g, "ids", tensor.Int, 1<<44))
	require.ErrorContains(t, err, "nn.Embedding: the result's shape")
	_, err = ops.Rotary(unboundInput(g, "long", tensor.Float32, 1<<40, 16), 10000, 0)
	require.ErrorContains(t, err, "too large for memory")

	must(gorgonia.Neg(x))
	_, err = ops.NewMachine(g)
	require.ErrorContains(t, err, "too large")
	require.ErrorContains(t, fuse.NewTapeMachine(g).RunAll(), "too large")
}

// The operands take 16 MiB each, and the product 64 TiB.
func TestResultsTooLargeForMemory(t *testing.T) {
	const n = 1 << 22
	column, stack := valueOf(tensor.Float32, nil, n, 1), valueOf(tensor.Float32, nil, 1, 1, n)
	fused := func() *gorgonia.ExprGraph {
		g := gorgonia.NewGraph()
		must(ops.SegmentMatMul(leaf(g, "x", column), leaf(g, "w", stack), leaf(g, "segments", labelsOf([]int{n}, 1))))
		return g
	}
	require.ErrorContains(t, gorgonia.NewTapeMachine(fused()).RunAll(), "too large for memory")
	require.ErrorContains(t, gorgonia.NewLispMachine(fused(), gorgonia.ExecuteFwdOnly()).RunAll(), "too large for memory")

	native := gorgonia.NewGraph()
	must(gorgonia.Mul(leaf(native, "x", column), leaf(native, "w", valueOf(tensor.Float32, nil, 1, n))))
	for _, g := range []*gorgonia.ExprGraph{fused(), native} {
		_, err := ops.NewMachine(g)
		require.ErrorContains(t, err, "too large for memory")
		_, err = half.NewTapeMachine(g)
		require.ErrorContains(t, err, "too large for memory")
		require.ErrorContains(t, fuse.NewTapeMachine(g).RunAll(), "too large for memory")
	}
}

func TestNilLayersAndScalarsThatAreNotFinite(t *testing.T) {
	g, params := gorgonia.NewGraph(), nn.NewParams(tensor.Float32, 1)
	x, segments := unboundInput(g, "x", tensor.Float32, 2, 2), unboundInput(g, "segments", tensor.Int, 1)
	lora := func(name string, scale float64) nn.Layer {
		l := get(nn.NewMultiLoRA(params, name, get(nn.NewLinear(params, name, 2, 2)), 1, 1))
		l.Scale = scale
		return l.Over(segments)
	}
	for want, layer := range map[string]nn.Layer{
		"nn.Func: the function is nil":  nn.Func(nil),
		"nn.Sequential: layer 0 is nil": nn.Sequential{nil},
		"nn.Sequential: layer 1 is nil": nn.Residual{nn.Tanh{}, (*nn.GELU)(nil)},
		"layer 0 gave neither":          nn.Sequential{nn.Func(func(*node) (*node, error) { return nil, nil })},
		"nn.Linear: its Weight is not":  (*nn.Embedding)(nil).Tied(),
		"nn.MultiLoRA: Scale is NaN":    lora("a", nan),
		"nn.MultiLoRA: Scale is -Inf":   lora("b", -inf),
		"ops.Dropout: rate is NaN":      nn.Dropout{Rate: nan},
		"ops.Rotary: base is NaN":       nn.Rotary{Base: nan},
		"ScaledSoftMax: scale is +Inf":  nn.ScaledSoftMax{Scale: inf},
		"ops.RMSNorm: epsilon is NaN":   &nn.RMSNorm{Weight: get(nn.NewRMSNorm(params, "norm", 2)).Weight, Epsilon: nan},
	} {
		_, err := layer.Forward(x)
		require.ErrorContains(t, err, want)
	}
}
