// Package machine runs a Gorgonia graph on a kernel.Device. It lowers the whole graph to a
// program, runs the passes on that, and prepares each instruction once for all runs.
package machine

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/program"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Node is a Gorgonia node.
type Node = gorgonia.Node

// Config adjusts a machine.
type Config struct {
	// Keep lists the nodes whose values stay on the device. So do their gradients.
	Keep gorgonia.Nodes
	// Unpooled gives every value an allocation of its own, so that a memory checker sees overruns.
	Unpooled bool
	// MemoryLimit, if set, bounds the bytes of the intermediate values.
	MemoryLimit *int
	// Skip names passes to leave out, and may name Replay and HalfCopies.
	Skip []string

	rewrite func(*compiled) // after the passes
}

// Machine is a gorgonia.VM.
type Machine struct {
	device *Device
	*compiled
	steps         []*step
	casts         []*weightCast     // run before the steps, and only if they must
	stretches     []stretch         // the steps, in groups; nil after any is prepared anew
	gradientCasts []*value.Resident // what the last steps write, which Train defers
	deferred      *value.Deferred
	replays       bool
	places        map[*program.Value]*kernel.Buffer
	intermediates int
	memory        []kernel.Buffer
	scalarBlock   kernel.Buffer
	closed        bool
}

// New compiles g for d.
func New(d *Device, g *gorgonia.ExprGraph, config Config) (*Machine, error) {
	if g == nil {
		return nil, errors.New("the graph is nil")
	}
	m := &Machine{device: d, replays: d.queue != nil && !slices.Contains(config.Skip, Replay)}
	m.deferred = &value.Deferred{Run: m.runDeferred}
	err := d.Use(func() (err error) {
		defer recoverInto(&err)
		m.compiled, err = compile(d, g, config.Keep)
		if err != nil {
			return err
		}
		m.program, err = optimise(m.program, d, config)
		if err != nil {
			return err
		}
		if config.rewrite != nil {
			config.rewrite(m.compiled)
		}
		if !d.isHost() && config.MemoryLimit == nil && !slices.Contains(config.Skip, HalfCopies) {
			m.moveCasts()
		}
		d.machines[m] = true
		if err = m.load(config.Unpooled); err != nil {
			err = errors.Join(err, m.release())
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return m, nil
}

func (m *Machine) load(unpooled bool) error {
	if err := m.allocate(unpooled); err != nil {
		return err
	}
	for _, c := range m.constants {
		host, err := c.slot.spec.Read(c.value, new(kernel.Buffer))
		if err != nil {
			return fmt.Errorf("a constant %w", err)
		}
		if err := m.device.Upload(c.slot.buffer, host); err != nil {
			return err
		}
	}
	for _, in := range m.inputs {
		if in.kept && in.node.Value() != nil {
			if err := m.bind(in); err != nil {
				return err
			}
		}
	}
	m.listSteps()
	m.locateNarrowGradients()
	return m.prepare()
}

func recoverInto(err *error) {
	if p := recover(); p != nil {
		*err = kernel.Recovered(p)
	}
}

// RunAll runs the graph once and waits for it.
func (m *Machine) RunAll() error { return m.run(m.runSteps) }

// run binds the inputs, has launch start the steps, and publishes the results.
func (m *Machine) run(launch func() error) error {
	return m.device.Use(func() (err error) {
		defer recoverInto(&err)
		if m.closed {
			return errors.New("the machine is closed")
		}
		err = m.bindInputs()
		if err == nil {
			err = launch()
		}
		var scalars kernel.Buffer
		if err == nil && m.scalarBlock.Present() {
			scalars = kernel.NewHost(kernel.Uint8, m.scalarBlock.Len) // new, since a value may lie in it
			err = m.device.DownloadLater(scalars, m.scalarBlock)
		}
		// Sync comes even after an error, so that no fault is left for the next run.
		if err := errors.Join(err, m.device.Sync()); err != nil {
			return err
		}
		return m.publish(scalars)
	})
}

func (m *Machine) bindInputs() error {
	// All before any upload, which may take the memory of a result.
	for _, in := range m.inputs {
		if err := m.detach(in); err != nil {
			return in.blame(err)
		}
	}
	for _, in := range m.inputs {
		if err := m.bind(in); err != nil {
			return err
		}
		if r := in.boundMirror(); r != nil && m.updated[in.node] {
			r.Changed = true
			r.Version++
		}
	}
	m.deferred.Pending.Store(false) // this run replaces those gradients
	if err := m.prepare(); err != nil {
		return err
	}
	return m.refreshCasts()
}

// String gives the program, an instruction to a line.
func (m *Machine) String() string { return m.program.String() }

// Reset does nothing: every RunAll starts from the beginning.
func (m *Machine) Reset() {}

// CopyToHost brings the host tensors of the kept inputs up to date.
func (m *Machine) CopyToHost() error {
	return m.device.Use(func() (err error) {
		for _, in := range m.inputs {
			if in.mirror != nil {
				err = errors.Join(err, m.device.copyBack(in.mirror))
			}
		}
		return err
	})
}

// Close gives the kept inputs their host tensors back, up to date, and frees the rest.
func (m *Machine) Close() error {
	if m.closed {
		return nil
	}
	return m.device.Use(m.release)
}

func (m *Machine) release() (err error) {
	if m.closed {
		return nil
	}
	m.closed = true
	delete(m.device.machines, m)
	m.deferred.Pending.Store(false)
	err = m.dropStretches()
	for _, s := range m.steps {
		err = errors.Join(err, s.planned.drop())
	}
	for _, c := range m.casts {
		c.disown()
	}
	for _, in := range m.inputs {
		err = errors.Join(err, in.release(m.device))
	}
	for r := range m.residents {
		r.Buffer = kernel.Buffer{}
	}
	m.gradients.Detach()
	for _, b := range m.memory {
		err = errors.Join(err, m.device.Free(b))
	}
	m.compiled, m.steps, m.casts, m.places, m.memory = new(compiled), nil, nil, nil, nil
	return err
}

// download returns a slot's value in new host memory.
func (d *Device) download(s value.Spec, b kernel.Buffer) (gorgonia.Value, error) {
	host := s.NewHost()
	err := d.Download(host, b)
	return s.Wrap(host), err
}
