// Package param checks what a solver is given, and works on it wherever it lives.
package param

import (
	"errors"
	"fmt"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Key knows a parameter by name, so that graphs which share it share its state.
type Key struct {
	Name       string
	Spec       string
	Occurrence int // among those that agree on the rest
}

// Param is one parameter's part of a solver step.
type Param struct {
	Key
	Spec          value.Spec
	Weights, Grad gorgonia.Value
	// Borrowed says that the gradient is the value of an input or a constant, and not ours to change.
	Borrowed bool
}

// List checks a model.
func List(model []gorgonia.ValueGrad) ([]Param, error) {
	params, keys, seen := make([]Param, len(model)), map[Key]bool{}, map[uintptr]bool{}
	for i, p := range model {
		n, isNode := p.(*gorgonia.Node)
		if p == nil || isNode && n == nil {
			return nil, fmt.Errorf("parameter %d is nil", i)
		}
		var key Key
		if named, ok := p.(gorgonia.Namer); ok {
			key.Name = named.Name()
		}
		u, err := describe(p)
		if err == nil && seen[u.Weights.Uintptr()] {
			err = errors.New("its weights are listed twice")
		}
		if err != nil {
			return nil, fmt.Errorf("parameter %d (%s): %w", i, key.Name, err)
		}
		for key.Spec = fmt.Sprint(u.Spec); keys[key]; {
			key.Occurrence++
		}
		u.Key = key
		keys[key], seen[u.Weights.Uintptr()], params[i] = true, true, u
	}
	return params, nil
}

func describe(p gorgonia.ValueGrad) (u Param, err error) {
	if u.Weights = p.Value(); u.Weights == nil {
		return u, errors.New("it has no value")
	}
	if u.Grad, err = p.Grad(); err != nil || u.Grad == nil {
		return u, errors.New("it has no gradient; call gorgonia.Grad and run the machine first")
	}
	if u.Spec = (value.Spec{Dtype: u.Weights.Dtype(), Shape: u.Weights.Shape()}); !u.Spec.Type().IsFloat() {
		return u, fmt.Errorf("it has type %v; want float32 or float64", u.Spec.Dtype)
	}
	if u.Spec.Type().IsHalf() {
		return u, fmt.Errorf("it has type %v, in which small steps are lost; keep float32 weights and cast them", u.Spec.Dtype)
	}
	if n, ok := p.(*gorgonia.Node); ok && n.Deriv() != nil && n.Deriv().Value() == u.Grad {
		u.Borrowed = n.Deriv().IsVar() || native.IsConstant(n.Deriv())
	}
	if err := u.Spec.Check(u.Weights); err != nil {
		return u, fmt.Errorf("its value %w", err)
	}
	if err := u.Spec.Check(u.Grad); err != nil {
		return u, fmt.Errorf("its gradient %w", err)
	}
	return u, nil
}

// ClearGradients clears those in host memory, where they may be accumulating.
func ClearGradients(params []Param) (err error) {
	for _, p := range params {
		if _, onDevice := p.Grad.(*value.Resident); !onDevice && !p.Borrowed {
			err = errors.Join(err, p.Spec.Update(p.Grad, func(g kernel.Buffer) error { return cpu.Backend{}.Run("", kernel.Fill{Dst: g}) }))
		}
	}
	return err
}
