package ops_test

import (
	"fmt"
	"log"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
)

func ExampleRotaryAt() {
	x := matrix(1, 0, 1, 0)
	positions := gorgonia.NodeFromAny(x.Graph(), tensor.New(tensor.WithBacking([]int{1, 1_000_000})), gorgonia.WithName("positions"))
	show(gorgonia.Must(ops.RotaryAt(x, positions, beside(x, "frequencies", tensor.Shape{1}, 1))))
	// Output: (2, 2) [0.540 0.841 0.937 -0.350]
}

func ExampleDocumentPositions() {
	g := gorgonia.NewGraph()
	ids := gorgonia.NodeFromAny(g, tensor.New(tensor.WithBacking([]int{4, 4, 4, 9, 9})))
	positions := gorgonia.Must(ops.DocumentPositions(ids))
	if err := gorgonia.NewTapeMachine(g).RunAll(); err != nil {
		log.Fatal(err)
	}
	fmt.Println(positions.Value().Data())
	// Output: [0 1 2 0 1]
}

// With interleaved pairs, the first element turns with the second, and not with the third.
func ExampleWithInterleaved() {
	g := gorgonia.NewGraph()
	x := gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(1, 4), tensor.WithBacking([]float64{1, 0, 0, 0})), gorgonia.WithName("x"))
	positions := gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(1), tensor.WithBacking([]int{1})), gorgonia.WithName("positions"))
	frequencies := beside(x, "frequencies", tensor.Shape{2}, 1, 0.01)
	show(gorgonia.Must(ops.RotaryAt(x, positions, frequencies, ops.WithInterleaved(), ops.WithAttentionFactor(2))))
	// Output: (1, 4) [1.081 1.683 0.000 0.000]
}

func ExamplePlainFrequencies() {
	fmt.Println(ops.PlainFrequencies(4, 10_000))
	// Output: [1 0.01] <nil>
}

func ExampleLinearFrequencies() {
	fmt.Println(ops.LinearFrequencies(4, 10_000, 4))
	// Output: [0.25 0.0025] <nil>
}

func ExampleLlama3Frequencies() {
	frequencies, err := ops.Llama3Frequencies(4, 1e8, ops.Llama3Scaling{Factor: 8, LowFrequencyFactor: 1, HighFrequencyFactor: 4, OriginalLength: 8192})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%.3g\n", frequencies) // only the slow one is divided by 8
	// Output: [1 1.25e-05]
}

func ExampleYaRNFrequencies() {
	frequencies, err := ops.YaRNFrequencies(4, 1e8, ops.YaRNScaling{Factor: 4, OriginalLength: 4096})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%.3g %.3f\n", frequencies, ops.YaRNAttentionFactor(4, 1)) // the second is for WithAttentionFactor
	// Output: [1 2.5e-05] 1.139
}

func ExampleGELUTanh() {
	show(gorgonia.Must(ops.GELUTanh(matrix(-1, 0, 1, 5))))
	// Output: (2, 2) [-0.159 0.000 0.841 5.000]
}

func ExampleGeGLU() {
	gate := matrix(-1, 0, 1, 5)
	show(gorgonia.Must(ops.GeGLU(gate, beside(gate, "up", gate.Shape(), 2, 2, 2, 2))))
	// Output: (2, 2) [-0.317 0.000 1.683 10.000]
}

func ExampleGeGLUTanh() {
	gate := matrix(-1, 0, 1, 5)
	show(gorgonia.Must(ops.GeGLUTanh(gate, beside(gate, "up", gate.Shape(), 2, 2, 2, 2))))
	// Output: (2, 2) [-0.318 0.000 1.682 10.000]
}
