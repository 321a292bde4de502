package nn_test

import (
	"fmt"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// A layer that is given one token a run ends with what it gives the last token of the whole sequence.
func ExampleCached() {
	params, words := nn.NewParams(tensor.Float32, 1), []int{2, 0, 1}
	embed := must(nn.NewEmbedding(params, "embed", 3, 4))
	attention := must(nn.NewSelfAttention(params, "attention", nn.AttentionConfig{
		Width: 4, Heads: 2, Position: nn.Rotary{}, Options: []ops.MaskOption{ops.WithCausal()},
	}))
	row := func(g *gorgonia.ExprGraph, name string, values []int) *gorgonia.Node {
		return must(ops.Reshape(ids(g, name, values...), []int{1, -1}))
	}

	whole := must(nn.Sequential{embed, attention}.Forward(row(gorgonia.NewGraph(), "words", words)))
	check(must(ops.Compile(whole.Graph())).RunAll())
	fmt.Printf("%.3f\n", whole.Value().Data().([]float32)[8:])

	g, word, position := gorgonia.NewGraph(), []int{0}, []int{0}
	cached := nn.Cached{Layer: attention, Cache: must(ops.NewKVCache(tensor.Float32, 1, 2, 2)), Places: ops.Places{Positions: row(g, "position", position)}}
	last := must(nn.Sequential{embed, cached}.Forward(row(g, "word", word)))
	vm := must(ops.Compile(g))
	for position[0], word[0] = range words {
		check(vm.RunAll())
	}
	fmt.Printf("%.3f\n", last.Value().Data())
	// Output:
	// [0.365 -0.191 0.411 0.091]
	// [0.365 -0.191 0.411 0.091]
}

func ExampleSample() {
	g := gorgonia.NewGraph()
	logits := gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(2, 3), tensor.WithBacking([]float32{1, 3, 2, 5, 0, 4})))
	drawn := must(nn.Sample{Seeds: ids(g, "seeds", 1, 2), Sampling: ops.Sampling{TopK: ids(g, "top-k", 1, 1)}}.Forward(logits))
	check(must(ops.Compile(g)).RunAll())
	fmt.Println(drawn.Value().Data())
	// Output: [1 0]
}
