package main

import (
	"fmt"
	"os"
	"regexp"
	"runtime"
	"time"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/cuda"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/fuse"
)

// device is where the graphs run.
type device struct {
	name      string
	workloads []workload
	isa       string // of the CPU's kernels; empty for a GPU
	// A GPU's machines are those of package ops/cuda, on a device that keeps time.
	gpu      *cuda.Stopwatch // nil for the CPU
	machines *machine.Device
}

func openDevice(kind string) (*device, error) {
	switch kind {
	case "cpu":
		isa, err := cpu.ISA()
		return &device{name: fmt.Sprintf("%s, %s, %d threads", processor(), isa.Name, threads()), workloads: cpuWorkloads(), isa: isa.Name}, err
	case "cuda":
		gpu, err := cuda.Open(0)
		if err != nil {
			return nil, err
		}
		timed, err := cuda.NewStopwatch(gpu)
		return &device{name: gpu.Name, workloads: gpuWorkloads(), gpu: timed, machines: machine.NewDevice(timed)}, err
	default:
		return nil, fmt.Errorf("-device is %q; want cpu or cuda", kind)
	}
}

func processor() string {
	info, _ := os.ReadFile("/proc/cpuinfo") // only Linux has it
	if m := regexp.MustCompile(`cpu family\s*: (.*)\nmodel\s*: (.*)\nmodel name\s*: (.*)`).FindSubmatch(info); m != nil {
		return fmt.Sprintf("%s (family %s, model %s)", m[3], m[1], m[2])
	}
	return runtime.GOARCH
}

// machine compiles a graph. On a GPU all its tensors stay there.
func (d *device) machine(g *graph) (gorgonia.VM, error) {
	part := g.ExprGraph
	if g.rewritten {
		part = fuse.Prune(part)
	}
	if d.gpu == nil && g.compiled {
		return ops.Compile(part)
	}
	if d.gpu == nil {
		return gorgonia.NewTapeMachine(part), nil
	}
	// With the upstream gradient at hand, an elementwise op's two passes would fuse into one, as they never do in a model.
	return machine.New(d.machines, part, machine.Config{Keep: g.tensors, Skip: []string{"fuse"}})
}

// time runs a step, and gives its wall time on the CPU, or its time on the GPU.
func (d *device) time(step func() error) (time.Duration, error) {
	if d.gpu != nil {
		return d.gpu.Time(step)
	}
	start := time.Now()
	err := step()
	return time.Since(start), err
}

func (d *device) planOf(y *node) (ops.Plan, error) {
	if d.gpu == nil {
		return ops.PlanOf(y)
	}
	problem, err := adapter.ProblemOf(y)
	if err != nil {
		return ops.PlanAuto, err
	}
	plan, err := d.gpu.PlanFor(*problem)
	return ops.Plan(plan), err
}

// allocated counts bytes: those ever allocated on the CPU, or those now held on a GPU.
func (d *device) allocated() int {
	if d.gpu != nil {
		return d.gpu.Allocated()
	}
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int(m.TotalAlloc)
}

func (d *device) close() error {
	if d.gpu == nil {
		return nil
	}
	return d.gpu.Close()
}
