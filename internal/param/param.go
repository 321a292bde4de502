// Package param checks what a solver is given, and works on it wherever it lives.
package param

import (
	"errors"
	"fmt"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/parallel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Param is one parameter's part of a solver step.
type Param struct {
	Key
	Name          string
	Node          *gorgonia.Node // nil for a ValueGrad of the user's own
	Spec          value.Spec
	Weights, Grad gorgonia.Value
	// Borrowed says that the gradient is the value of an input or a constant, and not ours to change.
	Borrowed bool
}

// List checks a model.
func List(model []gorgonia.ValueGrad) ([]Param, error) {
	params, err := list(model, true)
	for _, p := range params {
		if r, onDevice := p.Grad.(*value.Resident); onDevice && r.Deferred.IsPending() {
			if err := r.Device.Use(r.Deferred.Settle); err != nil {
				return nil, fmt.Errorf("the gradient of %s: %w", p.Name, err)
			}
		}
	}
	return params, err
}

// ListAhead is List before a run, which will replace the gradients: they are not to be read.
func ListAhead(model []gorgonia.ValueGrad) ([]Param, error) { return list(model, true) }

// ListWeights is List without the gradients, for a machine that need not have run.
func ListWeights(model []gorgonia.ValueGrad) ([]Param, error) { return list(model, false) }

func list(model []gorgonia.ValueGrad, withGradients bool) ([]Param, error) {
	params, seen := make([]Param, len(model)), make(map[Key]bool, len(model))
	for i, p := range model {
		n, isNode := p.(*gorgonia.Node)
		if p == nil || isNode && n == nil {
			return nil, fmt.Errorf("parameter %d is nil", i)
		}
		u, err := describe(p)
		if err == nil && withGradients {
			err = u.takeGradient(p)
		}
		if err == nil && seen[Key{memory: u.memory}] {
			err = errors.New("its weights are listed twice")
		}
		if err != nil {
			return nil, fmt.Errorf("parameter %d (%s): %w", i, u.Name, err)
		}
		seen[Key{memory: u.memory}], params[i] = true, u
	}
	return params, nil
}

func describe(p gorgonia.ValueGrad) (u Param, err error) {
	if named, ok := p.(gorgonia.Namer); ok {
		u.Name = named.Name()
	}
	switch p := p.(type) {
	case *gorgonia.Node:
		u.Node = p
	case *Mean:
		u.Node = p.Of.Node
	}
	u.Weights = p.Value()
	if u.Weights == nil {
		return u, errors.New("it has no value")
	}
	u.Spec = (value.Spec{Dtype: u.Weights.Dtype(), Shape: u.Weights.Shape()})
	if !u.Spec.Type().IsFloat() {
		return u, fmt.Errorf("it has type %v; want float32 or float64", u.Spec.Dtype)
	}
	if u.Spec.Type().IsHalf() {
		return u, fmt.Errorf("it has type %v, in which small steps are lost; keep float32 weights and cast them", u.Spec.Dtype)
	}
	if err := u.Spec.Check(u.Weights); err != nil {
		return u, fmt.Errorf("its value %w", err)
	}
	u.Key = KeyOf(u.Weights)
	return u, nil
}

func (p *Param) takeGradient(from gorgonia.ValueGrad) (err error) {
	if p.Grad, err = from.Grad(); err != nil || p.Grad == nil {
		return errors.New("it has no gradient; call gorgonia.Grad and run the machine first")
	}
	if n := p.Node; n != nil && n.Deriv() != nil && n.Deriv().Value() == p.Grad {
		p.Borrowed = n.Deriv().IsVar() || native.IsConstant(n.Deriv())
	}
	if err := p.Spec.Check(p.Grad); err != nil {
		return fmt.Errorf("its gradient %w", err)
	}
	return nil
}

// ClearGradients clears those in host memory, where they may be accumulating.
func ClearGradients(params []Param) (err error) {
	for _, p := range params {
		if _, onDevice := p.Grad.(*value.Resident); !onDevice && !p.Borrowed {
			err = errors.Join(err, p.Spec.Update(p.Grad, clearHost))
		}
	}
	return err
}

func clearHost(b kernel.Buffer) error {
	const grain = 256 << 10
	parallel.Loop(b.Bytes(), grain, clearLoop{kernel.Elements[byte](b)})
	return nil
}

type clearLoop struct{ bytes []byte }

func (l *clearLoop) Run(lo, hi int) { clear(l.bytes[lo:hi]) }

// Discard clears the gradients that the next run would add to, so that a batch that
// was refused is no part of the next. It passes over whatever List would refuse.
func Discard(model ...gorgonia.ValueGrad) {
	for i, p := range model {
		if n, isNode := p.(*gorgonia.Node); !isNode || n == nil || !native.HasDualValue(n) {
			continue
		}
		if params, err := List(model[i : i+1]); err == nil {
			_ = ClearGradients(params) // List has checked them
		}
	}
}

// StepWith hands the gradients of params, which the caller has changed, to another solver.
// If that fails they are cleared, since the solver may not have done so.
func StepWith(solver gorgonia.Solver, model []gorgonia.ValueGrad, params []Param) error {
	err := solver.Step(model)
	if err != nil {
		_ = ClearGradients(params) // List has checked them
	}
	return err
}
