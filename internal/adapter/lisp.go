package adapter

import (
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// DoDiff serves the Lisp machine, which has no backward nodes: it wants each
// input's gradient added to that input's dual value.
func (f *forward) DoDiff(_ gorgonia.ExecutionContext, inputs gorgonia.Nodes, output *Node) (err error) {
	defer guard(f.name, &err)
	if len(f.def.Grads) == 0 || !f.ordered && f.graph.isDetached(output) {
		return nil
	}
	upstream, err := output.Grad()
	if err != nil {
		return err
	}
	a := Args{In: make([]kernel.Buffer, f.inputs)}
	if a.Upstream, err = f.out.Read(upstream, new(kernel.Buffer)); err != nil {
		return fmt.Errorf("the upstream gradient %w", err)
	}
	if a.Out, err = f.out.Read(output.Value(), new(kernel.Buffer)); err != nil {
		return fmt.Errorf("the output %w", err)
	}
	for i := range a.In {
		if a.In[i], err = f.read(i, inputs[i].Value(), false); err != nil {
			return err
		}
	}
	if f.def.Saves > 0 {
		a.Out, a.Saved = f.out.NewHost(), f.def.newSaved()
		if err := f.run(f.def.Forward(a)); err != nil {
			return err
		}
	}
	a.Grads = f.termsFor(output)
	for i, g := range f.def.Grads {
		total, err := inputs[g.Of].Grad()
		a.Grad = a.Grads[i]
		if err == nil && (i == 0 || !f.def.Joint) {
			err = f.run(g.Kernel(a))
		}
		if err != nil {
			return err
		}
		if err := value.AddTo(f.specs[g.Of], total, a.Grad); err != nil {
			return fmt.Errorf("the gradient of %s %w", inputs[g.Of].Name(), err)
		}
	}
	return nil
}

// termsFor gives the buffers of DoDiff, which are kept unless output is in a cloned graph.
func (f *forward) termsFor(output *Node) (terms []kernel.Buffer) {
	if output == f.node && f.terms != nil {
		return f.terms
	}
	for _, g := range f.def.Grads {
		terms = append(terms, f.specs[g.Of].NewHost())
	}
	if output == f.node {
		f.terms = terms
	}
	return terms
}

// isDetached reports whether no gradient can reach n. The Lisp machine differentiates such a
// node all the same, with an upstream gradient of 0, which an infinite slope would turn into NaN.
func (s *graphState) isDetached(n *Node) bool {
	if n.Graph() != s.g {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if nodes := s.g.AllNodes(); len(s.detached) != len(nodes) {
		s.detached = detachedAmong(nodes)
	}
	return s.detached[n]
}

// detachedAmong tells for each node whether it has readers, and none of them gives it a gradient.
func detachedAmong(nodes gorgonia.Nodes) map[*Node]bool {
	detached, reached := make(map[*Node]bool, len(nodes)), map[*Node]bool{}
	for _, n := range nodes {
		detached[n] = false
	}
	for _, n := range slices.Backward(nodes) {
		if n.Type() == nil || IsMarker(n) {
			continue
		}
		f, isOurs := n.Op().(*forward)
		for i, child := range native.Children(n) {
			hasGrad := !isOurs || slices.ContainsFunc(f.def.Grads, func(g Grad) bool { return g.Of == i })
			reached[child] = reached[child] || hasGrad && !detached[n]
			detached[child] = !reached[child]
		}
	}
	return detached
}
