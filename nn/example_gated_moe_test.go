package nn_test

import (
	"fmt"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// Each of six tokens takes two of four experts, and the shared one. The last token is padding, and is not counted.
func ExampleGatedMoE() {
	params := nn.NewParams(tensor.Float32, 1)
	moe := must(nn.NewGatedMoE(params, "mlp", nn.GatedMoEConfig{Width: 8, Hidden: 16, Experts: 4, TopK: 2, Renormalize: true, SharedHidden: 32}))
	for _, p := range params.All() {
		fmt.Println(p.Name(), p.Value().Shape())
	}

	g := gorgonia.NewGraph()
	x := must(must(nn.NewEmbedding(params, "embed", 6, 8)).Forward(ids(g, "tokens", 0, 1, 2, 3, 4, 5)))
	padding := gorgonia.NodeFromAny(g, tensor.New(tensor.WithBacking([]bool{false, false, false, false, false, true})), gorgonia.WithName("padding"))
	parts := must(moe.ForwardParts(x, padding))
	var load gorgonia.Value
	gorgonia.Read(parts.Load, &load)
	vm := must(ops.NewMachine(g))
	check(vm.RunAll())
	fmt.Printf("%v, load %v, balance %.2f, z %.2f\n", parts.Output.Shape(), load.Data(), parts.BalanceLoss.Value().Data(), parts.ZLoss.Value().Data())
	check(vm.Close())
	// Output:
	// mlp.gate.weight (4, 8)
	// mlp.experts.gate_up_proj (4, 32, 8)
	// mlp.experts.down_proj (4, 8, 16)
	// mlp.shared_expert.gate_proj.weight (32, 8)
	// mlp.shared_expert.up_proj.weight (32, 8)
	// mlp.shared_expert.down_proj.weight (8, 32)
	// (6, 8), load [1 2 3 4], balance 1.06, z 2.20
}
