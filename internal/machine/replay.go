package machine

import (
	"errors"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Replay, in Config.Skip, has a device launch every kernel by itself.
const Replay = "replay"

// stretch is the most steps in a row that the device can replay, or one step that needs the host.
type stretch struct {
	run    kernel.Task
	replay kernel.Replay // or nil
}

func (m *Machine) runSteps() error {
	if !m.replays {
		return runEach(m.steps)
	}
	if m.stretches == nil {
		m.listStretches()
	}
	for _, s := range m.stretches {
		if err := s.run(); err != nil {
			return err
		}
	}
	return nil
}

func runEach(steps []*step) error {
	for _, s := range steps {
		if err := s.run(); err != nil {
			return err
		}
	}
	return nil
}

func (m *Machine) listStretches() {
	for rest := m.steps; len(rest) > 0; {
		length := slices.IndexFunc(rest, func(s *step) bool { return s.needsHost })
		if length == 0 {
			m.stretches, rest = append(m.stretches, stretch{run: rest[0].run}), rest[1:]
			continue
		}
		if length < 0 {
			length = len(rest)
		}
		steps := rest[:length]
		replay := m.device.queue.NewReplay(func() error { return runEach(steps) })
		m.stretches, rest = append(m.stretches, stretch{replay.Run, replay}), rest[length:]
	}
}

func (m *Machine) dropStretches() (err error) {
	for _, s := range m.stretches {
		if s.replay != nil {
			err = errors.Join(err, s.replay.Close())
		}
	}
	m.stretches = nil
	return err
}
