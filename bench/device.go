package main

import (
	"fmt"
	"os"
	"regexp"
	"runtime"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/cuda"
	"github.com/fusegrad/fusegrad/ops/fuse"
)

// device is where the graphs run.
type device struct {
	name      string
	workloads []workload
	gpu       *cuda.Device // nil for the CPU
}

func openDevice(kind string) (*device, error) {
	switch kind {
	case "cpu":
		isa, err := cpu.ISA()
		return &device{name: fmt.Sprintf("%s, %s, %d threads", processor(), isa.Name, threads()), workloads: cpuWorkloads()}, err
	case "cuda":
		gpu, err := cuda.Open(0)
		if err != nil {
			return nil, err
		}
		return &device{name: gpu.Name(), workloads: gpuWorkloads(), gpu: gpu}, nil
	default:
		return nil, fmt.Errorf("-device is %q; want cpu or cuda", kind)
	}
}

func processor() string {
	info, _ := os.ReadFile("/proc/cpuinfo") // only Linux has it
	if m := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(info); m != nil {
		return string(m[1])
	}
	return runtime.GOARCH
}

// machine compiles a graph. On a GPU all its tensors stay there.
func (d *device) machine(g *graph) (gorgonia.VM, error) {
	part := g.ExprGraph
	if g.rewritten {
		part = fuse.Prune(part)
	}
	if d.gpu == nil {
		return gorgonia.NewTapeMachine(part), nil
	}
	return d.gpu.NewMachine(part, cuda.KeepOnDevice(g.tensors...))
}

func (d *device) planOf(y *node) (ops.Plan, error) {
	if d.gpu == nil {
		return ops.PlanOf(y)
	}
	return d.gpu.PlanOf(y)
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
