package machine

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/program"
)

// addEpilogues tells the pass which epilogues the back end gains by.
func addEpilogues(p program.Program, t target) program.Program {
	return program.AddEpilogues(p, func(c kernel.MatMul) bool {
		if !t.onHost {
			addend, _ := c.Addend()
			return addend.Present()
		}
		// The CPU runs any formula, with the same bits. But under a limit, a Map
		// whose input is kept is worth more as something that is cheap to compute again.
		return !t.limited || slices.Contains(c.Epilogue.Out, c.C) && len(c.Epilogue.Out) == 1
	})
}
