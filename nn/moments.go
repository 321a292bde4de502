package nn

import (
	"bytes"
	"fmt"
	"log/slog"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/param"
	"github.com/fusegrad/fusegrad/internal/value"
)

// moments is AdamW's state for one parameter.
type moments struct {
	steps int
	m, v  *storage
	// The parameter at its last step.
	name    string
	weights gorgonia.Value
}

// statesOf readies all the moments before any weight changes, since memory may run out.
func (o *AdamW) statesOf(params []param.Param) ([]*moments, error) {
	if !o.warned && len(params) > 0 && !slices.ContainsFunc(params, func(p param.Param) bool { return !o.isCopy(p) }) {
		o.warned = true
		slog.Warn("fusegrad: nn.AdamW was given a copy of weights that it has trained, and starts their moments afresh; "+
			"to go on with the old ones, give the new graph the same tensors", "parameter", params[0].Name)
	}
	states := make([]*moments, len(params))
	for i, p := range params {
		s := o.states.At(p)
		s.name, s.weights, states[i] = p.Name, p.Weights, s
		for _, moment := range []**storage{&s.m, &s.v} {
			moved, err := moveBeside(p, *moment)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", p.Name, err)
			}
			*moment = moved
		}
	}
	return states, nil
}

// isCopy reports whether p is new, but has the name and the present values of a parameter that has had a step.
func (o *AdamW) isCopy(p param.Param) bool {
	if o.states.Find(p) != nil {
		return false
	}
	for s := range o.states.All() {
		if s.name != p.Name || s.weights == nil {
			continue
		}
		trained := s.weights
		if r, onDevice := trained.(*value.Resident); onDevice && !r.Changed {
			trained = r.Home
		}
		old, oldErr := p.Spec.Fetch(trained)
		given, err := p.Spec.Fetch(p.Weights)
		if oldErr == nil && err == nil && bytes.Equal(kernel.Elements[byte](old), kernel.Elements[byte](given)) {
			return true
		}
	}
	return false
}

// moveBeside puts a moment where the weights now are. A nil one starts at zero.
func moveBeside(p param.Param, moment *storage) (*storage, error) {
	device := param.DeviceOf(p.Weights)
	if moment != nil && moment.device == device {
		return moment, nil
	}
	host, err := startOrFetch(p.Spec, moment)
	if err != nil {
		return nil, err
	}
	moved := &storage{Buffer: host}
	if device != nil {
		if moved, err = newStorage(device, host.Type, host.Len); err != nil {
			return nil, err
		}
		if err := device.Use(func() error { return device.Upload(moved.Buffer, host) }); err != nil {
			return nil, err
		}
	}
	moment.release()
	return moved, nil
}

func startOrFetch(spec value.Spec, moment *storage) (kernel.Buffer, error) {
	if moment == nil {
		return spec.AllocHost()
	}
	host, err := moment.fetch()
	if err != nil {
		return host, fmt.Errorf("the solver's state cannot be fetched, so start a new solver: %w", err)
	}
	return host, nil
}
