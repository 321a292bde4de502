// Package cuda runs a Gorgonia graph, unchanged, on an NVIDIA GPU. It needs no
// cgo, build tag or compiler: only Linux with driver 525 or later, and cuBLAS
// if the graph has a matrix product. On Linux, a program that imports this
// package is linked dynamically and needs glibc, with or without a GPU.
//
//	device, err := cuda.Open(0)
//	...
//	defer device.Close()
//	vm, err := device.NewMachine(g, cuda.KeepOnDevice(weights...))
//
// The fused ops and Gorgonia's common ones have kernels. Any other op runs on
// the host through a copy, with one warning through log/slog that names it.
package cuda

import (
	"errors"
	"fmt"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	backend "github.com/fusegrad/fusegrad/internal/cuda"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/mpi"
	"github.com/fusegrad/fusegrad/ops"
)

// ErrNoDevice is wrapped by the error of [Open] when there is no GPU to use.
var ErrNoDevice = backend.ErrNoDevice

// Device is an open GPU. It is safe for concurrent use: its machines take turns.
type Device struct {
	gpu      *backend.Device
	machines *machine.Device
	handle
}

// handle lets packages finetune and generate reach the device.
type handle = machine.Handle

// Count is the number of GPUs, which is 0 if there is no driver.
func Count() int {
	n, _ := backend.Count()
	return n
}

// Open opens the GPU of the given index, counting from 0.
//
// Under mpirun or srun, give it the LocalRank of the dist.World. That index wraps
// around the GPUs that the process sees, since a launcher may show each rank only its own.
func Open(index int) (*Device, error) {
	gpu, err := backend.Open(visibleIndex(index, Count()))
	if err != nil {
		return nil, fmt.Errorf("cuda.Open: %w", err)
	}
	machines := machine.NewDevice(gpu)
	return &Device{gpu, machines, machine.NewHandle(machines)}, nil
}

func visibleIndex(index, count int) int {
	if count > 0 && index == mpi.LocalRank() {
		return index % count
	}
	return index
}

// Name is the model of the GPU.
func (d *Device) Name() string { return d.gpu.Name }

// Allocated is the number of bytes of GPU memory that machines, kept values and
// solvers now hold. It leaves out what the driver and cuBLAS take for themselves.
func (d *Device) Allocated() int { return d.gpu.Allocated() }

// PlanOf tells which plan the op that made y takes on this GPU. See [ops.Plan].
func (d *Device) PlanOf(y *gorgonia.Node) (ops.Plan, error) {
	plan := kernel.Auto
	problem, err := adapter.ProblemOf(y)
	if err == nil {
		plan, err = d.gpu.PlanFor(*problem)
	}
	if err != nil {
		return ops.PlanAuto, fmt.Errorf("cuda.PlanOf: %w", err)
	}
	return ops.Plan(plan), nil
}

// Close closes the device's machines and frees its memory, that of solvers
// included. If it has run collectives through NCCL, it waits up to five seconds
// for the other ranks to close theirs. Closing it again does nothing.
func (d *Device) Close() error {
	err := d.machines.CloseMachines()
	if errors.Is(err, kernel.ErrClosed) {
		return nil
	}
	return errors.Join(err, d.gpu.Close())
}

// Option adjusts a machine.
type Option func(*options)

type options struct{ machine.Config }

// KeepOnDevice names the nodes whose values, and gradients, stay on the GPU:
// as a rule, the weights. Give them to a solver that works there, such as
// nn.AdamW. Gorgonia's own solvers work only on nodes that are not kept.
//
// The Value of a kept node is not a tensor while the machine is open; its Data
// method and gorgonia.CloneValue return copies. A kept input is uploaded once,
// and again after a gorgonia.Let. Its host tensor is brought up to date by
// [Machine.CopyToHost] and [Machine.Close]. Graphs that share that tensor share
// the one copy on the device.
func KeepOnDevice(nodes ...*gorgonia.Node) Option {
	return func(o *options) { o.Keep = append(o.Keep, nodes...) }
}

// WithMemoryLimit is [ops.WithMemoryLimit] for a GPU.
func WithMemoryLimit(bytes int) Option {
	return func(o *options) { o.MemoryLimit = &bytes }
}

// Machine runs one graph on a GPU. It is a [gorgonia.VM].
//
// Each run uploads the inputs that are not kept. Afterwards these have values:
// every scalar, every node that nothing reads, the inputs' gradients, kept nodes
// and the targets of gorgonia.Read. Other values share memory and are gone.
// Gradients are those of the last run, as without gorgonia.BindDualValues.
type Machine struct{ m *machine.Machine }

var _ gorgonia.VM = (*Machine)(nil)

// NewMachine compiles g and allocates its memory. Call gorgonia.Grad first.
func (d *Device) NewMachine(g *gorgonia.ExprGraph, opts ...Option) (*Machine, error) {
	var o options
	for i, opt := range opts {
		if opt == nil {
			return nil, fmt.Errorf("cuda.NewMachine: option %d is nil", i)
		}
		opt(&o)
	}
	m, err := machine.New(d.machines, g, o.Config)
	if err != nil {
		return nil, fmt.Errorf("cuda.NewMachine: %w", err)
	}
	return &Machine{m}, nil
}

// RunAll runs the graph once and waits for it. From the second run on, the work is launched as CUDA graphs.
func (m *Machine) RunAll() error { return m.m.RunAll() }

// Train gives the results of RunAll and then solver.Step(model). If the run fails, there is no step.
//
// With an *nn.AdamW and weights that are kept on the device, the GPU goes from the run to the
// step without the host, which waits once for both. The solver's Schedule and DecayGroups are
// then called before the run, and not after it.
func (m *Machine) Train(solver gorgonia.Solver, model []gorgonia.ValueGrad) error {
	return m.m.Train(solver, model)
}

// Profile is [ops.Machine.Profile], by the GPU's own clock.
func (m *Machine) Profile() (profile ops.Profile, err error) {
	timings, err := m.m.Profile()
	for _, t := range timings {
		profile = append(profile, ops.Timing(t))
	}
	return profile, err
}

// String gives the machine's program, an instruction to a line.
func (m *Machine) String() string { return m.m.String() }

// IntermediateBytes is the memory that [WithMemoryLimit] bounds.
func (m *Machine) IntermediateBytes() int { return m.m.IntermediateBytes() }

// Reset does nothing, since every run starts from the beginning.
func (m *Machine) Reset() {}

// CopyToHost brings the host tensors of the kept inputs up to date.
func (m *Machine) CopyToHost() error { return m.m.CopyToHost() }

// Close binds the kept inputs to their host tensors again, up to date, and frees the machine's memory.
func (m *Machine) Close() error { return m.m.Close() }
