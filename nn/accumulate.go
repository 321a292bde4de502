package nn

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/param"
)

// Accumulate returns a solver to call after each batch, which passes the mean of the
// gradients of every so many batches to solver. It keeps the sums where the gradients are.
// Put it outermost, so that ranks exchange, and a loss scaler looks, once for each true step.
// Every batch counts alike; [Accumulator] weighs them, and can step after any number.
func Accumulate(solver gorgonia.Solver, batches int) (gorgonia.Solver, error) {
	switch {
	case solver == nil:
		return nil, errors.New("nn.Accumulate: the solver is nil")
	case batches < 1:
		return nil, fmt.Errorf("nn.Accumulate: batches is %d; want 1 or more", batches)
	case batches == 1:
		return solver, nil
	}
	return &accumulating{solver: solver, batches: batches}, nil
}

type accumulating struct {
	solver         gorgonia.Solver
	batches, added int
	params         []param.Param // of the last batch
	sums           [][]*storage  // as param.Change lays the gradients out
}

func (a *accumulating) Step(model []gorgonia.ValueGrad) error {
	params, err := param.List(model)
	if err == nil {
		err = param.Change(params, func(all []param.Gradients) error { return a.add(params, all) })
	}
	if err != nil {
		param.Discard(model...)
		return fmt.Errorf("nn.Accumulate: %w", err)
	}
	a.params, a.added = params, (a.added+1)%a.batches
	if a.added > 0 {
		return param.ClearGradients(params)
	}
	return param.StepWith(a.solver, model, params)
}

func (a *accumulating) add(params []param.Param, all []param.Gradients) (err error) {
	if len(a.params) == 0 {
		if err := a.allocate(all); err != nil {
			return err
		}
	} else if err := a.check(params, all); err != nil {
		return err
	}
	for i, g := range all {
		var calls kernel.Sequence
		for j, grad := range g.Buffers {
			sum := a.sums[i][j].Buffer
			c := kernel.Axpby{A: 1 / float64(a.batches), X: grad, B: 1, Y: sum, Out: sum}
			switch a.added {
			case 0:
				c.Y = kernel.Buffer{}
			case a.batches - 1:
				c.Out = grad
			}
			calls = append(calls, c)
		}
		err = errors.Join(err, param.Run(g.Device, "nn.Accumulate", calls))
	}
	return err
}

func (a *accumulating) check(params []param.Param, all []param.Gradients) error {
	alike := func(p, q param.Param) bool { return p.Name == q.Name && slices.Equal(p.Spec.Shape, q.Spec.Shape) }
	fits := func(g param.Gradients, sums []*storage) bool {
		return slices.EqualFunc(g.Buffers, sums, func(b kernel.Buffer, sum *storage) bool {
			return g.Device == sum.device && b.Type == sum.Type && b.Len == sum.Len
		})
	}
	if !slices.EqualFunc(params, a.params, alike) || !slices.EqualFunc(all, a.sums, fits) {
		return errors.New("the parameters, or the devices of their gradients, are not those of the first step")
	}
	if a.added > 0 && !slices.EqualFunc(params, a.params, param.Param.Is) {
		return errors.New("the parameters have the names of those in the last batch, but other weights; give each model a solver of its own")
	}
	return nil
}

func (a *accumulating) allocate(all []param.Gradients) error {
	a.sums = make([][]*storage, len(all))
	for i, g := range all {
		for _, b := range g.Buffers {
			sum, err := newStorage(g.Device, b.Type, b.Len)
			if err != nil {
				return err
			}
			a.sums[i] = append(a.sums[i], sum)
		}
	}
	return nil
}
