package param

import (
	"fmt"
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Gradients are those that lie on one device, or on the host, and have one type.
type Gradients struct {
	Device  kernel.Device // nil for the host
	Buffers []kernel.Buffer
}

// Run runs a call where the gradients are.
func (g Gradients) Run(op string, c kernel.Call) error {
	if g.Device == nil {
		return cpu.Backend{}.Run(op, c)
	}
	return g.Device.Use(func() error { return g.Device.Run(op, c) })
}

type sets []Gradients

func (s *sets) add(d kernel.Device, b kernel.Buffer) {
	i := slices.IndexFunc(*s, func(g Gradients) bool { return g.Device == d && g.Buffers[0].Type == b.Type })
	if i < 0 {
		i, *s = len(*s), append(*s, Gradients{Device: d})
	}
	(*s)[i].Buffers = append((*s)[i].Buffers, b)
}

// Change lets change alter the gradients, which it is given in the order of the parameters.
// Without dual values, the parameters in a+b share a gradient; that is given once.
func Change(params []Param, change func([]Gradients) error) error {
	var all sets
	seen := map[uintptr]bool{}
	var next func(params []Param) error
	next = func(params []Param) error {
		if len(params) == 0 {
			return change(all)
		}
		p := params[0]
		if p.Borrowed {
			return fmt.Errorf("the gradient of %s is an input or a constant, which must not be changed", p.Name)
		}
		if seen[p.Grad.Uintptr()] {
			return next(params[1:])
		}
		seen[p.Grad.Uintptr()] = true
		if r, ok := p.Grad.(*value.Resident); ok {
			all.add(r.Device, r.Buffer)
			return next(params[1:])
		}
		// A view is written back only after change has run, hence the recursion.
		return p.Spec.Update(p.Grad, func(b kernel.Buffer) error {
			all.add(nil, b)
			return next(params[1:])
		})
	}
	return next(params)
}

// GradientNorm is the length of all the gradients together.
func GradientNorm(params []Param) (float64, error) {
	var all sets
	for _, p := range params {
		if r, ok := p.Grad.(*value.Resident); ok {
			all.add(r.Device, r.Buffer)
			continue
		}
		b, err := p.Spec.Fetch(p.Grad)
		if err != nil {
			return 0, err
		}
		all.add(nil, b)
	}
	var total float64
	for _, g := range all {
		if err := g.Run("", kernel.SumSquares{X: g.Buffers, Total: &total}); err != nil {
			return 0, err
		}
	}
	return math.Sqrt(total), nil
}
