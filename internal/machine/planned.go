package machine

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// plannedWork runs a kernel.Planner. It keeps the calls of the last variant, and repeats them while that lasts.
type plannedWork struct {
	machine  *Machine
	executor kernel.Executor
	op       string
	planner  kernel.Planner
	runIn    func(scratch kernel.Buffer) error // a method value, made once

	variant int
	scratch kernel.Buffer // absent if no calls are kept
	tasks   []kernel.Task
	replay  kernel.Replay // or nil
}

func (m *Machine) newPlannedWork(executor kernel.Executor, op string, planner kernel.Planner) *plannedWork {
	w := &plannedWork{machine: m, executor: executor, op: op, planner: planner}
	w.runIn = w.loadAndRun
	return w
}

func (w *plannedWork) run() error {
	variant, scratchBytes, err := w.planner.Plan(w.executor)
	if err == nil && variant != w.variant {
		w.variant, err = variant, w.drop()
	}
	if err != nil {
		return err
	}
	return w.executor.WithScratch(scratchBytes, w.runIn)
}

func (w *plannedWork) loadAndRun(scratch kernel.Buffer) error {
	if scratch != w.scratch {
		if err := w.prepare(scratch); err != nil {
			return err
		}
	}
	if err := w.planner.Load(w.executor, scratch); err != nil {
		return err
	}
	if w.replay != nil {
		return w.replay.Run()
	}
	return w.runTasks()
}

func (w *plannedWork) prepare(scratch kernel.Buffer) error {
	if err := w.drop(); err != nil {
		return err
	}
	if err := w.planner.Run(w, w.op, scratch); err != nil {
		return err
	}
	w.scratch = scratch
	if w.machine.replays {
		w.replay = w.machine.device.queue.NewReplay(w.runTasks)
	}
	return nil
}

// Run implements kernel.Backend, for the planner. It only prepares the call.
func (w *plannedWork) Run(op string, call kernel.Call) error {
	task, err := w.machine.device.prepare(op, call)
	w.tasks = append(w.tasks, task)
	return err
}

func (w *plannedWork) runTasks() error {
	for _, task := range w.tasks {
		if err := task(); err != nil {
			return err
		}
	}
	return nil
}

// drop forgets the calls. w may be nil.
func (w *plannedWork) drop() (err error) {
	if w == nil {
		return nil
	}
	if w.replay != nil {
		err = w.replay.Close()
	}
	w.scratch, w.tasks, w.replay = kernel.Buffer{}, nil, nil
	return err
}

// withHostCopies lets the task of s see those of its labels and ids that are inputs, without waiting for the device.
func (m *Machine) withHostCopies(s *step, task kernel.Task) kernel.Task {
	inputs := slices.DeleteFunc(slices.Clone(m.inputs), func(in *input) bool {
		overwrites := func(write kernel.Buffer) bool {
			return write.Device == in.slot.buffer.Device && write.Host == in.slot.buffer.Host
		}
		return !in.slot.Type.IsIndex() || !slices.Contains(s.Reads, in.slot.Value) || slices.ContainsFunc(s.buffers[len(s.Reads):], overwrites)
	})
	if len(inputs) == 0 {
		return task
	}
	var copies []kernel.HostCopy
	return func() error {
		copies = copies[:0]
		for _, in := range inputs {
			host, err := m.hostCopyOf(in, s.planned != nil)
			if err != nil {
				return err
			}
			if host.Present() {
				copies = append(copies, kernel.HostCopy{Of: in.slot.buffer, Host: host})
			}
		}
		m.device.queue.SetHostCopies(copies)
		defer m.device.queue.SetHostCopies(nil)
		return task()
	}
}

// hostCopyOf returns what the device has for an input, or an absent buffer. One that
// is kept there is fetched only for a planner, which is sure to look at it.
func (m *Machine) hostCopyOf(in *input, forPlanner bool) (kernel.Buffer, error) {
	switch {
	case in.onHost.Present() && !m.readFills(in.onHost):
		return in.onHost, nil
	case forPlanner && in.boundMirror() != nil:
		return m.device.snapshotOf(in.mirror)
	default:
		return kernel.Buffer{}, nil
	}
}
