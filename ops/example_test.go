package ops_test

import (
	"fmt"
	"log"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// matrix makes an input of two rows, in a graph of its own.
func matrix(values ...float32) *gorgonia.Node {
	t := tensor.New(tensor.WithShape(2, len(values)/2), tensor.WithBacking(values))
	return gorgonia.NodeFromAny(gorgonia.NewGraph(), t, gorgonia.WithName("x"))
}

// show runs the nodes' graph and prints their values.
func show(nodes ...*gorgonia.Node) {
	if err := gorgonia.NewTapeMachine(nodes[0].Graph()).RunAll(); err != nil {
		log.Fatal(err)
	}
	for _, n := range nodes {
		fmt.Printf("%v %.3f\n", n.Shape(), n.Value().Data())
	}
}

func ExampleSoftMax() {
	x := matrix(200, 0, 0, 0) // gorgonia.SoftMax gives NaN
	show(gorgonia.Must(ops.SoftMax(x)))
	// Output: (2, 2) [1.000 0.000 0.500 0.500]
}

func ExampleLogSoftMax() {
	show(gorgonia.Must(ops.LogSoftMax(matrix(200, 0, 0, 0), 0)))
	// Output: (2, 2) [0.000 -0.693 -200.000 -0.693]
}

func ExampleSoftMin() {
	show(gorgonia.Must(ops.SoftMin(matrix(0, 1, 5, 5))))
	// Output: (2, 2) [0.731 0.269 0.500 0.500]
}

func ExampleSparseMax() {
	show(gorgonia.Must(ops.SparseMax(matrix(1, 0.5, -1, 3, 0, 0))))
	// Output: (2, 3) [0.750 0.250 0.000 1.000 0.000 0.000]
}

func ExampleLogSumExp() {
	show(gorgonia.Must(ops.LogSumExp(matrix(1000, 1000, 0, 0), 1)))
	// Output: (2) [1000.693 0.693]
}

func ExampleSoftMaxStats() {
	maximum, sum, err := ops.SoftMaxStats(matrix(3, 3, 0, 1), 1)
	if err != nil {
		log.Fatal(err)
	}
	show(maximum, sum)
	// Output:
	// (2, 1) [3.000 1.000]
	// (2, 1) [2.000 1.368]
}

func ExampleReshape() {
	show(gorgonia.Must(ops.Reshape(matrix(1, 2, 3, 4, 5, 6), tensor.Shape{-1, 2})))
	// Output: (3, 2) [1.000 2.000 3.000 4.000 5.000 6.000]
}

func ExampleCrossEntropy() {
	logits := matrix(0, 0, 0, 1, 2, 3)
	labels := gorgonia.NodeFromAny(logits.Graph(), tensor.New(tensor.WithBacking([]int{2, -100})), gorgonia.WithName("labels"))
	loss := gorgonia.Must(ops.CrossEntropy(logits, labels))
	grads, err := gorgonia.Grad(loss, logits)
	if err != nil {
		log.Fatal(err)
	}
	show(loss, grads[0])
	// Output:
	// () 1.099
	// (2, 3) [0.333 0.333 -0.667 0.000 0.000 0.000]
}

func ExampleCrossEntropyParts() {
	logits := matrix(0, 0, 0, 1, 2, 3)
	labels := gorgonia.NodeFromAny(logits.Graph(), tensor.New(tensor.WithBacking([]int{2, 2})), gorgonia.WithName("labels"))
	parts, err := ops.CrossEntropyParts(logits, labels, ops.WithZLoss(0.01), ops.WithReduction(ops.ReduceNone))
	if err != nil {
		log.Fatal(err)
	}
	show(parts.Loss, parts.ZLoss, parts.LSE)
	// Output:
	// (2) [1.111 0.524]
	// (2) [0.012 0.116]
	// (2) [1.099 3.408]
}

func ExampleCast() {
	x := gorgonia.Must(ops.Cast(matrix(1.001, 257, 1e-3, 3.14159), half.BFloat16))
	show(gorgonia.Must(ops.Cast(x, tensor.Float32)))
	// Output: (2, 2) [1.000 256.000 0.001 3.141]
}

func ExampleScaledSoftMax() {
	scores := matrix(4, 9, 9, 0, 2, 9)
	show(gorgonia.Must(ops.ScaledSoftMax(scores, 0.5, ops.WithCausal())))
	// Output: (2, 3) [1.000 0.000 0.000 0.269 0.731 0.000]
}

func ExampleWithMask() {
	scores := matrix(0, 0, 9, 0, 1, 9)
	padding := gorgonia.NodeFromAny(scores.Graph(), tensor.New(tensor.WithBacking([]bool{false, false, true})), gorgonia.WithName("padding"))
	show(gorgonia.Must(ops.ScaledSoftMax(scores, 1, ops.WithMask(padding))))
	// Output: (2, 3) [0.500 0.500 0.000 0.269 0.731 0.000]
}

func ExampleForcePlan() {
	y := gorgonia.Must(ops.SoftMax(matrix(0, 1, 5, 5)))
	fmt.Println(ops.PlanOf(y))
	if err := ops.ForcePlan(y, ops.PlanOnline); err != nil {
		log.Fatal(err)
	}
	fmt.Println(ops.PlanOf(y))
	// Output:
	// three-pass <nil>
	// online <nil>
}

func ExampleSegmentMatMul() {
	g := gorgonia.NewGraph()
	input := func(name string, values any, shape ...int) *gorgonia.Node {
		return gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values)), gorgonia.WithName(name))
	}
	x := input("x", []float32{1, 2, 3, 4, 5, 6}, 3, 2)
	doubleAndSwap := input("weights", []float32{2, 0, 0, 2, 0, 1, 1, 0}, 2, 2, 2)
	show(gorgonia.Must(ops.SegmentMatMul(x, doubleAndSwap, input("lengths", []int{1, 2}, 2))))
	// Output: (3, 2) [2.000 4.000 4.000 3.000 6.000 5.000]
}

func ExampleLinearCrossEntropy() {
	x := matrix(0, 0, 1, 2)
	weight := gorgonia.NodeFromAny(x.Graph(), tensor.New(tensor.WithShape(3, 2), tensor.WithBacking([]float32{1, 0, 0, 1, 1, 1})), gorgonia.WithName("weight"))
	labels := gorgonia.NodeFromAny(x.Graph(), tensor.New(tensor.WithBacking([]int{0, 2})), gorgonia.WithName("labels"))
	show(gorgonia.Must(ops.LinearCrossEntropy(x, weight, labels, ops.WithReduction(ops.ReduceNone))))
	// Output: (2) [1.099 0.408]
}

func ExampleKLDivergence() {
	student := matrix(0, 0, 1, 3)
	teacher := gorgonia.NodeFromAny(student.Graph(), tensor.New(tensor.WithShape(2, 2), tensor.WithBacking([]float32{200, 0, 2, 4})), gorgonia.WithName("teacher"))
	show(gorgonia.Must(ops.KLDivergence(student, teacher, ops.WithReduction(ops.ReduceNone))))
	// Output: (2) [0.693 0.000]
}
