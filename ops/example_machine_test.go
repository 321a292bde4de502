package ops_test

import (
	"fmt"
	"log"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
)

// A formula in Gorgonia's own ops becomes one pass over memory.
func ExampleCompile() {
	g := gorgonia.NewGraph()
	x := gorgonia.NodeFromAny(g, tensor.New(tensor.WithBacking([]float32{-1, 0, 2})), gorgonia.WithName("x"))
	mish := gorgonia.Must(gorgonia.HadamardProd(x, gorgonia.Must(gorgonia.Tanh(gorgonia.Must(gorgonia.Softplus(x))))))
	gorgonia.WithName("mish")(mish)

	vm, err := ops.Compile(g)
	if err == nil {
		err = vm.RunAll()
	}
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(vm)
	fmt.Printf("%.3f\n", mish.Value().Data())
	// Output:
	// mish float32[3] = map{mul(x0, tanh(softplus(x0)))}(x)
	// [-0.303 0.000 1.944]
}

func ExampleWithMemoryLimit() {
	g := gorgonia.NewGraph()
	x := gorgonia.NewMatrix(g, tensor.Float32, gorgonia.WithShape(256, 256), gorgonia.WithName("x"))
	y := x
	for range 32 {
		y = gorgonia.Must(ops.SoftMax(y))
	}
	if _, err := gorgonia.Grad(gorgonia.Must(gorgonia.Sum(gorgonia.Must(gorgonia.Square(y)))), x); err != nil {
		log.Fatal(err)
	}

	unlimited, err := ops.Compile(g)
	if err != nil {
		log.Fatal(err)
	}
	limited, err := ops.Compile(g, ops.WithMemoryLimit(3<<20))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(unlimited.IntermediateBytes()>>20, "MiB; under the limit:", limited.IntermediateBytes() <= 3<<20)
	// Output: 8 MiB; under the limit: true
}

func ExampleMachine_Profile() {
	g := gorgonia.NewGraph()
	x := gorgonia.NewMatrix(g, tensor.Float32, gorgonia.WithShape(64, 64), gorgonia.WithName("x"), gorgonia.WithInit(gorgonia.Ones()))
	gorgonia.WithName("probabilities")(gorgonia.Must(ops.SoftMax(x)))

	vm, err := ops.Compile(g)
	if err != nil {
		log.Fatal(err)
	}
	profile, err := vm.Profile() // printing it gives a table, with the times
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(profile[0].Nodes, profile[0].Bytes)
	// Output: [probabilities] 32768
}
