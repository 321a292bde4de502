package nn

import (
	"errors"
	"fmt"
	"runtime"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/param"
)

// Accumulate returns a solver to call after each batch, which passes the mean of the
// gradients of every so many batches to solver. It keeps the sums where the gradients are.
// Put it outermost, so that ranks exchange, and a loss scaler looks, once for each true step.
func Accumulate(solver gorgonia.Solver, batches int) (gorgonia.Solver, error) {
	switch {
	case solver == nil:
		return nil, errors.New("nn.Accumulate: the solver is nil")
	case batches < 1:
		return nil, fmt.Errorf("nn.Accumulate: batches is %d; want 1 or more", batches)
	case batches == 1:
		return solver, nil
	}
	return &accumulator{solver: solver, batches: batches}, nil
}

type accumulator struct {
	solver         gorgonia.Solver
	batches, added int
	keys           []param.Key
	sums           []param.Gradients
}

func (a *accumulator) Step(model []gorgonia.ValueGrad) error {
	params, err := param.List(model)
	if err == nil {
		err = param.Change(params, func(all []param.Gradients) error { return a.add(params, all) })
	}
	if err != nil {
		return fmt.Errorf("nn.Accumulate: %w", err)
	}
	if a.added = (a.added + 1) % a.batches; a.added > 0 {
		return param.ClearGradients(params)
	}
	return a.solver.Step(model)
}

func (a *accumulator) add(params []param.Param, all []param.Gradients) (err error) {
	if a.keys == nil {
		if err := a.allocate(params, all); err != nil {
			return err
		}
	}
	if !slices.EqualFunc(params, a.keys, func(p param.Param, k param.Key) bool { return p.Key == k }) ||
		!slices.EqualFunc(all, a.sums, func(g, s param.Gradients) bool { return g.Device == s.Device && len(g.Buffers) == len(s.Buffers) }) {
		return errors.New("the parameters, or the devices of their gradients, are not those of the first step")
	}
	for i, g := range all {
		var calls kernel.Sequence
		for j, grad := range g.Buffers {
			sum := a.sums[i].Buffers[j]
			c := kernel.Blend{A: 1 / float64(a.batches), X: grad, B: 1, Y: sum, Out: sum}
			switch a.added {
			case 0:
				c.Y = kernel.Buffer{}
			case a.batches - 1:
				c.Out = grad
			}
			calls = append(calls, c)
		}
		err = errors.Join(err, g.Run("nn.Accumulate", calls))
	}
	return err
}

func (a *accumulator) allocate(params []param.Param, all []param.Gradients) error {
	sums := make([]param.Gradients, len(all))
	for i, g := range all {
		sums[i].Device = g.Device
		for _, b := range g.Buffers {
			sum, err := allocateFor(a, g.Device, b)
			if err != nil {
				return err
			}
			sums[i].Buffers = append(sums[i].Buffers, sum)
		}
	}
	a.sums = sums
	for _, p := range params {
		a.keys = append(a.keys, p.Key)
	}
	return nil
}

// allocateFor returns memory like b, on the host if d is nil, that lasts as long as its owner.
func allocateFor(owner *accumulator, d kernel.Device, like kernel.Buffer) (b kernel.Buffer, err error) {
	if d == nil {
		return kernel.NewHost(like.Type, like.Len), nil
	}
	if err = d.Use(func() (err error) { b, err = d.Alloc(like.Type, like.Len); return err }); err == nil {
		// If the device is closed, that has freed it.
		runtime.AddCleanup(owner, func(b kernel.Buffer) { _ = d.Use(func() error { return d.Free(b) }) }, b)
	}
	return b, err
}
