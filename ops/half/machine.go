package half

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// NewTapeMachine is gorgonia.NewTapeMachine for a graph with half values. On it
// a half node may have several consumers and a dual value, and may go through
// Gorgonia's Add, Slice, Concat, Transpose and Reshape. The error names each
// other op of Gorgonia's that meets a half value, since those panic or give zeros.
// (Its unary ops, such as Exp, panic already when they are added to the graph.)
//
// Call gorgonia.Grad first, so that the backward pass is checked too.
func NewTapeMachine(g *gorgonia.ExprGraph, opts ...gorgonia.VMOpt) (gorgonia.VM, error) {
	if g == nil {
		return nil, errors.New("half.NewTapeMachine: the graph is nil")
	}
	failing := slices.DeleteFunc(slices.Clone(g.AllNodes()), func(n *gorgonia.Node) bool { return !native.FailsOnHalf(n) })
	// The ops that the user wrote are the ones to change, and their gradients' follow.
	if written := slices.DeleteFunc(slices.Clone(failing), native.IsGradient); len(written) > 0 {
		failing = written
	}
	var errs []error
	for _, n := range failing {
		errs = append(errs, native.NeedsCast(n))
	}
	if err := errors.Join(errs...); err != nil {
		return nil, fmt.Errorf("half.NewTapeMachine: %w", err)
	}
	vm, err := machine.NewTape(g, append(slices.Clone(opts), gorgonia.WithEngine(value.HalfEngine{}))...)
	if err != nil {
		return nil, fmt.Errorf("half.NewTapeMachine: %w", err)
	}
	return &tapeMachine{
		VM:     vm,
		inputs: slices.DeleteFunc(slices.Clone(g.AllNodes()), func(n *gorgonia.Node) bool { return !n.IsVar() || !value.TypeOf(n.Dtype()).IsHalf() }),
	}, nil
}

type tapeMachine struct {
	gorgonia.VM
	inputs gorgonia.Nodes // of the half types
}

// RunAll first gives the inputs the engine, which Gorgonia does only for those bound before the machine was made.
func (m *tapeMachine) RunAll() error {
	for _, n := range m.inputs {
		if t, ok := n.Value().(*tensor.Dense); ok && t.Engine() != (value.HalfEngine{}) {
			tensor.WithEngine(value.HalfEngine{})(t)
		}
	}
	return m.VM.RunAll()
}
