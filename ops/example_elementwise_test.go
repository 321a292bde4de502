package ops_test

import (
	"fmt"
	"log"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
)

func ExampleNeg() {
	show(gorgonia.Must(ops.Neg(matrix(-2, -1, 1, 2))))
	// Output: (2, 2) [2.000 1.000 -1.000 -2.000]
}

func ExampleAbs() {
	show(gorgonia.Must(ops.Abs(matrix(-2, -1, 0, 1))))
	// Output: (2, 2) [2.000 1.000 0.000 1.000]
}

func ExampleSquare() {
	show(gorgonia.Must(ops.Square(matrix(-2, -1, 0, 3))))
	// Output: (2, 2) [4.000 1.000 0.000 9.000]
}

func ExampleSqrt() {
	show(gorgonia.Must(ops.Sqrt(matrix(0, 1, 2, 9))))
	// Output: (2, 2) [0.000 1.000 1.414 3.000]
}

func ExampleInverseSqrt() {
	show(gorgonia.Must(ops.InverseSqrt(matrix(0.25, 1, 2, 4))))
	// Output: (2, 2) [2.000 1.000 0.707 0.500]
}

func ExampleExp() {
	show(gorgonia.Must(ops.Exp(matrix(-1, 0, 1, 2))))
	// Output: (2, 2) [0.368 1.000 2.718 7.389]
}

func ExampleExpm1() {
	show(gorgonia.Must(ops.Expm1(matrix(-1, 0, 1, 2))))
	// Output: (2, 2) [-0.632 0.000 1.718 6.389]
}

func ExampleLog1p() {
	show(gorgonia.Must(ops.Log1p(matrix(-0.5, 0, 1, 2))))
	// Output: (2, 2) [-0.693 0.000 0.693 1.099]
}

func ExampleSin() {
	show(gorgonia.Must(ops.Sin(matrix(-1, 0, 1, 2))))
	// Output: (2, 2) [-0.841 0.000 0.841 0.909]
}

func ExampleCos() {
	show(gorgonia.Must(ops.Cos(matrix(-1, 0, 1, 2))))
	// Output: (2, 2) [0.540 1.000 0.540 -0.416]
}

func ExampleTanh() {
	show(gorgonia.Must(ops.Tanh(matrix(-1, 0, 1, 20))))
	// Output: (2, 2) [-0.762 0.000 0.762 1.000]
}

func ExampleSigmoid() {
	show(gorgonia.Must(ops.Sigmoid(matrix(-1, 0, 1, 200))))
	// Output: (2, 2) [0.269 0.500 0.731 1.000]
}

func ExampleReLU() {
	show(gorgonia.Must(ops.ReLU(matrix(-1, 0, 1, 2))))
	// Output: (2, 2) [0.000 0.000 1.000 2.000]
}

func ExampleSiLU() {
	show(gorgonia.Must(ops.SiLU(matrix(-1, 0, 1, 20))))
	// Output: (2, 2) [-0.269 0.000 0.731 20.000]
}

func ExampleSoftplus() {
	show(gorgonia.Must(ops.Softplus(matrix(-1, 0, 1, 200))))
	// Output: (2, 2) [0.313 0.693 1.313 200.000]
}

func ExampleLog() {
	p := gorgonia.Must(ops.SoftMax(matrix(0, 200, 0, 0))) // the first is too small for float32
	show(gorgonia.Must(ops.Log(p)))
	// Output: (2, 2) [-200.000 0.000 -0.693 -0.693]
}

func ExampleSub() {
	x := matrix(1, 2, 3, 4)
	show(gorgonia.Must(ops.Sub(x, beside(x, "row", tensor.Shape{2}, 1, 2))))
	// Output: (2, 2) [0.000 0.000 2.000 2.000]
}

func ExampleMul() {
	x := matrix(1, 2, 3, 4)
	show(gorgonia.Must(ops.Mul(x, beside(x, "column", tensor.Shape{2, 1}, 10, 100))))
	// Output: (2, 2) [10.000 20.000 300.000 400.000]
}

func ExampleDiv() {
	show(gorgonia.Must(ops.Div(gorgonia.NewConstant(float32(1)), matrix(1, 2, 4, 8))))
	// Output: (2, 2) [1.000 0.500 0.250 0.125]
}

func ExampleScale() {
	show(gorgonia.Must(ops.Scale(matrix(1, 2, 3, 4), 0.5)))
	// Output: (2, 2) [0.500 1.000 1.500 2.000]
}

func ExampleLinear() {
	x := matrix(1, 2, 3, 4)
	weight, bias := beside(x, "weight", tensor.Shape{1, 2}, 10, 1), beside(x, "bias", tensor.Shape{1}, 0.5)
	show(gorgonia.Must(ops.Linear(x, weight, bias)))
	// Output: (2, 1) [12.500 34.500]
}

func ExampleEmbedding() {
	table := matrix(1, 2, 3, 4)
	ids := gorgonia.NodeFromAny(table.Graph(), tensor.New(tensor.WithBacking([]int{1, 1, 0})), gorgonia.WithName("ids"))
	show(gorgonia.Must(ops.Embedding(table, ids)))
	// Output: (3, 2) [3.000 4.000 3.000 4.000 1.000 2.000]
}

func ExampleGather() {
	x := matrix(1, 2, 3, 4, 5, 6)
	ids := gorgonia.NodeFromAny(x.Graph(), tensor.New(tensor.WithBacking([]int{2, 0})), gorgonia.WithName("ids"))
	show(gorgonia.Must(ops.Gather(x, 1, ids)))
	// Output: (2, 2) [3.000 1.000 6.000 4.000]
}

func ExampleTopK() {
	values, indices, err := ops.TopK(matrix(1, 5, 3, 7, 2, 7), 2, -1)
	if err != nil {
		log.Fatal(err)
	}
	show(values)
	fmt.Println(indices.Value().Data())
	// Output:
	// (2, 2) [5.000 3.000 7.000 7.000]
	// [1 2 0 2]
}

func ExampleSlice() {
	show(gorgonia.Must(ops.Slice(matrix(1, 2, 3, 4, 5, 6), 1, 0, -1)))
	// Output: (2, 2) [1.000 2.000 4.000 5.000]
}

func ExampleConcat() {
	x := matrix(1, 2)
	show(gorgonia.Must(ops.Concat(1, x, gorgonia.Must(ops.Neg(x)))))
	// Output: (2, 2) [1.000 -1.000 2.000 -2.000]
}

func ExampleDetach() {
	x := matrix(1, 2, 3, 4)
	y := gorgonia.Must(ops.Mul(x, gorgonia.Must(ops.Detach(x)))) // x², with a slope of x
	grads, err := gorgonia.Grad(gorgonia.Must(gorgonia.Sum(y)), x)
	if err != nil {
		log.Fatal(err)
	}
	show(grads[0])
	// Output: (2, 2) [1.000 2.000 3.000 4.000]
}
