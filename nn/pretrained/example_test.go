package pretrained_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

// tinyModel stands in for pretrained.Load(ctx, "HuggingFaceTB/SmolLM2-135M-Instruct").
func tinyModel() *pretrained.Model {
	return must(pretrained.Load(context.Background(), "testdata/tiny", pretrained.WithRandomWeights(1)))
}

func row(g *gorgonia.ExprGraph, name string, ids ...int) *gorgonia.Node {
	return gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(1, len(ids)), tensor.WithBacking(ids)), gorgonia.WithName(name))
}

// This trains a LoRA adapter on one row that packs two documents, and saves it for peft.
func Example() {
	model := tinyModel()
	adapter := must(model.NewAdapter(pretrained.AdapterConfig{Rank: 4, Alpha: 8}))

	g := gorgonia.NewGraph()
	ids := row(g, "ids", 5, 6, 7, 8, 9)
	targets := row(g, "targets", 6, 7, -100, 9, -100)
	documents := row(g, "documents", 0, 0, 0, 1, 1)
	loss := must(model.Loss(ids, targets, pretrained.WithAdapter(adapter), pretrained.WithDocuments(documents)))
	weights := adapter.Params().Nodes(g)
	must(gorgonia.Grad(loss, weights...))

	vm, solver := must(ops.Compile(g)), nn.NewAdamW(0.01)
	for step := range 41 {
		if err := vm.Train(solver, gorgonia.NodesToValueGrads(weights)); err != nil {
			log.Fatal(err)
		}
		if step%40 == 0 {
			fmt.Printf("%.1f\n", loss.Value().Data())
		}
	}

	folder := must(os.MkdirTemp("", "adapter"))
	if err := adapter.Save(folder); err != nil {
		log.Fatal(err)
	}
	fmt.Println(must(model.LoadAdapter(context.Background(), folder)).Params().All()[0].Name())
	_ = os.RemoveAll(folder)
	// Output:
	// 5.7
	// 0.6
	// base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight
}

func ExampleModel_Logits() {
	model := tinyModel()
	logits := must(model.Logits(row(gorgonia.NewGraph(), "ids", 5, 6, 7)))
	fmt.Println(model.Config().Family, logits.Shape())
	// Output: llama (1, 3, 50)
}

func ExampleModel_Merge() {
	model := tinyModel()
	adapter := must(model.NewAdapter(pretrained.AdapterConfig{Targets: []string{"q_proj", "v_proj"}}))
	// Train the adapter, and then:
	if err := model.Merge(adapter); err != nil {
		log.Fatal(err)
	}
	folder := must(os.MkdirTemp("", "merged"))
	if err := model.Save(folder); err != nil {
		log.Fatal(err)
	}
	for _, file := range must(os.ReadDir(folder)) {
		fmt.Println(file.Name())
	}
	_ = os.RemoveAll(folder)
	// Output:
	// config.json
	// model.safetensors
}

// This is the loss of distillation, with neither model's logits in memory.
func ExampleModel_Hidden() {
	ids := row(gorgonia.NewGraph(), "ids", 5, 6, 7)
	teacher, teacherOutput, err := tinyModel().Hidden(ids)
	if err != nil {
		log.Fatal(err)
	}
	student, output, err := tinyModel().Hidden(ids)
	if err != nil {
		log.Fatal(err)
	}
	loss := must(nn.LinearDivergenceLoss{Output: output, TeacherOutput: teacherOutput, Teacher: teacher}.Forward(student))
	if err := must(ops.Compile(ids.Graph())).RunAll(); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%.3f\n", loss.Value().Data()) // the two are alike
	// Output: 0.000
}

// Weights in bfloat16 take half the memory, and the computing may still be in float32. This gives each token's own loss.
func ExampleModel_Loss() {
	model := must(pretrained.Load(context.Background(), "testdata/tiny", pretrained.WithRandomWeights(1), pretrained.WithDtype(half.BFloat16)))
	g := gorgonia.NewGraph()
	losses := must(model.Loss(row(g, "ids", 5, 6, 7), row(g, "targets", 6, 7, -100),
		pretrained.WithComputeDtype(tensor.Float32), pretrained.WithLossOptions(ops.WithReduction(ops.ReduceNone))))
	if err := must(ops.Compile(g)).RunAll(); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%.1f\n", losses.Value().Data())
	// Output: [4.8 6.4 0.0]
}

func ExampleAdapter_Layers() {
	adapter := must(tinyModel().NewAdapter(pretrained.AdapterConfig{Targets: []string{"layers.0.mlp.up_proj"}}))
	for name := range adapter.Layers() {
		fmt.Println(name)
	}
	// Output: model.layers.0.mlp.up_proj
}
