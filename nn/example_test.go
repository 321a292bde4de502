package nn_test

import (
	"fmt"
	"log"
	"os"
	"path/filepath"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func ids(g *gorgonia.ExprGraph, name string, values ...int) *gorgonia.Node {
	return gorgonia.NodeFromAny(g, tensor.New(tensor.WithBacking(values)), gorgonia.WithName(name))
}

// A model learns which of three words follows which, and then answers on a graph of another batch size.
func Example() {
	params := nn.NewParams(tensor.Float32, 1)
	model := nn.Sequential{
		must(nn.NewEmbedding(params, "embed", 3, 8)),
		nn.Tanh{},
		must(nn.NewLinear(params, "output", 8, 3)),
	}

	g := gorgonia.NewGraph()
	loss := must(nn.Sequential{model, nn.CrossEntropyLoss{Labels: ids(g, "next", 1, 2, 0)}}.Forward(ids(g, "words", 0, 1, 2)))
	weights := params.Nodes(g)
	must(gorgonia.Grad(loss, weights...))
	vm, solver := gorgonia.NewTapeMachine(g), nn.NewAdamW(0.1)
	for range 100 {
		check(vm.RunAll())
		check(solver.Step(gorgonia.NodesToValueGrads(weights)))
		vm.Reset()
	}

	next := must(nn.Sequential{model, nn.SoftMax{}}.Forward(ids(gorgonia.NewGraph(), "words", 1, 2)))
	check(gorgonia.NewTapeMachine(next.Graph()).RunAll())
	fmt.Printf("%.2f\n", next.Value().Data())
	// Output: [0.00 0.00 1.00 1.00 0.00 0.00]
}

func ExampleLinear() {
	layer := must(nn.NewLinear(nn.NewParams(tensor.Float32, 1), "projection", 16, 4))
	x := gorgonia.NewTensor(gorgonia.NewGraph(), tensor.Float32, 3, gorgonia.WithShape(2, 5, 16), gorgonia.WithName("x"))
	fmt.Println(layer.Weight.Name(), layer.Weight.Value().Shape(), must(layer.Forward(x)).Shape())
	// Output: projection.weight (4, 16) (2, 5, 4)
}

func ExampleEmbedding() {
	layer := must(nn.NewEmbedding(nn.NewParams(tensor.Float32, 1), "words", 3, 2))
	copy(layer.Weight.Value().Float32s(), []float32{0, 1, 10, 11, 20, 21})
	y := must(layer.Forward(ids(gorgonia.NewGraph(), "ids", 2, 0)))
	check(gorgonia.NewTapeMachine(y.Graph()).RunAll())
	fmt.Println(y.Value().Data())
	// Output: [20 21 0 1]
}

// The weights stay float32, and the layers after the cast compute on float16.
func ExampleLossScaler() {
	params, g := nn.NewParams(tensor.Float32, 1), gorgonia.NewGraph()
	loss := must(nn.Sequential{
		must(nn.NewEmbedding(params, "embed", 3, 8)),
		nn.Cast{To: half.Float16},
		must(nn.NewLinear(params, "output", 8, 3)),
		nn.CrossEntropyLoss{Labels: ids(g, "next", 1, 2, 0)},
	}.Forward(ids(g, "words", 0, 1, 2)))
	var value gorgonia.Value
	gorgonia.Read(loss, &value)

	solver, weights := nn.NewLossScaler(nn.NewAdamW(0.1)), params.Nodes(g)
	must(gorgonia.Grad(must(solver.Scale(loss)), weights...))
	vm := must(half.NewTapeMachine(g))
	for range 100 {
		check(vm.RunAll())
		check(solver.Step(gorgonia.NodesToValueGrads(weights)))
		vm.Reset()
	}
	fmt.Printf("%.2f\n", value.Data())
	// Output: 0.00
}

// One step is made of a batch with one kept token and a batch with three. Each token counts alike.
func ExampleAccumulator() {
	const padding = -100
	params, g := nn.NewParams(tensor.Float32, 1), gorgonia.NewGraph()
	logits := must(nn.NewEmbedding(params, "logits", 1, 2))
	logits.Weight.Value().Zero()
	labels := ids(g, "labels", 0, 0, 0)
	loss := must(nn.Sequential{logits, nn.CrossEntropyLoss{Labels: labels}}.Forward(ids(g, "words", 0, 0, 0)))
	must(gorgonia.Grad(loss, params.Nodes(g)...))
	vm, model := gorgonia.NewTapeMachine(g), gorgonia.NodesToValueGrads(params.Nodes(g))

	accumulator := nn.NewAccumulator(gorgonia.NewVanillaSolver(gorgonia.WithLearnRate(1)))
	for _, batch := range []struct {
		labels []int
		kept   float64
	}{{[]int{0, padding, padding}, 1}, {[]int{1, 1, 1}, 3}} {
		check(gorgonia.Let(labels, tensor.New(tensor.WithBacking(batch.labels))))
		check(vm.RunAll())
		check(accumulator.Add(model, batch.kept))
		vm.Reset()
	}
	check(accumulator.Flush(model))
	fmt.Printf("%.2f\n", logits.Weight.Value().Data())
	// Output: [-0.25 0.25]
}

func ExampleMoE() {
	layer := must(nn.NewMoE(nn.NewParams(tensor.Float32, 1), "moe", 16, 32, 4, 2))
	x := gorgonia.NewTensor(gorgonia.NewGraph(), tensor.Float32, 3, gorgonia.WithShape(2, 5, 16), gorgonia.WithName("x"))
	parts := must(layer.ForwardParts(x))
	fmt.Println(parts.Output.Shape(), parts.BalanceLoss.Shape(), parts.Load.Shape())
	// Output: (2, 5, 16) () (4)
}

// Three rows take adapter 2, and the next two take adapter 0.
func ExampleMultiLoRA() {
	params, g := nn.NewParams(tensor.Float32, 1), gorgonia.NewGraph()
	layer := must(nn.NewMultiLoRA(params, "lora", must(nn.NewLinear(params, "base", 16, 8)), 3, 4))
	x := gorgonia.NewMatrix(g, tensor.Float32, gorgonia.WithShape(5, 16), gorgonia.WithName("x"))
	y := must(layer.Over(ids(g, "lengths", 3, 2), ops.WithWeightIndices(ids(g, "adapters", 2, 0))).Forward(x))
	fmt.Println(y.Shape(), layer.Down.Weight.Value().Shape())
	// Output: (5, 8) (3, 16, 4)
}

func ExampleResidual() {
	params := nn.NewParams(tensor.Float32, 1)
	attention := nn.AttentionConfig{Width: 32, Heads: 4, KeyHeads: 2, Position: nn.Rotary{}, Options: []ops.MaskOption{ops.WithCausal()}}
	block := nn.Sequential{
		nn.Residual{must(nn.NewRMSNorm(params, "norm1", 32)), must(nn.NewSelfAttention(params, "attention", attention))},
		nn.Residual{must(nn.NewRMSNorm(params, "norm2", 32)), must(nn.NewSwiGLU(params, "swiglu", 32, 96))},
	}
	x := gorgonia.NewTensor(gorgonia.NewGraph(), tensor.Float32, 3, gorgonia.WithShape(8, 100, 32), gorgonia.WithName("x"))
	fmt.Println(must(block.Forward(x)).Shape(), len(params.All()))
	// Output: (8, 100, 32) 9
}

func ExampleCheckpoint() {
	folder := must(os.MkdirTemp("", "example"))
	defer func() { check(os.RemoveAll(folder)) }()
	path := filepath.Join(folder, "run.safetensors")
	newRun := func(seed uint64) (*nn.Checkpoint, *nn.Linear) {
		run := &nn.Checkpoint{Params: nn.NewParams(tensor.Float32, seed), Solver: nn.NewAdamW(1e-3)}
		return run, must(nn.NewLinear(run.Params, "line", 4, 2))
	}

	run, saved := newRun(1)
	run.Step = 100
	check(run.Save(path))

	resumed, loaded := newRun(2)
	check(resumed.Load(path))
	fmt.Println(resumed.Step, loaded.Weight.Value().Eq(saved.Weight.Value()))
	// Output: 100 true
}

// Each op has a layer of its name, which takes the op's other arguments as fields.
func ExampleSequential() {
	g := gorgonia.NewGraph()
	x := gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(1, 3), tensor.WithBacking([]float32{-1, 1, 2})), gorgonia.WithName("x"))
	y := must(nn.Sequential{nn.ReLU{}, nn.Square{}, nn.Scale{Factor: 0.25}, nn.SparseMax{}}.Forward(x))
	check(must(ops.Compile(g)).RunAll())
	fmt.Println(y.Value().Data())
	// Output: [0 0.125 0.875]
}

func ExampleParams_Remove() {
	params := nn.NewParams(tensor.Float32, 1)
	layer := must(nn.NewLinear(params, "line", 2, 2))
	check(params.Remove(layer.Bias))
	layer.Bias = nil
	for _, p := range params.All() {
		fmt.Println(p.Name(), must(p.Fetch()).Shape())
	}
	// Output: line.weight (2, 2)
}
