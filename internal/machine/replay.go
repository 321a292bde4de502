package machine

import (
	"errors"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Replay is the name in Config.Skip that has a device launch every kernel by itself.
const Replay = "replay"

// stretch is the most steps in a row that the device can replay, or one step that needs the host.
type stretch struct {
	run    kernel.Task
	replay kernel.Replay // or nil
}

func (m *Machine) runSteps() error {
	if err := m.runUndeferred(); err != nil {
		return err
	}
	return m.deferred.Settle()
}

// runUndeferred leaves the deferred casts pending. They are the last stretch, even if there are none.
func (m *Machine) runUndeferred() error {
	if m.stretches == nil {
		m.listStretches()
	}
	for _, s := range m.stretches[:len(m.stretches)-1] {
		if err := s.run(); err != nil {
			return err
		}
	}
	m.deferred.Pending.Store(len(m.gradientCasts) > 0)
	return nil
}

func (m *Machine) runDeferred() error { return m.stretches[len(m.stretches)-1].run() }

func runEach(steps []*step) error {
	for _, s := range steps {
		if err := s.run(); err != nil {
			return err
		}
	}
	return nil
}

func (m *Machine) listStretches() {
	undeferred := len(m.steps) - len(m.gradientCasts)
	for rest := m.steps[:undeferred]; len(rest) > 0; {
		length := slices.IndexFunc(rest, func(s *step) bool { return s.needsHost })
		if length < 0 {
			length = len(rest)
		}
		length = max(length, 1)
		m.stretches, rest = append(m.stretches, m.newStretch(rest[:length])), rest[length:]
	}
	m.stretches = append(m.stretches, m.newStretch(m.steps[undeferred:]))
}

func (m *Machine) newStretch(steps []*step) stretch {
	run := func() error { return runEach(steps) }
	if !m.replays || len(steps) == 0 || steps[0].needsHost {
		return stretch{run: run}
	}
	replay := m.device.queue.NewReplay(run)
	return stretch{replay.Run, replay}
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
