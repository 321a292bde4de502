package ops

import (
	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/machine"
)

// NewMachine returns a machine for the CPU that plans memory, as the GPU's does: values that
// are never needed at the same time share it. That suits a deep model, for which
// Gorgonia's tape machine keeps a buffer for every op. Half types need nothing more on it.
//
// After a run these have values: every scalar, every node that nothing reads, the inputs'
// gradients and the targets of gorgonia.Read. Gradients are those of the last run. Call gorgonia.Grad first.
// The next run reuses their memory, but any of them may be bound to an input for it.
func NewMachine(g *gorgonia.ExprGraph) (gorgonia.VM, error) {
	m, err := machine.New(machine.NewHost(), g, machine.Config{})
	if err != nil {
		return nil, invalid("ops.NewMachine", err)
	}
	return m, nil
}
