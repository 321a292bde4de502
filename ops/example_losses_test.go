package ops_test

import (
	"fmt"
	"log"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
)

func labelsBeside(x *gorgonia.Node, labels ...int) *gorgonia.Node {
	return gorgonia.NodeFromAny(x.Graph(), tensor.New(tensor.WithBacking(labels)), gorgonia.WithName("labels"))
}

func ExampleLinearCrossEntropyParts() {
	x := matrix(2, 0, 0, 2)
	weight := beside(x, "weight", tensor.Shape{3, 2}, 0, 1, 1, 0, 0, 0)
	parts, _ := ops.LinearCrossEntropyParts(x, weight, labelsBeside(x, 1, -100), ops.WithPredictions())
	show(parts.Loss, parts.Kept, parts.Entropy)
	fmt.Println(parts.Likeliest.Value().Data())
	// Output:
	// () 0.240
	// () 1.000
	// (2) [0.666 0.000]
	// [1 -1]
}

func ExampleJSDivergence() {
	student := matrix(200, 0, 1, 3)
	teacher := beside(student, "teacher", tensor.Shape{2, 2}, 0, 200, 2, 4)
	show(gorgonia.Must(ops.JSDivergence(student, teacher, 0.5, ops.WithReduction(ops.ReduceNone))))
	// Output: (2) [0.693 0.000]
}

// The teacher is wider than the student, and the second row is ignored.
func ExampleLinearKLDivergence() {
	student := matrix(1, 1)
	studentWeight := beside(student, "student's weight", tensor.Shape{2, 1}, 0, 0)
	teacher := beside(student, "teacher", tensor.Shape{2, 2}, 1, 0, 0, 1)
	teacherWeight := beside(student, "teacher's weight", tensor.Shape{2, 2}, 200, 0, 0, 0)
	show(gorgonia.Must(ops.LinearKLDivergence(student, studentWeight, teacher, teacherWeight, ops.WithLabels(labelsBeside(student, 0, -100)))))
	// Output: () 0.693
}

// The teacher's bias alone makes it sure of the first class.
func ExampleWithTeacherBias() {
	x := matrix(1, 1)
	weight, bias := beside(x, "weight", tensor.Shape{2, 1}, 0, 0), beside(x, "bias", tensor.Shape{2}, 200, 0)
	show(gorgonia.Must(ops.LinearKLDivergence(x, weight, x, weight, ops.WithTeacherBias(bias))))
	// Output: () 0.693
}

func ExampleLinearJSDivergence() {
	x := matrix(1, 1)
	studentWeight, teacherWeight := beside(x, "student's", tensor.Shape{2, 1}, 200, 0), beside(x, "teacher's", tensor.Shape{2, 1}, 0, 200)
	show(gorgonia.Must(ops.LinearJSDivergence(x, studentWeight, x, teacherWeight, 0.5)))
	// Output: () 0.693
}

func ExampleWithTargetGradient() {
	logits := matrix(0, 0, 0, 0)
	targets := beside(logits, "targets", tensor.Shape{2, 2}, 1, 0, 0.5, 0.5)
	grads, err := gorgonia.Grad(gorgonia.Must(ops.CrossEntropy(logits, targets, ops.WithTargetGradient())), targets)
	if err != nil {
		log.Fatal(err)
	}
	show(grads[0]) // −log ½, over two rows
	// Output: (2, 2) [0.347 0.347 0.347 0.347]
}
