package ops_test

import (
	"log"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
)

// evenHead is one head of four positions whose scores are all 0, so that attention takes a plain mean of v.
func evenHead() (qk, v *gorgonia.Node) {
	qk = gorgonia.Must(ops.Reshape(matrix(0, 0, 0, 0), tensor.Shape{1, 1, 4, 1}))
	return qk, beside(qk, "v", qk.Shape(), 1, 3, 8, 12)
}

func ExampleWithDocuments() {
	qk, v := evenHead()
	ids := gorgonia.NodeFromAny(v.Graph(), tensor.New(tensor.WithShape(1, 4), tensor.WithBacking([]int{0, 0, 1, 1})), gorgonia.WithName("ids"))
	show(gorgonia.Must(ops.Attention(qk, qk, v, ops.WithCausal(), ops.WithDocuments(ids))))
	// Output: (1, 1, 4, 1) [1.000 2.000 8.000 10.000]
}

func ExampleWithWindow() {
	qk, v := evenHead()
	show(gorgonia.Must(ops.Attention(qk, qk, v, ops.WithWindow(1, 0))))
	// Output: (1, 1, 4, 1) [1.000 2.000 5.500 10.000]
}

func ExampleWithSinks() {
	// A sink of 0 weighs as much as each of the four keys.
	qk, v := evenHead()
	show(gorgonia.Must(ops.Attention(qk, qk, v, ops.WithSinks(beside(v, "sinks", tensor.Shape{1}, 0)))))
	// Output: (1, 1, 4, 1) [4.800 4.800 4.800 4.800]
}

func ExampleWithScoreBias() {
	qk, v := evenHead()
	show(gorgonia.Must(ops.Attention(qk, qk, v, ops.WithScoreBias(beside(v, "bias", tensor.Shape{4}, 0, 0, 50, 0)))))
	// Output: (1, 1, 4, 1) [8.000 8.000 8.000 8.000]
}

func ExampleWithDropout() {
	// Each query sees only itself, so its value is dropped or doubled. Let a new seed before each run.
	qk, v := evenHead()
	show(gorgonia.Must(ops.Attention(qk, qk, v, ops.WithWindow(0, 0), ops.WithDropout(0.5, labelsBeside(v, 1)))))
	// Output: (1, 1, 4, 1) [2.000 6.000 0.000 24.000]
}

func ExampleWithScoreCap() {
	show(gorgonia.Must(ops.ScaledSoftMax(matrix(0, 1, 0, 1000), 1, ops.WithScoreCap(2))))
	// Output: (2, 2) [0.284 0.716 0.119 0.881]
}

func ExampleAttentionWithLSE() {
	qk, v := evenHead()
	_, lse, err := ops.AttentionWithLSE(qk, qk, v, ops.WithCausal())
	if err != nil {
		log.Fatal(err)
	}
	show(gorgonia.Must(ops.Exp(lse))) // how many keys each query sees
	// Output: (1, 1, 4) [1.000 2.000 3.000 4.000]
}
