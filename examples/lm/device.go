package main

import (
	"fmt"
	"runtime"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/ops/cuda"
)

// device is all that differs between the CPU and a GPU.
type device struct {
	gpu *cuda.Device // nil for the CPU
}

func openDevice(kind string) (d device, err error) {
	switch kind {
	case "cpu":
	case "cuda":
		d.gpu, err = cuda.Open(0)
	default:
		err = fmt.Errorf("-device is %q; want cpu or cuda", kind)
	}
	return d, err
}

func (d device) machine(g *gorgonia.ExprGraph, weights gorgonia.Nodes) (gorgonia.VM, error) {
	if d.gpu != nil {
		return d.gpu.NewMachine(g, cuda.KeepOnDevice(weights...))
	}
	return gorgonia.NewTapeMachine(g), nil
}

func (d device) name() string {
	if d.gpu != nil {
		return d.gpu.Name()
	}
	return fmt.Sprintf("the CPU (%d threads)", runtime.GOMAXPROCS(0))
}

func (d device) memory() string {
	if d.gpu != nil {
		return fmt.Sprintf("%d MiB of GPU memory", d.gpu.Allocated()>>20)
	}
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return fmt.Sprintf("%d MiB of heap at most", m.HeapSys>>20)
}

// close also closes the GPU's machines. A tape machine holds nothing to release.
func (d device) close() error {
	if d.gpu != nil {
		return d.gpu.Close()
	}
	return nil
}
