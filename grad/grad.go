// Package grad checks the gradients of an op, this library's or your own.
//
// [Check] compares the op with a reference graph and with finite differences.
// It uses a random upstream gradient, because a plain sum or mean hides faults:
// through those, the gradient of a softmax is zero whatever the op computes.
package grad

import (
	"errors"
	"fmt"
	"math/rand/v2"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/value"
)

// Func builds an op, or a reference for it, on the nodes of a case's inputs.
type Func func(inputs ...*gorgonia.Node) (*gorgonia.Node, error)

// Input is one input of a case. Its tensor is never changed.
type Input struct {
	Value tensor.Tensor
	// Fixed says that a floating-point input gets no gradient. Others never do.
	Fixed bool
}

// Case is one check.
type Case struct {
	Op Func
	// Reference, if set, computes the same from ops that are trusted; package
	// native has some. It is given float64 inputs.
	Reference Func
	Inputs    []Input
	// Seed decides the upstream gradient and where differences are taken.
	Seed uint64
	// Tolerance for the comparison with Reference. If zero, it suits the op's type.
	Tolerance Tolerance
	// NewMachine, if set, replaces the tape machine that runs Op.
	NewMachine func(*gorgonia.ExprGraph) (gorgonia.VM, error)
}

// ErrMismatch is wrapped by the error of a check that ran and failed.
var ErrMismatch = errors.New("mismatch")

// Check runs the case. It reports the worst element of each comparison, and
// returns an error that describes the worst of all if that is out of tolerance.
//
// Finite differences are taken of the op itself if its inputs are float64. For
// float32 they are taken of Reference, or failing that of the op, with a
// tolerance of about 1%. For half types they are taken of Reference, or failing
// that of the op on float64 inputs.
func Check(c Case) (report Report, err error) {
	defer func() {
		if p := recover(); p != nil { // Gorgonia panics on much that it does not like
			err = fmt.Errorf("%v", p)
		}
		if err != nil {
			err = fmt.Errorf("grad.Check: %w", err)
		}
	}()
	if report, err = c.run(); err != nil {
		return report, err
	}
	if worst := report.Worst(); !worst.OK() {
		return report, fmt.Errorf("%w: %v", ErrMismatch, worst)
	}
	return report, nil
}

func (c Case) run() (report Report, err error) {
	inputs, err := c.read()
	if err != nil {
		return nil, err
	}
	op := subject{build: c.Op, inputs: inputs, newMachine: c.NewMachine}
	random := rand.New(rand.NewPCG(c.Seed, 1))
	got, err := op.differentiate(random, nil)
	if err != nil {
		return nil, fmt.Errorf("the op: %w", err)
	}

	probed := op
	if value.TypeOf(op.precision()).IsHalf() { // whose differences would be all rounding
		probed.inputs = widened(inputs)
	}
	if c.Reference != nil {
		reference := subject{build: c.Reference, inputs: widened(inputs)}
		want, err := reference.differentiate(nil, got.upstream)
		if err != nil {
			return nil, fmt.Errorf("the reference: %w", err)
		}
		tolerance := c.Tolerance
		if tolerance == (Tolerance{}) {
			tolerance = ToleranceFor(op.precision())
		}
		report = append(report, Compare("value against the reference", got.output, want.output, tolerance))
		for _, i := range op.differentiable() {
			what := fmt.Sprintf("gradient of input %d against the reference", i)
			report = append(report, Compare(what, got.grads[i], want.grads[i], tolerance))
		}
		if op.precision() != tensor.Float64 {
			probed = reference
		}
	}
	differences, err := probed.finiteDifferences(got, op.precision(), random)
	return append(report, differences...), err
}

func (c Case) read() ([]input, error) {
	if c.Op == nil {
		return nil, errors.New("the case has no Op")
	}
	inputs := make([]input, len(c.Inputs))
	for i, in := range c.Inputs {
		var err error
		if inputs[i], err = newInput(in); err != nil {
			return nil, fmt.Errorf("input %d %w", i, err)
		}
	}
	if len(subject{inputs: inputs}.differentiable()) == 0 {
		return nil, errors.New("no input has a gradient to check")
	}
	return inputs, nil
}
