package modeltest

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// Batch is rows of tokens, each with its target.
type Batch struct{ IDs, Targets [][]int }

// RandomBatch has the tokens 0 and EndToken, which some models take for padding, and a target that is ignored.
func RandomBatch(rows, length int) (b Batch) {
	random := rand.New(rand.NewPCG(uint64(rows), uint64(length)))
	for range rows {
		text := make([]int, length+1)
		for i := range text {
			text[i] = random.IntN(Vocabulary)
		}
		text[1], text[2] = 0, EndToken
		b.IDs, b.Targets = append(b.IDs, text[:length]), append(b.Targets, slices.Clone(text[1:]))
	}
	b.Targets[0][length/2] = -100
	return b
}

// Input adds rows of integers to a graph.
func Input(g *gorgonia.ExprGraph, name string, rows [][]int) *gorgonia.Node {
	return gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(len(rows), len(rows[0])), tensor.WithBacking(slices.Concat(rows...))), gorgonia.WithName(name))
}

// Load loads a model that must be sound.
func Load(tb testing.TB, source string, opts ...pretrained.Option) *pretrained.Model {
	tb.Helper()
	model, err := pretrained.Load(tb.Context(), source, opts...)
	require.NoError(tb, err)
	return model
}

// Floats copies a value of any floating-point type.
func Floats(tb testing.TB, v gorgonia.Value) []float64 {
	tb.Helper()
	wide, err := half.Convert(v, tensor.Float64)
	require.NoError(tb, err)
	if one, isScalar := wide.Data().(float64); isScalar {
		return []float64{one}
	}
	return slices.Clone(wide.Data().([]float64))
}

// Evaluate compiles the graph of n, and returns its value.
func Evaluate(tb testing.TB, n *gorgonia.Node) []float64 {
	tb.Helper()
	vm, err := ops.Compile(n.Graph())
	require.NoError(tb, err)
	defer func() { require.NoError(tb, vm.Close()) }()
	require.NoError(tb, vm.RunAll())
	return Floats(tb, n.Value())
}

// Logits runs a model on some rows.
func Logits(tb testing.TB, model *pretrained.Model, ids [][]int, opts ...pretrained.ForwardOption) []float64 {
	tb.Helper()
	logits, err := model.Logits(Input(gorgonia.NewGraph(), "ids", ids), opts...)
	require.NoError(tb, err)
	return Evaluate(tb, logits)
}

// Loss adds the model's loss on b to g.
func (b Batch) Loss(tb testing.TB, g *gorgonia.ExprGraph, model *pretrained.Model, opts ...pretrained.ForwardOption) *gorgonia.Node {
	tb.Helper()
	loss, err := model.Loss(Input(g, "ids", b.IDs), Input(g, "targets", b.Targets), opts...)
	require.NoError(tb, err)
	return loss
}

// Gradients returns the value of a loss, and its gradient for each of params by name.
func Gradients(tb testing.TB, loss *gorgonia.Node, params *nn.Params) (float64, map[string][]float64) {
	tb.Helper()
	weights := params.Nodes(loss.Graph())
	require.Len(tb, weights, len(params.All()))
	grads, err := gorgonia.Grad(loss, weights...)
	require.NoError(tb, err)
	value, byName := Evaluate(tb, loss)[0], map[string][]float64{}
	for i, weight := range weights {
		byName[weight.Name()] = Floats(tb, grads[i].Value())
	}
	return value, byName
}

// Train takes steps of AdamW on params, and returns the loss before each.
func Train(tb testing.TB, loss *gorgonia.Node, params *nn.Params, rate float64, steps int) (losses []float64) {
	tb.Helper()
	weights := params.Nodes(loss.Graph())
	_, err := gorgonia.Grad(loss, weights...)
	require.NoError(tb, err)
	vm, err := ops.Compile(loss.Graph())
	require.NoError(tb, err)
	defer func() { require.NoError(tb, vm.Close()) }()
	solver := nn.NewAdamW(rate)
	for range steps {
		require.NoError(tb, vm.RunAll())
		losses = append(losses, Floats(tb, loss.Value())[0])
		require.NoError(tb, solver.Step(gorgonia.NodesToValueGrads(weights)))
	}
	return losses
}

// Distance is the largest difference, as a share of the largest magnitude in want. It is NaN if either has a NaN.
func Distance(want, got []float64) float64 {
	if len(want) != len(got) {
		return math.Inf(1)
	}
	largest, difference := math.SmallestNonzeroFloat32, 0.0
	for i := range want {
		largest, difference = max(largest, math.Abs(want[i])), max(difference, math.Abs(want[i]-got[i]))
	}
	return difference / largest
}

// Near requires a [Distance] of at most some share.
func Near(tb testing.TB, want, got []float64, share float64, what string) {
	tb.Helper()
	distance := Distance(want, got)
	require.True(tb, distance <= share, "%s is off by %g of the largest; want at most %g", what, distance, share)
}
