package machine

import (
	"errors"
	"fmt"
	"unsafe"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Device is a kernel.Device with the host tensors that live on it. Machines
// whose graphs share a tensor share its one mirror. Its state is touched only inside Use.
type Device struct {
	kernel.Device
	queue    kernel.Queue // the same device, or nil
	mirrors  map[unsafe.Pointer]*mirror
	machines map[*Machine]bool
}

type mirror struct {
	*value.Resident
	users int
	// A copy that is fetched for work that is planned on the host, and its Version.
	snapshot        kernel.Buffer
	snapshotVersion int
}

// NewDevice prepares d to run machines.
func NewDevice(d kernel.Device) *Device {
	queue, _ := d.(kernel.Queue)
	return &Device{Device: d, queue: queue, mirrors: map[unsafe.Pointer]*mirror{}, machines: map[*Machine]bool{}}
}

// CloseMachines closes every machine that is still open.
func (d *Device) CloseMachines() error {
	return d.Use(func() error {
		var err error
		for m := range d.machines {
			err = errors.Join(err, m.release())
		}
		return err
	})
}

// mirrorOf returns the mirror that stands for v, if there is one.
func (d *Device) mirrorOf(s value.Spec, v gorgonia.Value) *mirror {
	if r, ok := v.(*value.Resident); ok {
		v = r.Home
	}
	m := d.mirrors[value.Address(v)]
	if m == nil || m.Spec.Dtype != s.Dtype || !value.SameLayout(m.Spec.Shape, s.Shape) || !s.IsPacked(v) {
		return nil
	}
	return m
}

// acquire returns the mirror of host value v, uploading it if it has none.
func (d *Device) acquire(s value.Spec, v gorgonia.Value) (*mirror, error) {
	m := d.mirrorOf(s, v)
	if m == nil {
		host, err := d.current(s, v, new(kernel.Buffer))
		if err != nil {
			return nil, err
		}
		if !s.IsPacked(v) || d.mirrors[host.Host] != nil {
			return nil, errors.New("is a view, which cannot stay on a device; materialize it")
		}
		buffer, err := d.Alloc(s.Type(), s.Len())
		if err != nil {
			return nil, fmt.Errorf("does not fit: %w", err)
		}
		if err := d.Upload(buffer, host); err != nil {
			return nil, errors.Join(err, d.Free(buffer))
		}
		m = &mirror{Resident: &value.Resident{Spec: s, Device: d.Device, Buffer: buffer, Home: v}}
		d.mirrors[host.Host] = m
	}
	m.users++
	return m, nil
}

// current reads host value v, once any mirror of its memory is copied back.
func (d *Device) current(s value.Spec, v gorgonia.Value, spare *kernel.Buffer) (kernel.Buffer, error) {
	for _, m := range d.mirrors {
		if m.Changed && value.Storage(m.Home).Overlaps(value.Storage(v)) {
			if err := d.copyBack(m); err != nil {
				return kernel.Buffer{}, err
			}
		}
	}
	return s.Read(v, spare)
}

func (d *Device) copyBack(m *mirror) error {
	if !m.Changed {
		return nil
	}
	err := m.Spec.Update(m.Home, func(host kernel.Buffer) error { return d.Download(host, m.Buffer) })
	m.Changed = err != nil
	return err
}

// snapshotOf returns m's elements in host memory. They cross only when they have changed.
func (d *Device) snapshotOf(m *mirror) (kernel.Buffer, error) {
	if m.snapshot.Present() && m.snapshotVersion == m.Version {
		return m.snapshot, nil
	}
	host := m.Spec.NewHost()
	if err := d.Download(host, m.Buffer); err != nil {
		return kernel.Buffer{}, err
	}
	m.snapshot, m.snapshotVersion = host, m.Version
	return host, nil
}

// DownloadLater fills host by the time that the next Sync has succeeded.
func (d *Device) DownloadLater(host, src kernel.Buffer) error {
	if d.queue == nil {
		return d.Download(host, src)
	}
	return d.queue.DownloadLater(host, src)
}

func (d *Device) release(m *mirror) error {
	err := d.copyBack(m)
	m.users--
	if m.users == 0 {
		delete(d.mirrors, value.Address(m.Home))
		err = errors.Join(err, d.Free(m.Buffer))
		m.Buffer = kernel.Buffer{}
	}
	return err
}
