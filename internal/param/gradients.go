package param

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Gradients are those that lie on one device, or on the host, and have one type.
type Gradients struct {
	Device  kernel.Device // nil for the host
	Buffers []kernel.Buffer
	// Users counts the parameters of each. Without dual values, those in a+b share a gradient.
	Users []int
}

// Run runs a call where the gradients are.
func (g Gradients) Run(op string, c kernel.Call) error {
	if g.Device == nil {
		return cpu.Backend{}.Run(op, c)
	}
	return g.Device.Use(func() error { return g.Device.Run(op, c) })
}

// Change lets change alter the gradients, which it is given in the order of the parameters.
func Change(params []Param, change func([]Gradients) error) error {
	var all []Gradients
	type place struct{ set, buffer int }
	seen := map[uintptr]place{}
	var next func(params []Param) error
	next = func(params []Param) error {
		if len(params) == 0 {
			return change(all)
		}
		p := params[0]
		if p.Borrowed {
			return fmt.Errorf("the gradient of %s is an input or a constant, which must not be changed", p.Name)
		}
		if at, ok := seen[p.Grad.Uintptr()]; ok {
			all[at.set].Users[at.buffer]++
			return next(params[1:])
		}
		add := func(d kernel.Device, b kernel.Buffer) error {
			i := slices.IndexFunc(all, func(g Gradients) bool { return g.Device == d && g.Buffers[0].Type == b.Type })
			if i < 0 {
				i, all = len(all), append(all, Gradients{Device: d})
			}
			seen[p.Grad.Uintptr()] = place{i, len(all[i].Buffers)}
			all[i].Buffers, all[i].Users = append(all[i].Buffers, b), append(all[i].Users, 1)
			return next(params[1:])
		}
		if r, ok := p.Grad.(*value.Resident); ok {
			return add(r.Device, r.Buffer)
		}
		// A view is written back only after change has run, hence the recursion.
		return p.Spec.Update(p.Grad, func(b kernel.Buffer) error { return add(nil, b) })
	}
	return next(params)
}
