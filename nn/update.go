package nn

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/param"
	"github.com/fusegrad/fusegrad/internal/value"
)

type updateFunc func(w, g, m, v kernel.Buffer) kernel.Call

// update runs a solver's kernel where the weights live.
func update(u param.Param, state *moments, call updateFunc) error {
	w, onDevice := u.Weights.(*value.Resident)
	var device kernel.Device
	if onDevice {
		device = w.Device
	}
	if err := state.moveTo(device, u.Spec); err != nil {
		return err
	}
	g, gradOnDevice := u.Grad.(*value.Resident)
	if onDevice && gradOnDevice && g.Device == device {
		return device.Use(func() error {
			w.Changed = true
			return device.Run("nn.AdamW", call(w.Buffer, g.Buffer, state.m, state.v))
		})
	}

	grad, err := u.Spec.Fetch(u.Grad)
	if err != nil {
		return err
	}
	if !onDevice {
		return u.Spec.Update(u.Weights, func(w kernel.Buffer) error {
			return cpu.Backend{}.Run("nn.AdamW", call(w, grad, state.m, state.v))
		})
	}
	return device.Use(func() error {
		staged, err := device.Alloc(grad.Type, grad.Len)
		if err != nil {
			return err
		}
		if err = device.Upload(staged, grad); err == nil {
			w.Changed = true
			err = device.Run("nn.AdamW", call(w.Buffer, staged, state.m, state.v))
		}
		return errors.Join(err, device.Free(staged))
	})
}

// moments is the solver's state for one parameter.
type moments struct {
	steps   int
	m, v    kernel.Buffer
	device  kernel.Device // nil for the host
	cleanup runtime.Cleanup
}

// moveTo puts the moments where the weights now are, starting them at zero.
func (s *moments) moveTo(device kernel.Device, spec value.Spec) error {
	if s.m.Present() && s.device == device {
		return nil
	}
	m, v := s.m, s.v
	if !m.Present() || s.device != nil {
		m, v = spec.NewHost(), spec.NewHost()
	}
	if old := s.device; old != nil {
		err := old.Use(func() error {
			return errors.Join(old.Download(m, s.m), old.Download(v, s.v), old.Free(s.m), old.Free(s.v))
		})
		if err != nil {
			return fmt.Errorf("the solver's state cannot be fetched, so start a new solver: %w", err)
		}
		s.cleanup.Stop()
	}
	if s.m, s.v, s.device = m, v, nil; device == nil {
		return nil
	}
	return device.Use(func() error {
		dm, err := device.Alloc(m.Type, m.Len)
		if err != nil {
			return err
		}
		dv, err := device.Alloc(v.Type, v.Len)
		if err != nil {
			return errors.Join(err, device.Free(dm))
		}
		s.m, s.v, s.device = dm, dv, device
		s.cleanup = runtime.AddCleanup(s, func(d kernel.Device) {
			// If the device is closed, that has freed them.
			_ = d.Use(func() error { return errors.Join(d.Free(dm), d.Free(dv)) })
		}, device)
		return errors.Join(device.Upload(dm, m), device.Upload(dv, v))
	})
}

// fetch returns the moments in host memory.
func (s *moments) fetch() (m, v kernel.Buffer, err error) {
	if s.device == nil {
		return s.m, s.v, nil
	}
	m, v = kernel.NewHost(s.m.Type, s.m.Len), kernel.NewHost(s.v.Type, s.v.Len)
	err = s.device.Use(func() error { return errors.Join(s.device.Download(m, s.m), s.device.Download(v, s.v)) })
	return m, v, err
}

// release frees any device memory now, and not when the collector gets to it.
func (s *moments) release() {
	if d := s.device; d != nil {
		s.cleanup.Stop()
		_ = d.Use(func() error { return errors.Join(d.Free(s.m), d.Free(s.v)) }) // a closed device has freed them
	}
}
