package adapter

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// backward is the Gorgonia op of a Grad. Its children are the upstream
// gradient, the forward output if it is read, and then the listed inputs.
type backward struct {
	base
	fwd      *forward
	grad     *Grad
	position int // of grad in the Def
	listed   []int
	done     kernel.Buffer // the gradient, if another node has computed it
	redone   kernel.Buffer // the forward output, computed again
}

func newBackward(f *forward, position int, inputs gorgonia.Nodes, output, upstream *Node) (*Node, error) {
	g := &f.def.Grads[position]
	b := &backward{fwd: f, grad: g, position: position, listed: g.Inputs}
	b.base = base{
		name: f.name, label: fmt.Sprintf("∂%s/∂%d", f.label, g.Of), overwrites: -1,
		ordered: f.ordered && f.def.Collective.Backward,
		// Were it merged with the like gradient of another node, two parameters could share its memory.
		owner: output.ID(),
		out:   spec{value.SpecOf(inputs[g.Of]), inputs[g.Of].Type()},
	}
	children := gorgonia.Nodes{upstream}
	if g.Output {
		children = append(children, output)
	}
	if b.mayRedo() {
		b.listed = nil
		for i := range f.inputs {
			b.listed = append(b.listed, i)
		}
	}
	for _, i := range b.listed {
		children = append(children, inputs[i])
	}
	switch g.Over {
	case OverUpstream:
		b.overwrites = 0
	case OverInput:
		b.overwrites = b.childOf(g.Of)
	case OverNothing:
	}
	return b.attach(b, children)
}

// mayRedo reports whether the gradient reads an output that native ops can reach.
func (b *backward) mayRedo() bool { return b.grad.Output && !b.fwd.def.packed }

// childOf is the position of a listed forward input among the children.
func (b *backward) childOf(input int) int {
	if b.grad.Output {
		return 2 + slices.Index(b.listed, input)
	}
	return 1 + slices.Index(b.listed, input)
}

// args arranges the children's buffers for the kernel.
func (b *backward) args(children []kernel.Buffer) Args {
	a := Args{In: make([]kernel.Buffer, b.fwd.inputs), Upstream: children[0]}
	if b.grad.Output {
		a.Out = children[1]
	}
	for _, i := range b.listed {
		a.In[i] = children[b.childOf(i)]
	}
	return a
}

// reads reports whether the kernel itself reads child i.
func (b *backward) reads(i int) bool {
	return i == 0 || i == 1 && b.grad.Output || slices.ContainsFunc(b.grad.Inputs, func(input int) bool { return b.childOf(input) == i })
}

func (b *backward) Do(values ...gorgonia.Value) (gorgonia.Value, error) {
	return b.call(b.compute, nil, values)
}

func (b *backward) UsePreallocDo(prealloc gorgonia.Value, values ...gorgonia.Value) (gorgonia.Value, error) {
	return b.call(b.compute, prealloc, values)
}

func (b *backward) compute(granted bool, values []gorgonia.Value) (out kernel.Buffer, err error) {
	home := b.atHome(values)
	if err := b.begin(home); err != nil {
		return out, err
	}
	if done := b.collect(values, home); done.Present() {
		return done, nil
	}
	if home && b.learn().unwanted {
		return b.output(true), nil
	}
	redo := b.mayRedo() && (!home || b.fwd.learn().exposed || b.fwd.def.Saves > 0 && value.Address(values[1]) != b.fwd.kept.Host)
	operands := make([]kernel.Buffer, len(values))
	for i, v := range values {
		if redo || b.reads(i) {
			if operands[i], err = b.read(i, v, home); err != nil {
				return out, err
			}
		}
	}
	a := b.args(operands)
	a.Saved = b.fwd.saved
	if redo {
		if a.Out, a.Saved, err = b.redo(a.In, home); err != nil {
			return out, err
		}
	}
	over := b.overwrites
	if home && over >= 0 && alone(over, operands) &&
		(granted && b.learn().mayOverwrite || b.grad.Over == OverInput && b.ownsInput(operands[over])) {
		a.Grad = operands[over]
	} else {
		a.Grad = b.output(home)
	}
	if !home {
		return a.Grad, b.run(b.grad.Kernel(a.writing([]*backward{b}, []kernel.Buffer{a.Grad})))
	}
	err = b.fwd.computeFor(b.with(b.fwd.sureToRun), a, b.grad.Kernel)
	b.done = kernel.Buffer{}
	return a.Grad, err
}

// with lists b, and then those of some other gradients that share its work.
func (b *backward) with(others func() []*backward) []*backward {
	if !b.fwd.def.Joint || !slices.Contains(b.fwd.family, b) {
		return []*backward{b}
	}
	return append([]*backward{b}, slices.DeleteFunc(others(), func(other *backward) bool { return other == b })...)
}

// collect returns the gradient if it was computed since the forward pass that made these values.
func (b *backward) collect(values []gorgonia.Value, home bool) (done kernel.Buffer) {
	if b.done.Present() && (home && !b.grad.Output || b.grad.Output && value.Address(values[1]) == b.fwd.kept.Host) {
		done, b.done = b.done, kernel.Buffer{}
	}
	return done
}

// redo computes the forward output again, as a native op may have overwritten it.
func (b *backward) redo(inputs []kernel.Buffer, home bool) (out, saved kernel.Buffer, err error) {
	out, saved = b.redone, b.fwd.saved
	if !home || !out.Present() {
		out = b.fwd.out.NewHost()
	}
	if !home || !saved.Present() {
		saved = b.fwd.def.newSaved()
	}
	if home {
		b.redone = out
	}
	return out, saved, b.run(b.fwd.def.Forward(Args{In: inputs, Out: out, Saved: saved}))
}

// ownsInput reports whether data, the value of the input that this is the
// gradient of, is of no use to anything but this op's two passes.
func (b *backward) ownsInput(data kernel.Buffer) bool {
	x, facts := b.children[b.overwrites], b.learn()
	if !x.IsVar() {
		return facts.soleReader && facts.mayOverwrite
	}
	if !facts.soleReader || !b.fwd.armed || native.HasDualValue(x) {
		return false
	}
	for _, other := range facts.otherLeaves {
		if value.Storage(other.Value()).Overlaps(data) {
			return false
		}
	}
	return true
}

// DiffWRT claims the float children, so that a second derivative reaches SymDiff's error.
func (b *backward) DiffWRT(inputs int) []bool {
	wrt := make([]bool, inputs)
	for i := range wrt {
		wrt[i] = b.specs[i].Type().IsFloat()
	}
	return wrt
}

func (b *backward) SymDiff(gorgonia.Nodes, *Node, *Node) (gorgonia.Nodes, error) {
	return nil, errors.New(b.name + ": second derivatives are not supported")
}
