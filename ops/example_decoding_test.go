package ops_test

import (
	"fmt"
	"log"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
)

func ExampleCachedAttention() {
	cache, err := ops.NewKVCache(tensor.Float32, 1, 1, 2) // one page, for one head of size 2
	if err != nil {
		log.Fatal(err)
	}
	// One graph takes a token a run. All keys are equal, so the result is the mean of the values so far.
	position, values := []int{0}, []float32{0, 0}
	qk := gorgonia.Must(ops.Reshape(matrix(1, 1), tensor.Shape{1, 1, 1, 2}))
	at := ops.Places{Positions: gorgonia.NodeFromAny(qk.Graph(), tensor.New(tensor.WithShape(1, 1), tensor.WithBacking(position)))}
	out := gorgonia.Must(ops.CachedAttention(qk, qk, beside(qk, "v", qk.Shape(), values...), cache, at))
	vm, err := ops.Compile(out.Graph())
	if err != nil {
		log.Fatal(err)
	}
	for i, v := range [][]float32{{0, 2}, {10, 4}, {2, 0}} {
		position[0] = i
		copy(values, v)
		if err := vm.RunAll(); err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%.3f\n", out.Value().Data())
	}
	// Output:
	// [0.000 2.000]
	// [5.000 3.000]
	// [4.000 2.000]
}

func ExampleSample() {
	logits := matrix(1, 3, 2, 0, 0, 0)
	seeds := gorgonia.NodeFromAny(logits.Graph(), tensor.New(tensor.WithBacking([]int{1, 2})), gorgonia.WithName("seeds"))
	// The first row takes its likeliest id, and the second draws one.
	sampled, err := ops.Sample(logits, seeds, ops.Sampling{Temperature: beside(logits, "temperature", tensor.Shape{2}, 0, 0.8)})
	if err != nil {
		log.Fatal(err)
	}
	show(sampled.LogProbs)
	fmt.Println(sampled.IDs.Value().Data())
	// Output:
	// (2) [-0.408 -1.099]
	// [1 0]
}
