package machine

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/program"
	"github.com/fusegrad/fusegrad/internal/value"
)

// HalfCopies is the name in Config.Skip that has every run cast the weights anew, and widen their gradients at once.
const HalfCopies = "half copies"

// weightCast is an instruction that only rounds kept weights to a half type. Its result outlasts
// the run, and a solver may keep it current, so it runs only after some other change to the weights.
// On the host there is none, since a tensor may be written to without a trace.
type weightCast struct {
	step    *step
	weights []*input
	copies  []*value.HalfCopy // one for each of weights
}

// hoistCasts moves the casts of weights to the start of the program, in the order of m.casts, and makes their results last.
// As a rule that costs no memory, since the backward pass reads them, and they are alive at the peak anyway.
func (m *Machine) hoistCasts(bytes int) {
	weights := map[*program.Value]*input{}
	for _, in := range m.inputs {
		if m.isMasterWeight(in) {
			weights[in.slot.Value] = in
		}
	}
	var casts, rest program.Program
	for _, in := range m.program {
		c := asWeightCast(in, weights)
		if c == nil {
			rest = append(rest, in)
			continue
		}
		in.Writes[0].Role = program.Constant
		casts, m.casts = append(casts, in), append(m.casts, c)
	}
	if m.adoptIfNoLarger(slices.Concat(casts, rest), bytes) {
		return
	}
	for _, in := range casts {
		in.Writes[0].Role = program.Temporary
	}
	m.casts = nil
}

// moveCasts lets a solver take over the casts of the weights and of their gradients.
func (m *Machine) moveCasts() {
	if !slices.ContainsFunc(m.inputs, m.isMasterWeight) {
		return
	}
	bytes := program.Plan(m.program).Bytes
	m.hoistCasts(bytes)
	m.sinkGradientCasts(bytes)
}

func (m *Machine) isMasterWeight(in *input) bool {
	return in.kept && in.slot.Type == kernel.Float32 && m.slots[in.node.Deriv()] != nil
}

// adoptIfNoLarger makes p the program, if its arena is about as small as bytes. It is larger
// where a model's weights outweigh its activations, and then memory matters more than the casts.
func (m *Machine) adoptIfNoLarger(p program.Program, bytes int) bool {
	const slack = 16 << 20
	if program.Plan(p).Bytes > bytes+slack {
		return false
	}
	m.program = p
	return true
}

func asWeightCast(in program.Instruction, weights map[*program.Value]*input) *weightCast {
	if in.Ordered || len(in.Reads) == 0 || len(in.Writes) != 1 || in.Writes[0].Role != program.Temporary || !in.Writes[0].Type.IsHalf() {
		return nil
	}
	c := new(weightCast)
	var reads []kernel.Buffer
	for i, v := range in.Reads {
		if weights[v] == nil {
			return nil
		}
		c.weights, c.copies = append(c.weights, weights[v]), append(c.copies, new(value.HalfCopy))
		reads = append(reads, standIn(v, i))
	}
	if destinations(in.Op, reads, standIn(in.Writes[0], len(reads))) == nil {
		return nil
	}
	return c
}

// standIn is a buffer for the i-th operand that has an address, but no memory.
func standIn(v *program.Value, i int) kernel.Buffer {
	return kernel.Buffer{Type: v.Type, Len: v.Len(), Device: uint64(i+1) << 48}
}

// destinations gives the part of write that op casts each read to, or nil if op does anything else.
func destinations(op program.Op, reads []kernel.Buffer, write kernel.Buffer) (parts []kernel.Buffer) {
	call := op.Call(slices.Clip(reads), []kernel.Buffer{write})
	calls, ok := call.(kernel.Sequence)
	if !ok {
		calls = kernel.Sequence{call}
	}
	if len(calls) != len(reads) {
		return nil
	}
	for i, call := range calls {
		cast, ok := call.(kernel.Cast)
		if !ok || cast.Src != reads[i] {
			return nil
		}
		parts = append(parts, cast.Dst)
	}
	return parts
}

func (m *Machine) halfCopyBytes() (n int) {
	for _, in := range m.program[:len(m.casts)] {
		n += in.Writes[0].Bytes()
	}
	return n
}

// refreshCasts runs those that are out of date, and offers all their results to the next solver.
func (m *Machine) refreshCasts() error {
	for _, c := range m.casts {
		if !c.isCurrent() {
			if err := m.recast(c); err != nil {
				return err
			}
		}
		for i, in := range c.weights {
			if r := in.boundMirror(); r != nil {
				r.Half = c.copies[i]
			}
		}
	}
	return nil
}

func (c *weightCast) isCurrent() bool {
	return slices.EqualFunc(c.copies, c.weights, func(h *value.HalfCopy, in *input) bool { return h.IsCurrent(in.boundMirror()) })
}

func (m *Machine) recast(c *weightCast) error {
	c.disown()
	s := c.step
	if s.task == nil || !s.isCurrent() {
		if err := m.prepareStep(s); err != nil {
			return s.blame(err)
		}
	}
	if err := s.run(); err != nil {
		return err
	}
	for i, part := range destinations(s.Op, s.buffers[:len(s.Reads)], s.buffers[len(s.Reads)]) {
		if r := c.weights[i].boundMirror(); r != nil {
			*c.copies[i] = value.HalfCopy{Buffer: part, Of: r, Version: r.Version}
		}
	}
	return nil
}

// disown keeps solvers from writing to the copies.
func (c *weightCast) disown() {
	for _, h := range c.copies {
		*h = value.HalfCopy{}
	}
}
