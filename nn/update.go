package nn

import (
	"errors"
	"fmt"
	"runtime"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// update is one parameter's part of a solver step, wherever its weights and gradient live.
type update struct {
	key           stateKey
	spec          value.Spec
	weights, grad gorgonia.Value
	borrowedGrad  bool
}

func newUpdates(model []gorgonia.ValueGrad) ([]update, error) {
	updates, keys := make([]update, len(model)), map[stateKey]bool{}
	for i, p := range model {
		n, isNode := p.(*Node)
		if p == nil || isNode && n == nil {
			return nil, fmt.Errorf("parameter %d is nil", i)
		}
		var key stateKey
		if named, ok := p.(gorgonia.Namer); ok {
			key.name = named.Name()
		}
		u, err := newUpdate(p)
		if err == nil && repeats(u, updates[:i]) {
			err = errors.New("its weights are listed twice")
		}
		if err != nil {
			return nil, fmt.Errorf("parameter %d (%s): %w", i, key.name, err)
		}
		for key.spec = fmt.Sprint(u.spec); keys[key]; {
			key.occurrence++
		}
		u.key = key
		keys[key], updates[i] = true, u
	}
	return updates, nil
}

func repeats(u update, earlier []update) bool {
	for _, other := range earlier {
		if u.weights == other.weights || value.Address(u.weights) != nil && value.Address(u.weights) == value.Address(other.weights) {
			return true
		}
	}
	return false
}

func newUpdate(p gorgonia.ValueGrad) (u update, err error) {
	if u.weights = p.Value(); u.weights == nil {
		return u, errors.New("it has no value")
	}
	if u.grad, err = p.Grad(); err != nil || u.grad == nil {
		return u, errors.New("it has no gradient; call gorgonia.Grad and run the machine first")
	}
	if u.spec = (value.Spec{Dtype: u.weights.Dtype(), Shape: u.weights.Shape()}); !u.spec.Type().IsFloat() {
		return u, fmt.Errorf("it has type %v; want float32 or float64", u.spec.Dtype)
	}
	if u.spec.Type().IsHalf() {
		return u, fmt.Errorf("it has type %v, in which small steps are lost; keep float32 weights and cast them", u.spec.Dtype)
	}
	if n, ok := p.(*Node); ok && n.Deriv() != nil && n.Deriv().Value() == u.grad {
		// The gradient node may be an input or a constant, whose value is not ours to clear.
		u.borrowedGrad = n.Deriv().IsVar() || native.IsConstant(n.Deriv())
	}
	if err := u.spec.Check(u.weights); err != nil {
		return u, fmt.Errorf("its value %w", err)
	}
	if err := u.spec.Check(u.grad); err != nil {
		return u, fmt.Errorf("its gradient %w", err)
	}
	return u, nil
}

type updateFunc func(w, g, m, v kernel.Buffer) kernel.Call

func (u update) run(state *moments, call updateFunc) error {
	w, onDevice := u.weights.(*value.Resident)
	var device kernel.Device
	if onDevice {
		device = w.Device
	}
	if err := state.moveTo(device, u.spec); err != nil {
		return err
	}
	g, gradOnDevice := u.grad.(*value.Resident)
	if onDevice && gradOnDevice && g.Device == device {
		return device.Use(func() error {
			w.Changed = true
			return device.Run("nn.AdamW", call(w.Buffer, g.Buffer, state.m, state.v))
		})
	}

	grad, err := u.spec.Fetch(u.grad)
	if err != nil {
		return err
	}
	if !onDevice {
		return u.spec.Update(u.weights, func(w kernel.Buffer) error {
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

// clearGradients clears those in host memory, where they may be accumulating.
func clearGradients(updates []update) (err error) {
	for _, u := range updates {
		if _, onDevice := u.grad.(*value.Resident); !onDevice && !u.borrowedGrad {
			err = errors.Join(err, u.spec.Update(u.grad, func(g kernel.Buffer) error { return cpu.Backend{}.Run("", kernel.Fill{Dst: g}) }))
		}
	}
	return err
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
