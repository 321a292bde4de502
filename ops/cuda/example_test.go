package cuda_test

import (
	"errors"
	"fmt"
	"log"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/cuda"
)

// The graph runs on a GPU if there is one, and otherwise on the CPU.
func Example() {
	g := gorgonia.NewGraph()
	x := gorgonia.NodeFromAny(g, tensor.New(tensor.WithBacking([]float32{0, 1})), gorgonia.WithName("x"))
	y := gorgonia.Must(ops.SoftMax(x))

	var vm gorgonia.VM = gorgonia.NewTapeMachine(g)
	device, err := cuda.Open(0)
	if err == nil {
		vm, err = device.NewMachine(g)
	}
	if err != nil && !errors.Is(err, cuda.ErrNoDevice) {
		log.Fatal(err)
	}
	if err := errors.Join(vm.RunAll(), vm.Close()); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%.3f\n", y.Value().Data())
	// Output: [0.269 0.731]
}
