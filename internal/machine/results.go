package machine

import (
	"fmt"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// result is a node that has a value after a run.
type result struct {
	node     *Node
	slot     *slot
	resident *value.Resident // if it stays on the device
	host     kernel.Buffer
}

// publish binds the results. All scalars cross in one copy.
func (m *Machine) publish() error {
	var scalars kernel.Buffer
	if m.scalarBlock.Present() {
		scalars = kernel.NewHost(kernel.Uint8, m.scalarBlock.Len)
		if err := m.device.Download(scalars, m.scalarBlock); err != nil {
			return err
		}
	}
	for _, r := range m.results {
		var v gorgonia.Value
		switch spec := r.slot.spec; {
		case r.resident != nil:
			r.resident.Buffer, v = r.slot.buffer, r.resident
		case r.slot.scalar >= 0:
			v = spec.Wrap(scalarAt(scalars, r.slot))
		case m.device.isHost() && !r.slot.External:
			v = spec.Wrap(r.slot.buffer)
		default:
			if !r.host.Present() {
				r.host = spec.NewHost()
			}
			if err := m.device.Download(r.host, r.slot.buffer); err != nil {
				return err
			}
			v = spec.Wrap(r.host)
		}
		if err := gorgonia.UnsafeLet(r.node, v); err != nil {
			return err
		}
	}
	for _, n := range m.dropped {
		if _, marked := n.Value().(notKept); !marked && n.Value() != nil {
			if err := gorgonia.UnsafeLet(n, notKept{n}); err != nil {
				return err
			}
		}
	}
	m.gradients.Attach()
	return m.accumulate()
}

// accumulate adds to any dual value that an earlier machine left on an input,
// because Node.Grad reads that in preference to the gradient node.
func (m *Machine) accumulate() error {
	for _, in := range m.inputs {
		grad := m.slots[in.node.Deriv()]
		if grad == nil || !native.HasDualValue(in.node) {
			continue
		}
		host := grad.spec.NewHost()
		total, err := in.node.Grad()
		if err == nil {
			err = m.device.Download(host, grad.buffer)
		}
		if err == nil {
			err = value.AddTo(in.slot.spec, total, host)
		}
		if err != nil {
			return fmt.Errorf("the gradient of %s: %w", in.node.Name(), err)
		}
	}
	return nil
}

// notKept replaces what an earlier machine left on a node that this one gives no value.
type notKept struct{ node *Node }

func (v notKept) Shape() tensor.Shape { return v.node.Shape() }
func (v notKept) Dtype() tensor.Dtype { return v.node.Dtype() }
func (notKept) Size() int             { return 0 }
func (notKept) Data() any             { return nil }
func (notKept) Uintptr() uintptr      { return 0 }
func (notKept) MemSize() uintptr      { return 0 }
func (notKept) Format(s fmt.State, _ rune) {
	_, _ = fmt.Fprint(s, "(not kept by the machine; use gorgonia.Read)")
}
