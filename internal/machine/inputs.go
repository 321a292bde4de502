package machine

import (
	"errors"
	"fmt"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// input is a leaf. Unless it is kept, its value is uploaded on every run, since
// the user may have changed the tensor without a Let.
type input struct {
	node    *Node
	slot    *slot
	kept    bool
	mirror  *mirror
	staging kernel.Buffer // on the device
	private kernel.Buffer // on the device, for a value that is another machine's result
	packing kernel.Buffer // on the host, for a view
	home    gorgonia.Value
	onHost  kernel.Buffer // what was uploaded for this run, if anything

	harmless kernel.Buffer      // the host memory that was last found to be none of the machine's
	copies   [2]*value.Resident // of this machine's results, the newest first
}

// bind points the input's slot at its current value.
func (m *Machine) bind(in *input) error {
	err := in.bind(m.device)
	if err == nil {
		err = m.shieldFromReads(in)
	}
	if err != nil {
		return in.blame(err)
	}
	return nil
}

func (in *input) blame(err error) error { return fmt.Errorf("the value of %s %w", in.node.Name(), err) }

func (in *input) bind(d *Device) (err error) {
	v := in.node.Value()
	in.onHost = kernel.Buffer{}
	switch r, resident := v.(*value.Resident); {
	case d.isHost():
		in.slot.buffer, err = in.slot.spec.Read(v, &in.packing)
	case resident:
		err = in.bindResident(d, r)
	case in.kept:
		err = in.adopt(d, v)
	default:
		err = in.upload(d, v)
	}
	return err
}

func (in *input) bindResident(d *Device, r *value.Resident) error {
	if r.Device != d.Device {
		return errors.New("is on another device")
	}
	if err := in.slot.spec.Check(r); err != nil {
		return err
	}
	if in.kept && r.Home != nil && (in.mirror == nil || in.mirror.Resident != r) {
		return in.adopt(d, r.Home)
	}
	if r.Home != nil || r == in.copies[0] {
		in.slot.buffer = r.Buffer
		return nil
	}
	if err := r.Deferred.Settle(); err != nil {
		return err
	}
	// Another machine's result may be freed, or change, while this one's results still point at it.
	if !in.private.Present() {
		var err error
		if in.private, err = d.Alloc(r.Buffer.Type, r.Buffer.Len); err != nil {
			return fmt.Errorf("does not fit: %w", err)
		}
	}
	in.slot.buffer = in.private
	return d.Run(in.node.Name(), kernel.Copy{Src: r.Buffer, Dst: in.private})
}

// adopt makes host value v resident, and binds the node to its mirror.
func (in *input) adopt(d *Device, v gorgonia.Value) error {
	if m := in.mirror; m != nil && d.mirrorOf(in.slot.spec, v) == m {
		// A Let of the same tensor: its contents are meant.
		m.Version++
		host, err := m.Spec.Read(v, new(kernel.Buffer))
		if err == nil {
			err = d.Upload(m.Buffer, host)
		}
		if err != nil {
			return err
		}
		m.Changed = false
	} else {
		next, err := d.acquire(in.slot.spec, v)
		if err != nil {
			return err
		}
		in.mirror = next
		if m != nil {
			if err := d.release(m); err != nil {
				return err
			}
		}
	}
	in.slot.buffer, in.home = in.mirror.Buffer, v
	return gorgonia.Let(in.node, in.mirror.Resident)
}

func (in *input) upload(d *Device, v gorgonia.Value) error {
	if m := d.mirrorOf(in.slot.spec, v); m != nil {
		in.slot.buffer = m.Buffer
		return nil
	}
	host, err := d.current(in.slot.spec, v, &in.packing)
	if err != nil {
		return err
	}
	in.slot.buffer, in.onHost = in.staging, host
	return d.Upload(in.staging, host)
}

// boundMirror is the input's mirror, if that is what this run reads.
func (in *input) boundMirror() *value.Resident {
	if in.mirror == nil || in.slot.buffer != in.mirror.Buffer {
		return nil
	}
	return in.mirror.Resident
}

func (in *input) release(d *Device) (err error) {
	if in.private.Present() {
		err = d.Free(in.private)
	}
	m := in.mirror
	if m == nil {
		return err
	}
	in.mirror = nil
	if in.node.Value() == gorgonia.Value(m.Resident) {
		err = errors.Join(err, gorgonia.Let(in.node, in.home))
	}
	return errors.Join(err, d.release(m))
}
