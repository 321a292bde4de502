package machine

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/program"
)

// addEpilogues is the pass named "epilogues". Unlike the others it depends on the back end.
func addEpilogues(p program.Program, onHost bool, config Config) program.Program {
	if slices.Contains(config.Skip, "epilogues") {
		return p
	}
	return program.AddEpilogues(p, func(c kernel.MatMul) bool {
		if !onHost {
			addend, _ := c.Addend()
			return addend.Present()
		}
		// The CPU runs any formula, with the same bits. But under a limit, a Map
		// whose input is kept is worth more as something that is cheap to compute again.
		return config.MemoryLimit == nil || slices.Contains(c.Epilogue.Out, c.C) && len(c.Epilogue.Out) == 1
	})
}
