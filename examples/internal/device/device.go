// Package device is all that differs, in the examples, between the CPU and a GPU.
package device

import (
	"fmt"
	"runtime"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/cuda"
	"github.com/fusegrad/fusegrad/ops/half"
)

// Device is the one or the other.
type Device struct {
	gpu *cuda.Device // nil for the CPU
}

// Dtype takes the value of a -dtype flag.
func Dtype(name string) (tensor.Dtype, error) {
	dt, known := map[string]tensor.Dtype{"f32": tensor.Float32, "bf16": half.BFloat16, "f16": half.Float16}[name]
	if !known {
		return dt, fmt.Errorf("-dtype is %q; want f32, bf16 or f16", name)
	}
	return dt, nil
}

// Open takes the value of a -device flag. The ranks on one computer take its GPUs by turns.
func Open(kind string, localRank int) (d Device, err error) {
	switch kind {
	case "cpu":
	case "cuda":
		d.gpu, err = cuda.Open(localRank)
	default:
		err = fmt.Errorf("-device is %q; want cpu or cuda", kind)
	}
	return d, err
}

// GPU is nil for the CPU.
func (d Device) GPU() *cuda.Device { return d.gpu }

// Machine is an ops.Machine or a cuda.Machine.
type Machine interface {
	gorgonia.VM
	Train(gorgonia.Solver, []gorgonia.ValueGrad) error
}

// Machine compiles g. On a GPU, the weights stay there.
func (d Device) Machine(g *gorgonia.ExprGraph, weights gorgonia.Nodes) (Machine, error) {
	if d.gpu != nil {
		return d.gpu.NewMachine(g, cuda.KeepOnDevice(weights...))
	}
	return ops.Compile(g)
}

// Name describes the device.
func (d Device) Name() string {
	if d.gpu != nil {
		return d.gpu.Name()
	}
	return fmt.Sprintf("the CPU (%d threads)", runtime.GOMAXPROCS(0))
}

// Memory describes how much the program has used.
func (d Device) Memory() string {
	if d.gpu != nil {
		return fmt.Sprintf("%d MiB of GPU memory", d.gpu.Allocated()>>20)
	}
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return fmt.Sprintf("%d MiB of heap at most", m.HeapSys>>20)
}

// Close also closes the GPU's machines. One for the CPU holds nothing to release.
func (d Device) Close() error {
	if d.gpu != nil {
		return d.gpu.Close()
	}
	return nil
}
