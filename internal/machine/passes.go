package machine

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/program"
)

// Pass is a named step from a lowered program to the one that runs.
type Pass struct {
	Name string
	Run  func(program.Program) program.Program
}

// Passes are in the order in which they run. Scheduling comes before fusion too, so that a sum
// of gradients is not joined into one instruction that needs all its terms at once.
var Passes = []Pass{
	{"dead code", program.DropDeadCode},
	{"views", program.FoldViews},
	{"products", program.JoinProducts},
	{"views", program.FoldViews},
	{"strides", program.UseStrides},
	{"schedule", program.Schedule},
	{"fuse", program.Fuse},
	{"side by side", program.WriteSideBySide},
	{"norm gradient and add", program.FuseAddsIntoNormGradients},
	{"norm gradient and sum", program.FuseSumsIntoNormGradients},
	{"schedule", program.Schedule},
}

// latePasses take the Maps that no product has taken, since an epilogue saves more.
var latePasses = []Pass{
	{"add and norm", program.FuseAddsIntoNorms},
	{"map and sum", program.FuseSumsIntoMaps},
}

// How many flops take as long as moving a byte, roughly. They only rank what is cheap to recompute.
const hostBalance, deviceBalance = 10, 200

func optimise(p program.Program, onHost bool, config Config) (program.Program, error) {
	for _, pass := range Passes {
		if !slices.Contains(config.Skip, pass.Name) {
			p = pass.Run(p)
		}
	}
	p = addEpilogues(p, onHost, config)
	for _, pass := range latePasses {
		if !slices.Contains(config.Skip, pass.Name) {
			p = pass.Run(p)
		}
	}
	switch {
	case config.MemoryLimit == nil:
		return p, nil
	case *config.MemoryLimit < 0:
		return nil, fmt.Errorf("the memory limit is %d bytes; want 0 or more", *config.MemoryLimit)
	case onHost:
		return program.Recompute(p, *config.MemoryLimit, hostBalance)
	default:
		return program.Recompute(p, *config.MemoryLimit, deviceBalance)
	}
}
