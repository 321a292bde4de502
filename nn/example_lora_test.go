package nn_test

import (
	"fmt"
	"log"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

func ExampleLoRA() {
	frozen, trained := nn.NewParams(tensor.Float32, 1), nn.NewParams(tensor.Float32, 2)
	base, err := nn.NewLinearWithoutBias(frozen, "projection", 512, 256)
	if err != nil {
		log.Fatal(err)
	}
	layer, err := nn.NewLoRA(trained, "projection", base, 4)
	if err != nil {
		log.Fatal(err)
	}
	g := gorgonia.NewGraph()
	gorgonia.Must(layer.Forward(gorgonia.NewMatrix(g, tensor.Float32, gorgonia.WithShape(8, 512))))
	for _, weight := range trained.Nodes(g) { // the ones to give gorgonia.Grad
		fmt.Println(weight.Name(), weight.Shape())
	}
	// Output:
	// projection.lora_A.weight (4, 512)
	// projection.lora_B.weight (256, 4)
}

func ExampleSelfAttention_With() {
	attention, err := nn.NewSelfAttention(nn.NewParams(tensor.Float32, 1), "attention", nn.AttentionConfig{
		Width: 32, Heads: 4, HeadSize: 16, Norms: true, Position: nn.Rotary{}, Options: []ops.MaskOption{ops.WithCausal()},
	})
	if err != nil {
		log.Fatal(err)
	}
	g := gorgonia.NewGraph()
	x := gorgonia.NewTensor(g, tensor.Float32, 3, gorgonia.WithShape(2, 10, 32), gorgonia.WithName("x"))
	documents := gorgonia.NewMatrix(g, tensor.Int, gorgonia.WithShape(2, 10), gorgonia.WithName("documents"))
	packed := attention.With(nn.AttentionCall{
		Positions: gorgonia.Must(ops.DocumentPositions(documents)), Options: []ops.MaskOption{ops.WithDocuments(documents)},
	})
	fmt.Println(gorgonia.Must(packed.Forward(x)).Shape())
	// Output: (2, 10, 32)
}

// A layer of your own keeps its weights with the others, so that solvers and checkpoints find them.
func ExampleParams_Add() {
	params := nn.NewParams(tensor.Float32, 1)
	sinks, err := params.Add("attention.sinks", tensor.New(tensor.WithBacking(make([]float32, 8))))
	if err != nil {
		log.Fatal(err)
	}
	g := gorgonia.NewGraph()
	fmt.Println(gorgonia.Must(sinks.Node(g)).Shape(), params.Nodes(g)[0].Name())
	// Output: (8) attention.sinks
}

// A gated block may be made of any layers, here with an adapter on its last.
func ExampleGLU() {
	params := nn.NewParams(tensor.Float32, 1)
	down := must(nn.NewLinearWithoutBias(params, "down", 32, 8))
	block := nn.GLU{
		Gate: must(nn.NewLinearWithoutBias(params, "gate", 8, 32)), Up: must(nn.NewLinearWithoutBias(params, "up", 8, 32)),
		Activation: ops.GeGLUTanh, Down: must(nn.NewLoRA(params, "down", down, 2)),
	}
	fmt.Println(must(block.Forward(gorgonia.NewMatrix(gorgonia.NewGraph(), tensor.Float32, gorgonia.WithShape(5, 8)))).Shape())
	// Output: (5, 8)
}
