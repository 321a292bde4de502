package machine

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// NewTape is gorgonia.NewTapeMachine, for nodes that may share a hash or a gradient, or be too large.
func NewTape(g *gorgonia.ExprGraph, opts ...gorgonia.VMOpt) (vm gorgonia.VM, err error) {
	defer func() {
		if p := recover(); p != nil { // how Gorgonia refuses a graph
			vm, err = nil, fmt.Errorf("%v", p)
		}
	}()
	if g == nil {
		return nil, errors.New("the graph is nil")
	}
	for _, n := range g.AllNodes() {
		if err := checkResultFits(n); err != nil {
			return nil, err
		}
	}
	copies, err := adapter.CopySharedGradients(g.AllNodes())
	if err != nil {
		return nil, err
	}
	native.SeparateHashes(g)
	if len(copies) == 0 {
		return gorgonia.NewTapeMachine(g, opts...), nil
	}
	if own := copies.Nodes(); own[0].Graph() != g {
		g = own[0].Graph().ExactSubgraphRoots(slices.Concat(g.AllNodes(), own)...)
	}
	return &copyingTape{gorgonia.NewTapeMachine(g, opts...), copies}, nil
}

// checkResultFits spares the process an allocation of a native op that would end it.
func checkResultFits(n *Node) error {
	if n.Type() == nil || n.IsVar() || n.Value() != nil || native.IsReshape(n) {
		return nil
	}
	spec := value.SpecOf(n)
	if err := kernel.FitsHost(spec.Type(), spec.Shape...); errors.Is(err, kernel.ErrTooLarge) {
		return fmt.Errorf("%s: %w", n.Name(), err)
	}
	return nil
}

// copyingTape is a tape machine whose graph has copies of shared gradients.
type copyingTape struct {
	gorgonia.VM
	copies adapter.GradientCopies
}

func (m *copyingTape) RunAll() error {
	err := m.VM.RunAll()
	if m.copies.Nodes()[0].Value() != nil { // a program that was compiled beforehand lacks them
		m.copies.Attach()
	}
	return err
}

func (m *copyingTape) Close() error {
	m.copies.Detach()
	return m.VM.Close()
}

// Failed is a machine that could not be built, for a caller that can return no error. Running it gives Err.
type Failed struct {
	Op  string
	Err error
}

// RunAll implements gorgonia.VM.
func (m Failed) RunAll() error { return fmt.Errorf("%s: %w", m.Op, m.Err) }

// Reset implements gorgonia.VM.
func (Failed) Reset() {}

// Close implements gorgonia.VM.
func (Failed) Close() error { return nil }
