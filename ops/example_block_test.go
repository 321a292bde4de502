package ops_test

import (
	"fmt"
	"log"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
)

// beside makes another input in the graph of x.
func beside(x *gorgonia.Node, name string, shape tensor.Shape, values ...float32) *gorgonia.Node {
	return gorgonia.NodeFromAny(x.Graph(), tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values)), gorgonia.WithName(name))
}

func ExampleAttention() {
	// One head of two positions. The first sees only itself, and the second both alike.
	qk := gorgonia.Must(ops.Reshape(matrix(1, 1, 1, 1), tensor.Shape{1, 1, 2, 2}))
	v := beside(qk, "v", qk.Shape(), 0, 2, 10, 4)
	show(gorgonia.Must(ops.Attention(qk, qk, v, ops.WithCausal())))
	// Output: (1, 1, 2, 2) [0.000 2.000 5.000 3.000]
}

func ExampleRMSNorm() {
	x := matrix(3, 3, -1, 7)
	show(gorgonia.Must(ops.RMSNorm(x, beside(x, "gain", tensor.Shape{2}, 1, 10), 1e-5)))
	// Output: (2, 2) [1.000 10.000 -0.200 14.000]
}

func ExampleLayerNorm() {
	x := matrix(3, 3, -1, 7)
	show(gorgonia.Must(ops.LayerNorm(x, beside(x, "gain", tensor.Shape{2}, 1, 10), nil, 1e-5)))
	// Output: (2, 2) [0.000 0.000 -1.000 10.000]
}

func ExampleGELU() {
	show(gorgonia.Must(ops.GELU(matrix(-1, 0, 1, 5))))
	// Output: (2, 2) [-0.159 0.000 0.841 5.000]
}

func ExampleSwiGLU() {
	gate := matrix(-1, 0, 1, 20)
	show(gorgonia.Must(ops.SwiGLU(gate, beside(gate, "up", gate.Shape(), 2, 2, 2, 2))))
	// Output: (2, 2) [-0.538 0.000 1.462 40.000]
}

func ExampleAdd() {
	x := matrix(-1, 0, 1, 5)
	show(gorgonia.Must(ops.Add(x, gorgonia.Must(ops.GELU(x)))))
	// Output: (2, 2) [-1.159 0.000 1.841 10.000]
}

func ExampleRotary() {
	show(gorgonia.Must(ops.Rotary(matrix(1, 0, 1, 0), 10000, 0))) // the second position turns by one radian
	// Output: (2, 2) [1.000 0.000 0.540 0.841]
}

func ExampleDropout() {
	x := matrix(1, 1, 1, 1, 1, 1)
	step := gorgonia.NodeFromAny(x.Graph(), 1, gorgonia.WithName("step")) // Let it anew for each run
	show(gorgonia.Must(ops.Dropout(x, 0.5, step)))
	// Output: (2, 3) [2.000 2.000 0.000 2.000 0.000 2.000]
}

func ExampleSplitHeads() {
	x := gorgonia.Must(ops.Reshape(matrix(1, 2, 3, 4), tensor.Shape{1, 2, 2}))
	show(gorgonia.Must(ops.SplitHeads(x, 2)))
	// Output: (1, 2, 2, 1) [1.000 3.000 2.000 4.000]
}

func ExampleMergeHeads() {
	x := gorgonia.Must(ops.Reshape(matrix(1, 3, 2, 4), tensor.Shape{1, 2, 2, 1}))
	show(gorgonia.Must(ops.MergeHeads(x)))
	// Output: (1, 2, 2) [1.000 2.000 3.000 4.000]
}

func ExampleNewMachine() {
	y := gorgonia.Must(ops.SoftMax(gorgonia.Must(gorgonia.Square(matrix(0, 1, 2, 2)))))
	vm, err := ops.NewMachine(y.Graph())
	if err == nil {
		err = vm.RunAll()
	}
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%.3f\n", y.Value().Data())
	// Output: [0.269 0.731 0.500 0.500]
}
