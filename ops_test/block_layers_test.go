package ops_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// outputOf runs a layer, which may need the graph, on x.
func outputOf(t *testing.T, x gorgonia.Value, layer func(g *gorgonia.ExprGraph) nn.Layer) []float64 {
	t.Helper()
	g := gorgonia.NewGraph()
	y := must(layer(g).Forward(leaf(g, "x", x)))
	require.NoError(t, planned.start(t, g, nil).RunAll())
	return floats(y.Value())
}

func inAnyGraph(layer nn.Layer) func(*gorgonia.ExprGraph) nn.Layer {
	return func(*gorgonia.ExprGraph) nn.Layer { return layer }
}

func TestOneSelfAttentionServesPackedAndPlainGraphs(t *testing.T) {
	params := nn.NewParams(tensor.Float64, 1)
	layer := get(nn.NewSelfAttention(params, "a", nn.AttentionConfig{
		Width: 5, Heads: 4, KeyHeads: 2, HeadSize: 6, Norms: true, Biases: nn.QueryProjection | nn.ValueProjection,
		Position: nn.RotaryAt{Frequencies: []float64{1, 0.3}}, Options: []ops.MaskOption{ops.WithCausal()},
	}))
	var shapes []string
	for _, p := range params.All() {
		shapes = append(shapes, fmt.Sprint(p.Name(), []int(p.Value().Shape())))
	}
	require.Equal(t, []string{
		"a.query.weight[24 5]", "a.query.bias[24]", "a.key.weight[12 5]", "a.value.weight[12 5]", "a.value.bias[12]", "a.output.weight[5 24]",
		"a.query_norm.weight[6]", "a.key_norm.weight[6]",
	}, shapes)

	x := normals(seeded(1), 7*5, 1)
	packed := outputOf(t, valueOf(tensor.Float64, x, 1, 7, 5), func(g *gorgonia.ExprGraph) nn.Layer {
		ids := leaf(g, "ids", labelsOf([]int{0, 0, 0, 1, 1, 1, 1}, 1, 7))
		return layer.With(nn.AttentionCall{Positions: must(ops.DocumentPositions(ids)), Options: []ops.MaskOption{ops.WithDocuments(ids)}})
	})
	first, second := outputOf(t, valueOf(tensor.Float64, x[:15], 1, 3, 5), inAnyGraph(layer)), outputOf(t, valueOf(tensor.Float64, x[15:], 1, 4, 5), inAnyGraph(layer))
	requireNear(t, "the packed row", tensor.Float64, packed, append(first, second...), 0)
}

func TestLoRAAndItsMergeGiveTheFormula(t *testing.T) {
	const in, out, rank, scale = 5, 7, 2, 1.5
	for i, dt := range []tensor.Dtype{tensor.Float32, tensor.Float32, half.BFloat16} {
		r, params, shape := seeded(i), nn.NewParams(tensor.Float32, 1), [][]int{{out, in}, {in, out}}[i%2]
		base := &nn.Linear{Weight: get(params.Add("w", randomValue(r, dt, 1, shape...).(*tensor.Dense))), Transposed: i == 1}
		layer, x := get(nn.NewLoRA(params, "l", base, rank)), randomValue(r, tensor.Float32, 1, 3, in)
		want := outputOf(t, x, inAnyGraph(base))
		require.Equal(t, want, outputOf(t, x, inAnyGraph(layer)), "a new adapter changes nothing")

		layer.Scale = scale
		copy(layer.Up.Weight.Value().Data().([]float32), randomValue(r, tensor.Float32, 1, out, rank).Data().([]float32))
		narrow := product(3, rank, in, floats(x), in, 1, floats(layer.Down.Weight.Value()), 1, in)
		addScaledTo(want, product(3, out, rank, narrow, rank, 1, floats(layer.Up.Weight.Value()), 1, rank), scale)
		requireNear(t, "the layer", tensor.Float32, outputOf(t, x, inAnyGraph(layer)), want, 0)
		require.NoError(t, layer.Merge())
		requireNear(t, "the merged base", dt, outputOf(t, x, inAnyGraph(base)), want, 0)
	}
}

// In bfloat16, 1 + 2⁻¹⁰ is 1.
func TestAnOffsetKeepsASmallWeight(t *testing.T) {
	weight := get(nn.NewParams(tensor.Float32, 1).Add("w", valueOf(half.BFloat16, []float64{0x1p-10, -0.5}, 2).(*tensor.Dense)))
	got := outputOf(t, valueOf(tensor.Float32, []float64{2, 2}, 1, 2), inAnyGraph(&nn.RMSNorm{Weight: weight, Offset: 1}))
	require.Equal(t, []float64{1 + 0x1p-10, 0.5}, got)
}

func TestBlockLayersNameBadInput(t *testing.T) {
	g, params := gorgonia.NewGraph(), nn.NewParams(tensor.Float32, 1)
	x, base := unbound(g, "x", tensor.Float32, 1, 2, 4), get(nn.NewLinearWithoutBias(params, "base", 4, 3))
	attention := get(nn.NewSelfAttention(params, "a", nn.AttentionConfig{Width: 4, Heads: 2}))
	for message, err := range map[string]error{
		"nn.SelfAttention: the call has Positions":                    errorOf(attention.With(nn.AttentionCall{Positions: x}).Forward(x)),
		"nn.NewSelfAttention: 2 heads cannot have a HeadSize of -1":   errorOf(nn.NewSelfAttention(params, "b", nn.AttentionConfig{Width: 4, Heads: 2, HeadSize: -1})),
		"nn.NewLoRA: l.lora_A.weight cannot have shape [0 4]":         errorOf(nn.NewLoRA(params, "l", base, 0)),
		"nn.LoRA: its Base maps 4 to 3, but Down maps 4 to 3":         errorOf((&nn.LoRA{Base: base, Down: base, Up: base}).Forward(x)),
		"nn.LoRA.Merge: one of Base, Down and Up has no Weight":       new(nn.LoRA).Merge(),
		"nn.GLU: one of Gate, Up, Down and Activation is nil":         errorOf(nn.GLU{}.Forward(x)),
		"nn.RotaryAt: it has no Frequencies":                          errorOf(nn.RotaryAt{}.Forward(x)),
		`nn.Params.Add: the name "base.weight" is taken`:              errorOf(params.Add("base.weight", base.Weight.Value())),
		"nn.Params.Add: ids has type int; want float32, float64, hal": errorOf(params.Add("ids", labelsOf([]int{1, 2}, 2).(*tensor.Dense))),
	} {
		require.ErrorContains(t, err, message)
	}
}
