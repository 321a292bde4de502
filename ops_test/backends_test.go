// Package ops_test holds black-box tests of the ops, the layers and the device
// machine. Each runs on every back end that this computer has.
package ops_test

import (
	"errors"
	"flag"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	gpu "github.com/fusegrad/fusegrad/internal/cuda"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/cuda"
	"github.com/fusegrad/fusegrad/ops/half"
)

var (
	large   = flag.Bool("large", false, "also run the cases that need minutes and many gigabytes")
	gpuOnly = flag.Bool("gpu", false, "of each test's back ends, run only those on a GPU")
)

// kernelLogVariable names a file for .ci/gpu, to which the GPU kernels that are loaded are logged, by MPI ranks too.
const kernelLogVariable = "FUSEGRAD_KERNEL_LOG"

func TestMain(m *testing.M) {
	if path := os.Getenv(kernelLogVariable); path != "" {
		file := get(os.OpenFile(path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644))
		slog.SetDefault(slog.New(slog.NewTextHandler(file, &slog.HandlerOptions{Level: slog.LevelDebug})))
	}
	m.Run()
}

// backend is one way to run a graph.
type backend struct {
	name string
	isa  *simd.ISA
	lisp bool // it finds the gradients itself
	// accumulates says that gradients add up from run to run.
	accumulates bool
	// disguise, if set, replaces each input by an equal value.
	disguise func(gorgonia.Value) gorgonia.Value
	start    func(t *testing.T, g *gorgonia.ExprGraph, params gorgonia.Nodes) gorgonia.VM
}

func tape(name string, opts func(params gorgonia.Nodes) []gorgonia.VMOpt) backend {
	return backend{name: name, start: func(_ *testing.T, g *gorgonia.ExprGraph, params gorgonia.Nodes) gorgonia.VM {
		if opts == nil {
			return gorgonia.NewTapeMachine(g)
		}
		if slices.ContainsFunc(g.AllNodes(), func(n *node) bool { return n.Type() != nil && isHalf(n.Dtype()) }) {
			return get(half.NewTapeMachine(g, opts(params)...))
		}
		return gorgonia.NewTapeMachine(g, opts(params)...)
	}}
}

func dual(name string, bind func(params gorgonia.Nodes) gorgonia.VMOpt) backend {
	b := tape(name, func(params gorgonia.Nodes) []gorgonia.VMOpt { return []gorgonia.VMOpt{bind(params)} })
	b.accumulates = true
	return b
}

var (
	plainTape = tape("tape", nil)
	dualTape  = dual("dual", func(params gorgonia.Nodes) gorgonia.VMOpt { return gorgonia.BindDualValues(params...) })
	allDual   = dual("all-dual", func(gorgonia.Nodes) gorgonia.VMOpt { return gorgonia.BindDualValues() })
	halfTape  = tape("half-tape", func(gorgonia.Nodes) []gorgonia.VMOpt { return nil })
	traced    = tape("traced", func(gorgonia.Nodes) []gorgonia.VMOpt { return []gorgonia.VMOpt{gorgonia.TraceExec()} })
	lisp      = backend{name: "lisp", lisp: true, accumulates: true,
		start: func(_ *testing.T, g *gorgonia.ExprGraph, _ gorgonia.Nodes) gorgonia.VM {
			return gorgonia.NewLispMachine(g)
		}}

	planned = backend{name: "planned", start: func(_ *testing.T, g *gorgonia.ExprGraph, _ gorgonia.Nodes) gorgonia.VM {
		return get(ops.NewMachine(g))
	}}
	simulated = backend{name: "simulated-device", start: func(t *testing.T, g *gorgonia.ExprGraph, _ gorgonia.Nodes) gorgonia.VM {
		return newMachine(t, machine.NewDevice(newSimulator()), g, machine.Config{})
	}}
	onGPU = backend{name: "cuda", start: func(t *testing.T, g *gorgonia.ExprGraph, _ gorgonia.Nodes) gorgonia.VM {
		vm, err := openGPU(t).NewMachine(g)
		require.NoError(t, err)
		return vm
	}}
	// Separate allocations let compute-sanitizer see a kernel leave its buffer.
	onGPUUnpooled = backend{name: "cuda-unpooled", start: func(t *testing.T, g *gorgonia.ExprGraph, _ gorgonia.Nodes) gorgonia.VM {
		return newMachine(t, rawGPU(t), g, machine.Config{Unpooled: true})
	}}
)

func newMachine(t *testing.T, d *machine.Device, g *gorgonia.ExprGraph, config machine.Config) *machine.Machine {
	t.Helper()
	vm, err := machine.New(d, g, config)
	require.NoError(t, err)
	return vm
}

var (
	publicGPU   = sync.OnceValues(func() (*cuda.Device, error) { return cuda.Open(0) })
	internalGPU = sync.OnceValues(func() (*gpu.Device, error) { return gpu.Open(0) })
)

func skipWithoutGPU(t *testing.T, err error) {
	t.Helper()
	if errors.Is(err, cuda.ErrNoDevice) {
		t.Skip("skipping a GPU test:", err)
	}
	require.NoError(t, err)
}

func openGPU(t *testing.T) *cuda.Device {
	t.Helper()
	d, err := publicGPU()
	skipWithoutGPU(t, err)
	return d
}

func rawGPU(t *testing.T) *machine.Device {
	t.Helper()
	d, err := internalGPU()
	skipWithoutGPU(t, err)
	return machine.NewDevice(d)
}

// kernelBackends has one back end for each set of kernels.
func kernelBackends() (all []backend) {
	for _, isa := range simd.Available() {
		b := tape(isa.Name, nil)
		b.isa = &isa
		all = append(all, b)
	}
	return append(all, onGPUUnpooled)
}

// machineBackends has one back end for each way of running the same kernels.
func machineBackends() []backend {
	return []backend{plainTape, dualTape, allDual, traced, lisp, planned, simulated, onGPU}
}

// fastest has the best CPU kernels and the GPU, for cases that are too large to run on all.
func fastest() []backend {
	all := kernelBackends()
	return all[len(all)-2:]
}

func allBackends() []backend { return append(kernelBackends(), machineBackends()[1:]...) }

func usesGPU(b backend) bool { return b.name == onGPU.name || b.name == onGPUUnpooled.name }

func onEach(t *testing.T, backends []backend, test func(t *testing.T, b backend)) {
	t.Helper()
	for _, b := range backends {
		t.Run(b.name, func(t *testing.T) {
			if usesGPU(b) {
				openGPU(t)
			} else if *gpuOnly {
				t.Skip("skipping a CPU back end")
			}
			if b.isa != nil {
				defer cpu.Force(*b.isa)()
			}
			test(t, b)
		})
	}
}

// onEachDevice runs a test of the device machine on the simulator and the GPU.
func onEachDevice(t *testing.T, test func(t *testing.T, d *machine.Device)) {
	t.Helper()
	if !*gpuOnly {
		t.Run(simulated.name, func(t *testing.T) { test(t, machine.NewDevice(newSimulator())) })
	}
	t.Run(onGPU.name, func(t *testing.T) { test(t, rawGPU(t)) })
}

// heavy marks a test that -short leaves out, as under the race detector it would take minutes.
func heavy(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("skipping a long test")
	}
}

// startKeeping is start, but on a GPU it leaves the values of some nodes there.
func (b backend) startKeeping(t *testing.T, g *gorgonia.ExprGraph, keep ...*node) gorgonia.VM {
	t.Helper()
	if b.name == onGPUUnpooled.name {
		return newMachine(t, rawGPU(t), g, machine.Config{Unpooled: true, Keep: keep})
	}
	return b.start(t, g, nil)
}

// streamingWorkers is enough for every x86 CPU to write large outputs past its cache.
const streamingWorkers = 9

// isHopper reports whether the GPU is of the generation whose limits some tests pin.
func isHopper(t *testing.T) bool {
	t.Helper()
	name := openGPU(t).Name()
	return strings.Contains(name, "H100") || strings.Contains(name, "H200")
}

// isSlower reports whether b has CPU kernels other than the best. Work is cut up in the
// same way for all, so the largest cases need not be repeated for each in every type.
func isSlower(b backend) bool { return b.isa != nil && b.name != fastest()[0].name }

// seeds is how many random cases to try on b: fewer where only the machine differs.
func seeds(b backend, n int) int {
	if b.isa == nil && b.name != onGPUUnpooled.name {
		return n / 4
	}
	return n
}
