package adapter

import (
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Step is a node's work, for a machine that manages memory itself.
type Step struct {
	Name          string          // as errors give it
	Label         string          // with the attributes
	Problem       *kernel.Problem // if it has a plan
	Reads, Writes gorgonia.Nodes
	// Over is the node in Reads whose memory the last of Writes may take, if any.
	Over *Node
	// Saves, if it has a shape, is one more write, before the others. SavedBy, if set,
	// is the node whose such write is one more read, after the others.
	Saves   value.Spec
	SavedBy *Node
	Call    func(reads, writes []kernel.Buffer) kernel.Call
}

// StepOf returns the work of n, if its op is one of ours or the Log of our softmax. runs
// tells which nodes the machine computes: a forward pass may take on its gradient's work.
func StepOf(n *Node, runs func(*Node) bool) (Step, bool) {
	switch op := n.Op().(type) {
	case *forward:
		return op.step(n, runs).of(op), true
	case *backward:
		return op.step(n, runs).of(op.fwd), true
	default:
		return logStep(n)
	}
}

// of adds what both passes of an op have in common.
func (s Step) of(f *forward) Step {
	s.Problem = f.def.Problem
	call := s.Call
	if f.def.SetTraining != nil { // its calls depend on its mode
		s.Call = func(reads, writes []kernel.Buffer) kernel.Call {
			return kernel.EachRun(func() kernel.Call { return call(reads, writes) })
		}
	}
	return s
}

// IsMarker reports whether n exists only for Gorgonia's own machines.
func IsMarker(n *Node) bool {
	f, ok := n.Op().(*forward)
	return ok && !f.def.readsInput
}

func (f *forward) step(n *Node, runs func(*Node) bool) Step {
	s := Step{Name: f.name, Label: f.label, Reads: native.Children(n)[:f.inputs], Writes: gorgonia.Nodes{n}}
	if f.def.InPlace {
		s.Over = s.Reads[0]
	}
	if f.def.Saves > 0 {
		s.Saves = f.def.saved()
	}
	gradients := f.running(runs)
	if !f.early || n != f.node || len(gradients) == 0 {
		s.Call = func(reads, writes []kernel.Buffer) kernel.Call {
			a := Args{In: reads, Out: writes[len(writes)-1]}
			if f.def.Saves > 0 {
				a.Saved = writes[0]
			}
			return f.def.Forward(a)
		}
		return s
	}
	for _, b := range gradients {
		s.Writes = append(s.Writes, b.node)
	}
	g := gradients[0].grad
	s.Over = nil
	if g.Over == OverInput {
		s.Over = s.Reads[g.Of]
	}
	s.Call = func(reads, writes []kernel.Buffer) kernel.Call {
		return g.Early(Args{In: reads, Out: writes[0]}.writing(gradients, writes[1:]), f.upstream)
	}
	return s
}

func (f *forward) running(runs func(*Node) bool) []*backward {
	return slices.DeleteFunc(slices.Clone(f.family), func(b *backward) bool { return !runs(b.node) })
}

func (b *backward) step(n *Node, runs func(*Node) bool) Step {
	children := native.Children(n)
	s := Step{Name: b.name, Label: b.label, Writes: gorgonia.Nodes{n}}
	gradients := b.with(func() []*backward { return b.fwd.running(func(other *Node) bool { return n == b.node && runs(other) }) })
	for _, other := range gradients[1:] {
		s.Writes = append(s.Writes, other.node)
	}
	var positions []int
	for i, child := range children {
		if b.reads(i) {
			s.Reads, positions = append(s.Reads, child), append(positions, i)
		}
	}
	if b.fwd.def.Saves > 0 {
		s.SavedBy = children[1]
	}
	if b.overwrites >= 0 {
		s.Over = children[b.overwrites]
	} else if b.grad.Identity {
		s.Over = children[0]
	}
	s.Call = func(reads, writes []kernel.Buffer) kernel.Call {
		operands := make([]kernel.Buffer, len(children))
		for i, at := range positions {
			operands[at] = reads[i]
		}
		a := b.args(operands).writing(gradients, writes)
		if s.SavedBy != nil {
			a.Saved = reads[len(reads)-1]
		}
		return b.grad.Kernel(a)
	}
	return s
}
