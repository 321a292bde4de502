package machine

import (
	"errors"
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
	// needsHost says that the host takes part in the work, which therefore cannot be replayed with its neighbours.
	needsHost bool
	planned   *plannedWork // if the work has a planner
}

// plannedOp is an op whose plan the user may change between runs.
type plannedOp struct {
	problem  *kernel.Problem
	prepared kernel.Planning
}

func (m *Machine) listSteps() {
	for i := range m.program {
		s := &step{Instruction: &m.program[i]}
		for _, v := range slices.Concat(s.Reads, s.Writes) {
			s.places = append(s.places, m.places[v])
		}
		if i < len(m.casts) {
			m.casts[i].step = s
		} else {
			m.steps = append(m.steps, s)
		}
	}
}

// prepare brings the steps up to date with their buffers and plans. It passes over those with an input that is not bound yet.
func (m *Machine) prepare() error {
	replanned := false
	for i := range m.planned {
		op := &m.planned[i]
		replanned = replanned || op.prepared != op.problem.Planning
		op.prepared = op.problem.Planning
	}
	for _, s := range m.steps {
		if s.task != nil && !replanned && s.isCurrent() {
			continue
		}
		if err := errors.Join(m.dropStretches(), m.prepareStep(s)); err != nil {
			return s.blame(err)
		}
	}
	return nil
}

func (s *step) isCurrent() bool {
	return slices.EqualFunc(s.places, s.buffers, func(place *kernel.Buffer, b kernel.Buffer) bool { return *place == b })
}

func (m *Machine) prepareStep(s *step) (err error) {
	if err := s.planned.drop(); err != nil {
		return err
	}
	s.task, s.planned, s.buffers = nil, nil, make([]kernel.Buffer, len(s.places))
	for i, place := range s.places {
		if !place.Present() {
			return nil
		}
		s.buffers[i] = *place
	}
	reads := len(s.Reads)
	call := s.Op.Call(s.buffers[:reads:reads], s.buffers[reads:])
	s.needsHost = hasProcedure(call)
	procedure, _ := call.(kernel.Procedure)
	executor, isExecutor := m.device.Device.(kernel.Executor)
	if procedure.NewPlanner != nil && isExecutor {
		s.planned = m.newPlannedWork(executor, program.NameOf(s.Op), procedure.NewPlanner())
		s.task = s.planned.run
	} else {
		s.task, err = m.device.prepare(program.NameOf(s.Op), call)
	}
	if err == nil && s.needsHost && m.device.queue != nil {
		s.task = m.withHostCopies(s, s.task)
	}
	return err
}

func hasProcedure(call kernel.Call) bool {
	if calls, ok := call.(kernel.Sequence); ok {
		return slices.ContainsFunc(calls, hasProcedure)
	}
	_, ok := call.(kernel.Procedure)
	return ok
}

func (d *Device) prepare(op string, call kernel.Call) (kernel.Task, error) {
	if preparer, ok := d.Device.(kernel.Preparer); ok {
		return preparer.Prepare(op, call)
	}
	return func() error { return d.Run(op, call) }, nil
}

func (s *step) run() error {
	if err := s.task(); err != nil {
		return s.blame(err)
	}
	return nil
}

func (s *step) blame(err error) error { return fmt.Errorf("%s: %w", program.NameOf(s.Op), err) }
