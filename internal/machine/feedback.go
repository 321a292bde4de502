package machine

import (
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// A result lies in memory that the next run reuses. So an input that has been
// given a result of the same machine is bound to a copy before that run starts.

// detach binds the input to a copy of its value, if that is in the machine's own memory.
func (m *Machine) detach(in *input) error {
	v := in.node.Value()
	if r, ok := v.(*value.Resident); ok {
		return m.detachOnDevice(in, r)
	}
	storage := value.Storage(v)
	if storage == in.harmless {
		return nil
	}
	if !m.writesOnHost(storage) {
		in.harmless = storage
		return nil
	}
	var host kernel.Buffer
	if err := in.copyValue(&host); err != nil {
		return err
	}
	return gorgonia.Let(in.node, in.slot.spec.Wrap(host))
}

func (m *Machine) writesOnHost(storage kernel.Buffer) bool {
	return m.device.isHost() && slices.ContainsFunc(m.memory, storage.Overlaps) ||
		slices.ContainsFunc(m.results, func(r *result) bool { return r.host.Overlaps(storage) })
}

// detachOnDevice uses two copies by turns, since another input may have been given this one's last value.
func (m *Machine) detachOnDevice(in *input, r *value.Resident) error {
	if r == in.copies[1] {
		in.copies[0], in.copies[1] = r, in.copies[0]
	}
	if r == in.copies[0] || !m.residents[r] {
		return nil
	}
	if err := in.slot.spec.Check(r); err != nil {
		return err
	}
	if err := r.Deferred.Settle(); err != nil {
		return err
	}
	next := in.copies[1]
	if next == nil {
		buffer, err := m.device.Alloc(r.Buffer.Type, r.Buffer.Len)
		if err != nil {
			return fmt.Errorf("does not fit: %w", err)
		}
		next = &value.Resident{Spec: in.slot.spec, Device: m.device.Device, Buffer: buffer}
		m.memory, m.residents[next] = append(m.memory, buffer), true
	}
	in.copies = [2]*value.Resident{next, in.copies[0]}
	if err := m.device.Run(in.node.Name(), kernel.Copy{Src: r.Buffer, Dst: next.Buffer}); err != nil {
		return err
	}
	return gorgonia.Let(in.node, next)
}

// shieldFromReads makes a run on the host use a copy of an input that a Read will fill on the way.
func (m *Machine) shieldFromReads(in *input) error {
	if !m.device.isHost() || !m.readFills(in.slot.buffer) {
		return nil
	}
	err := in.copyValue(&in.packing)
	in.slot.buffer = in.packing
	return err
}

// readFills reports whether a Read writes to some host memory during a run.
func (m *Machine) readFills(host kernel.Buffer) bool {
	return slices.ContainsFunc(m.readTargets, func(into *gorgonia.Value) bool { return value.Storage(*into).Overlaps(host) })
}

// copyValue packs the input's host value into *dst, which is allocated if absent.
func (in *input) copyValue(dst *kernel.Buffer) error {
	src, err := in.slot.spec.Read(in.node.Value(), dst)
	if err != nil {
		return err
	}
	if !dst.Present() {
		*dst = in.slot.spec.NewHost()
	}
	copy(kernel.Elements[byte](*dst), kernel.Elements[byte](src))
	return nil
}
