package machine

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/program"
)

// Pass is a named step from a lowered program to the one that runs.
type Pass struct {
	Name string
	run  func(program.Program, target) program.Program
}

// target is what a pass may need to know of the machine.
type target struct {
	onHost, limited bool
	fuser           kernel.Fuser // or nil
}

// whereTaken is for a pass that makes the calls of a kernel.Fuser.
func whereTaken(pass func(program.Program, kernel.Fuser) program.Program) func(program.Program, target) program.Program {
	return func(p program.Program, t target) program.Program {
		if t.fuser == nil {
			return p
		}
		return pass(p, t.fuser)
	}
}

func anywhere(pass func(program.Program) program.Program) func(program.Program, target) program.Program {
	return func(p program.Program, _ target) program.Program { return pass(p) }
}

// Passes are in the order in which they run. Scheduling comes before fusion too, so that a sum of gradients is
// not joined into one instruction that needs all its terms at once. Epilogues depend on whether there is a memory
// limit, so no pass that may change a bit comes after them. They do come before "add and norm", which saves less.
var Passes = []Pass{
	{"dead code", anywhere(program.DropDeadCode)},
	{"views", anywhere(program.FoldViews)},
	{"fused calls", whereTaken(program.FuseBeforeJoining)},
	{"products", anywhere(program.JoinProducts)},
	{"views", anywhere(program.FoldViews)},
	{"fused calls", whereTaken(program.FuseAfterJoining)},
	{"strides", anywhere(program.UseStrides)},
	{"schedule", anywhere(program.Schedule)},
	{"fuse", anywhere(program.Fuse)},
	{"side by side", anywhere(program.WriteSideBySide)},
	{"norm gradient and add", anywhere(program.FuseAddsIntoNormGradients)},
	{"norm gradient and sum", anywhere(program.FuseSumsIntoNormGradients)},
	{"schedule", anywhere(program.Schedule)},
	{"map and sum", anywhere(program.FuseSumsIntoMaps)},
	{"epilogues", addEpilogues},
	{"add and norm", anywhere(program.FuseAddsIntoNorms)},
}

// How many flops take as long as moving a byte, roughly. They only rank what is cheap to recompute.
const hostBalance, deviceBalance = 10, 200

func optimise(p program.Program, d *Device, config Config) (program.Program, error) {
	t := target{onHost: d.isHost(), limited: config.MemoryLimit != nil}
	t.fuser, _ = d.Device.(kernel.Fuser)
	for _, pass := range Passes {
		if !slices.Contains(config.Skip, pass.Name) {
			p = pass.run(p, t)
		}
	}
	switch {
	case config.MemoryLimit == nil:
		return p, nil
	case *config.MemoryLimit < 0:
		return nil, fmt.Errorf("the memory limit is %d bytes; want 0 or more", *config.MemoryLimit)
	case t.onHost:
		return program.Recompute(p, *config.MemoryLimit, hostBalance)
	default:
		return program.Recompute(p, *config.MemoryLimit, deviceBalance)
	}
}
