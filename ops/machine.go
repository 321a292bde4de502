package ops

import (
	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/option"
)

// Machine runs one graph on the CPU, as a program that has been fused and planned as a whole. It is a [gorgonia.VM].
//
// After a run these have values: every scalar, every node that nothing reads, the inputs' gradients
// and the targets of gorgonia.Read. Other values share memory, or are never stored. Gradients are those of the last run.
type Machine struct{ m *machine.Machine }

var _ gorgonia.VM = (*Machine)(nil)

// MachineOption changes [Compile] from its default.
type MachineOption func(*machine.Config) error

// WithMemoryLimit bounds the bytes that the machine holds beyond the graph's inputs and results. To fit, it
// computes some values twice, with the same results bit for bit. If that is not enough, the error gives
// the least limit that would do. An op's own scratch memory, as of [WithScratchLimit], is apart from this.
func WithMemoryLimit(bytes int) MachineOption {
	return func(c *machine.Config) error {
		c.MemoryLimit = &bytes
		return nil
	}
}

// Compile returns a machine for g. Each chain of elementwise ops, Gorgonia's or ours, becomes one pass over
// memory, and values that are never needed at the same time share it. Half types need nothing more.
// Call gorgonia.Grad first.
func Compile(g *gorgonia.ExprGraph, opts ...MachineOption) (*Machine, error) {
	return compile("ops.Compile", g, opts)
}

// NewMachine is [Compile] with no option.
func NewMachine(g *gorgonia.ExprGraph) (gorgonia.VM, error) {
	m, err := compile("ops.NewMachine", g, nil)
	if err != nil {
		return nil, err
	}
	return m, nil
}

func compile(name string, g *gorgonia.ExprGraph, opts []MachineOption) (*Machine, error) {
	var config machine.Config
	if err := option.Apply(&config, opts); err != nil {
		return nil, invalid(name, err)
	}
	m, err := machine.New(machine.NewHost(), g, config)
	if err != nil {
		return nil, invalid(name, err)
	}
	return &Machine{m}, nil
}

// RunAll runs the graph once.
func (m *Machine) RunAll() error { return m.m.RunAll() }

// Train is RunAll and then solver.Step(model). If the run fails, there is no step.
func (m *Machine) Train(solver gorgonia.Solver, model []gorgonia.ValueGrad) error {
	return m.m.Train(solver, model)
}

// Reset does nothing, since every run starts from the beginning.
func (m *Machine) Reset() {}

// Close ends the machine's use of its memory.
func (m *Machine) Close() error { return m.m.Close() }

// String gives the machine's program, an instruction to a line.
func (m *Machine) String() string { return m.m.String() }

// Bytes is the memory that the machine holds: its results, constants and intermediate values.
func (m *Machine) Bytes() int { return m.m.Bytes() }

// IntermediateBytes is the part of Bytes that [WithMemoryLimit] bounds.
func (m *Machine) IntermediateBytes() int { return m.m.IntermediateBytes() }

// Profile is RunAll, with each instruction timed. Run the machine once before, so that its memory is warm.
func (m *Machine) Profile() (profile Profile, err error) {
	timings, err := m.m.Profile()
	for _, t := range timings {
		profile = append(profile, Timing(t))
	}
	return profile, err
}
