package machine

import (
	"fmt"
	"slices"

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
	header   *tensor.Dense // of the last run
}

// publish binds the results, given a host copy of the scalar block.
func (m *Machine) publish(scalars kernel.Buffer) error {
	for _, r := range m.results {
		v, err := m.valueOf(r, scalars)
		if err == nil && v != r.node.Value() {
			err = gorgonia.UnsafeLet(r.node, v)
		}
		if err != nil {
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

func (m *Machine) valueOf(r *result, scalars kernel.Buffer) (gorgonia.Value, error) {
	switch spec := r.slot.spec; {
	case r.resident != nil:
		r.resident.Buffer = r.slot.buffer
		return r.resident, nil
	case r.slot.scalar >= 0:
		return spec.Wrap(scalarAt(scalars, r.slot)), nil
	case m.device.isHost() && !r.slot.External:
		return r.tensorOver(r.slot.buffer), nil
	default:
		if !r.host.Present() {
			r.host = spec.NewHost()
		}
		return r.tensorOver(r.host), m.device.Download(r.host, r.slot.buffer)
	}
}

// tensorOver keeps the header of the last run, unless the user has reshaped it or Gorgonia has recycled it.
func (r *result) tensorOver(b kernel.Buffer) gorgonia.Value {
	spec := r.slot.spec
	t, _ := r.node.Value().(*tensor.Dense)
	if t == nil || t != r.header || value.Address(t) != b.Host || !slices.Equal(t.Shape(), spec.Shape) || t.IsMaterializable() || !spec.IsPacked(t) {
		v := spec.Wrap(b)
		r.header, _ = v.(*tensor.Dense)
		return v
	}
	return t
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
			err = m.deferred.Settle()
		}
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
