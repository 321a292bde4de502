package nn

import (
	"errors"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/param"
	"github.com/fusegrad/fusegrad/internal/value"
)

type updateFunc func(w, g, m, v kernel.Buffer) kernel.Call

// update runs a solver's kernel where the weights, and their moments, live.
func update(u param.Param, state *moments, call updateFunc) error {
	w, onDevice := u.Weights.(*value.Resident)
	device, m, v := state.m.device, state.m.Buffer, state.v.Buffer
	g, gradOnDevice := u.Grad.(*value.Resident)
	if onDevice && gradOnDevice && g.Device == device {
		return device.Use(func() error {
			w.Changed = true
			return device.Run("nn.AdamW", call(w.Buffer, g.Buffer, m, v))
		})
	}

	grad, err := u.Spec.Fetch(u.Grad)
	if err != nil {
		return err
	}
	if !onDevice {
		return u.Spec.Update(u.Weights, func(w kernel.Buffer) error {
			return cpu.Backend{}.Run("nn.AdamW", call(w, grad, m, v))
		})
	}
	return device.Use(func() error {
		staged, err := device.Alloc(grad.Type, grad.Len)
		if err != nil {
			return err
		}
		if err = device.Upload(staged, grad); err == nil {
			w.Changed = true
			err = device.Run("nn.AdamW", call(w.Buffer, staged, m, v))
		}
		return errors.Join(err, device.Free(staged))
	})
}
