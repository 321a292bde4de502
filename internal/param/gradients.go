package param

import (
	"fmt"
	"math"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Gradients are those that lie on one device, or on the host, and have one type.
type Gradients struct {
	Device  kernel.Device // nil for the host
	Buffers []kernel.Buffer
}

// Run runs a call on a device, or on the CPU if that is nil.
func Run(d kernel.Device, op string, c kernel.Call) error {
	if d == nil {
		return cpu.Backend{}.Run(op, c)
	}
	return d.Use(func() error { return d.Run(op, c) })
}

// Gradient returns the gradient where it lies, to be read.
func (p Param) Gradient() (kernel.Buffer, error) {
	if r, onDevice := p.Grad.(*value.Resident); onDevice {
		return r.Buffer, nil
	}
	return p.Spec.Fetch(p.Grad)
}

// DeviceOf is the device that holds v, or nil.
func DeviceOf(v gorgonia.Value) kernel.Device {
	if r, onDevice := v.(*value.Resident); onDevice {
		return r.Device
	}
	return nil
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

// GradientNorm is the length of all the gradients together, with the other ranks' shards of those that are sharded.
func GradientNorm(op string, params []Param) (float64, error) {
	type class struct {
		sharded   adapter.Axes
		gradients sets
	}
	var classes []class
	for i, l := range layoutsOf(params) {
		b, err := params[i].Gradient()
		if err != nil {
			return 0, err
		}
		sharded := l.sharded()
		at := slices.IndexFunc(classes, func(c class) bool { return slices.Equal(c.sharded, sharded) })
		if at < 0 {
			at, classes = len(classes), append(classes, class{sharded: sharded})
		}
		classes[at].gradients.add(DeviceOf(params[i].Grad), b)
	}
	var total float64
	for _, c := range classes {
		// A length for each class, so that whether to sum again depends only on a number that its ranks share.
		length, err := kernel.Length(func(scale float64) (float64, error) {
			squares := []float64{0}
			for _, g := range c.gradients {
				if err := Run(g.Device, op, kernel.SumSquares{X: g.Buffers, Scale: scale, Total: &squares[0]}); err != nil {
					return 0, err
				}
			}
			err := c.sharded.Sum(op, squares)
			return squares[0], err
		})
		if err != nil {
			return 0, err
		}
		total = math.Hypot(total, length)
	}
	return total, nil
}
