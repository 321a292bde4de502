package machine

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/program"
)

// step is an instruction that has been prepared for the buffers of its operands.
type step struct {
	*program.Instruction
	places  []*kernel.Buffer // of the reads, and then the writes
	buffers []kernel.Buffer  // what was at those places when it was prepared
	task    kernel.Task
}

// plannedOp is an op whose plan the user may change between runs.
type plannedOp struct {
	sweep    *kernel.Sweep
	prepared kernel.Planning
}

func (m *Machine) listSteps() {
	for i := range m.program {
		s := &step{Instruction: &m.program[i]}
		for _, v := range slices.Concat(s.Reads, s.Writes) {
			s.places = append(s.places, m.places[v])
		}
		m.steps = append(m.steps, s)
	}
}

// prepare brings the steps up to date with their buffers and plans. It passes over those with an input that is not bound yet.
func (m *Machine) prepare() error {
	replanned := false
	for i := range m.planned {
		op := &m.planned[i]
		replanned = replanned || op.prepared != op.sweep.Planning
		op.prepared = op.sweep.Planning
	}
	for _, s := range m.steps {
		if s.task != nil && !replanned && s.isCurrent() {
			continue
		}
		if err := s.prepare(m.device.Device); err != nil {
			return s.blame(err)
		}
	}
	return nil
}

func (s *step) isCurrent() bool {
	return slices.EqualFunc(s.places, s.buffers, func(place *kernel.Buffer, b kernel.Buffer) bool { return *place == b })
}

func (s *step) prepare(d kernel.Device) (err error) {
	s.task, s.buffers = nil, make([]kernel.Buffer, len(s.places))
	for i, place := range s.places {
		if !place.Present() {
			return nil
		}
		s.buffers[i] = *place
	}
	reads := len(s.Reads)
	call := s.Op.Call(s.buffers[:reads:reads], s.buffers[reads:])
	name := nameOf(s.Op)
	if preparer, ok := d.(kernel.Preparer); ok {
		s.task, err = preparer.Prepare(name, call)
		return err
	}
	s.task = func() error { return d.Run(name, call) }
	return nil
}

func (s *step) run() error {
	if err := s.task(); err != nil {
		return s.blame(err)
	}
	return nil
}

func (s *step) blame(err error) error { return fmt.Errorf("%s: %w", nameOf(s.Op), err) }

// nameOf is what errors call an op.
func nameOf(op program.Op) string {
	if named, ok := op.(interface{ Name() string }); ok {
		return named.Name()
	}
	return op.String()
}
