package value

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/chewxy/hm"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Resident is a gorgonia.Value in device memory. Reading its data copies it to the host.
type Resident struct {
	Spec   Spec
	Device kernel.Device
	// Buffer is absent once the memory is released. Use it inside Device.Use.
	Buffer kernel.Buffer
	// Home is the host value that it mirrors, if any, and Changed says that
	// Home is out of date.
	Home    gorgonia.Value
	Changed bool
	// Version must rise whenever the elements of a mirror change.
	Version int
	// Half is the copy of the machine that last ran on the mirror. It may be out of date.
	Half *HalfCopy
	// Deferred is set for a gradient that its machine computes in a half type, in Narrow, and
	// may not have widened into Buffer yet. Settle it before Buffer is used.
	Deferred *Deferred
	Narrow   kernel.Buffer
}

// Deferred is work on a device that is put off until someone wants its results.
type Deferred struct {
	Pending atomic.Bool
	Run     kernel.Task
}

// IsPending reports whether d, which may be nil, has yet to run.
func (d *Deferred) IsPending() bool { return d != nil && d.Pending.Load() }

// Settle runs d if it is pending. It is called inside Use.
func (d *Deferred) Settle() error {
	if !d.IsPending() {
		return nil
	}
	err := d.Run()
	d.Pending.Store(err != nil)
	return err
}

// HalfCopy is some weights, rounded to a half type, in a machine's memory. A solver that
// writes it along with the weights spares the machine's next run that cast.
type HalfCopy struct {
	Buffer  kernel.Buffer
	Of      *Resident // or nil
	Version int
}

// IsCurrent reports whether h, which may be nil, holds r as that now is.
func (h *HalfCopy) IsCurrent(r *Resident) bool {
	return h != nil && r != nil && h.Of == r && h.Version == r.Version
}

// ErrReleased is the error of using a value whose machine is gone.
var ErrReleased = errors.New("its device memory was released when its machine was closed")

// Fetch returns a copy of r in host memory.
func (r *Resident) Fetch() (gorgonia.Value, error) {
	host, err := r.Spec.AllocHost()
	if err != nil {
		return nil, err
	}
	err = r.Device.Use(func() error {
		if !r.Buffer.Present() {
			return ErrReleased
		}
		if err := r.Deferred.Settle(); err != nil {
			return err
		}
		return r.Device.Download(host, r.Buffer)
	})
	return r.Spec.Wrap(host), err
}

// Data returns a copy of the elements, or the error if they cannot be had.
func (r *Resident) Data() any {
	v, err := r.Fetch()
	if err != nil {
		return err
	}
	return v.Data()
}

// Clone lets gorgonia.CloneValue make a host tensor of r.
func (r *Resident) Clone() (any, error) { return r.Fetch() }

// Format prints r as the host value that it equals.
func (r *Resident) Format(s fmt.State, verb rune) {
	if v, err := r.Fetch(); err != nil {
		_, _ = fmt.Fprintf(s, "(%v)", err)
	} else {
		v.Format(s, verb)
	}
}

// Shape implements gorgonia.Value.
func (r *Resident) Shape() tensor.Shape { return r.Spec.Shape }

// Size implements gorgonia.Value.
func (r *Resident) Size() int { return r.Spec.Len() }

// Dtype implements gorgonia.Value.
func (r *Resident) Dtype() tensor.Dtype { return r.Spec.Dtype }

// Uintptr is the address on the device.
func (r *Resident) Uintptr() uintptr { return uintptr(r.Buffer.Device) | uintptr(r.Buffer.Host) }

// MemSize implements gorgonia.Value.
func (r *Resident) MemSize() uintptr { return uintptr(r.Size()) * r.Spec.Dtype.Size() }

// Type implements gorgonia.Typer.
func (r *Resident) Type() hm.Type {
	if len(r.Spec.Shape) == 0 {
		return r.Spec.Dtype
	}
	return gorgonia.TensorType{Dims: len(r.Spec.Shape), Of: r.Spec.Dtype}
}
