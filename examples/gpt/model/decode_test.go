package model_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/gpt/model"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

func TestCachedFeaturesAreThoseOfAWholePass(t *testing.T) {
	row := func(g *gorgonia.ExprGraph, name string, values []int) *gorgonia.Node {
		return gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(1, len(values)), tensor.WithBacking(values)), gorgonia.WithName(name))
	}
	compile := func(features nn.Layer, ids *gorgonia.Node) (run func() []float32) {
		out, err := features.Forward(ids)
		require.NoError(t, err)
		vm, err := ops.Compile(ids.Graph())
		require.NoError(t, err)
		return func() []float32 {
			require.NoError(t, vm.RunAll())
			return out.Value().Data().([]float32)
		}
	}
	for _, classic := range []bool{false, true} {
		gpt, err := model.New(model.Config{Vocabulary: 31, Context: 70, Width: 16, Heads: 2, Layers: 2, Classic: classic}, tensor.Float32, 1)
		require.NoError(t, err)
		ids := make([]int, gpt.Context)
		for i := range ids {
			ids[i] = i * i % gpt.Vocabulary
		}
		want := compile(gpt.Features(tensor.Float32, nil), row(gorgonia.NewGraph(), "ids", ids))()

		g, id, position := gorgonia.NewGraph(), []int{0}, []int{0}
		features, err := gpt.CachedFeatures(tensor.Float32, row(g, "position", position))
		require.NoError(t, err)
		step := compile(features, row(g, "id", id))
		for position[0], id[0] = range ids {
			require.InDeltaSlice(t, want[position[0]*gpt.Width:][:gpt.Width], step(), 1e-5)
		}
	}
}
