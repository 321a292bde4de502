package adapter

import (
	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
)

// forward is the Gorgonia op of a Def. Its children are the inputs, then any probe.
type forward struct {
	base
	def    *Def
	inputs int

	// probe finds out whether the machine gives a leaf a dual value; see armProbe.
	probe *Node
	armed bool

	// early is the gradient that this pass can compute along with its output.
	early    *backward
	upstream float64
	done     kernel.Buffer // that gradient, until early collects it
}

func (f *forward) Do(values ...gorgonia.Value) (gorgonia.Value, error) {
	return f.call(f.compute, nil, values)
}

func (f *forward) UsePreallocDo(prealloc gorgonia.Value, values ...gorgonia.Value) (gorgonia.Value, error) {
	return f.call(f.compute, prealloc, values)
}

func (f *forward) compute(granted bool, values []gorgonia.Value) (out kernel.Buffer, err error) {
	home := f.atHome(values)
	a := Args{In: make([]kernel.Buffer, f.inputs)}
	for i := 0; i < f.inputs && f.def.readsInput; i++ {
		if a.In[i], err = f.read(i, values[i], home); err != nil {
			return out, err
		}
	}
	if granted && home && f.learn().mayOverwrite && alone(0, a.In) {
		a.Out = a.In[0]
	} else {
		a.Out = f.output(home)
	}
	if !home {
		return a.Out, f.run(f.def.Forward(a))
	}
	f.done = kernel.Buffer{}
	if !f.runsEarly() {
		return a.Out, f.run(f.def.Forward(a))
	}

	g := f.early.grad
	if g.Over == OverInput && alone(g.Of, a.In) && f.early.ownsInput(a.In[g.Of]) {
		a.Grad = a.In[g.Of]
	} else {
		a.Grad = f.early.output(true)
	}
	if err = f.run(g.Early(a, f.upstream)); err == nil {
		f.done = a.Grad
	}
	return a.Out, err
}

// runsEarly reports whether the backward pass is sure to follow: it is in every
// machine that has this pass, so none is an evaluation of part of the graph.
func (f *forward) runsEarly() bool {
	machines := f.machines.Load()
	return f.early != nil && machines > 0 && machines == f.early.machines.Load()
}

func (f *forward) DiffWRT(inputs int) []bool {
	wrt := make([]bool, inputs)
	for _, g := range f.def.Grads {
		wrt[g.Of] = true
	}
	return wrt
}

func (f *forward) SymDiff(inputs gorgonia.Nodes, output, upstream *Node) (grads gorgonia.Nodes, err error) {
	defer guard(f.name, &err)
	grads = make(gorgonia.Nodes, len(inputs))
	for i := range f.def.Grads {
		g := &f.def.Grads[i]
		if grads[g.Of], err = newBackward(f, g, inputs, output, upstream); err != nil {
			return nil, err
		}
		b, isOurs := grads[g.Of].Op().(*backward)
		if !isOurs || output != f.node {
			continue
		}
		if v, constant := constantUpstream(upstream); constant && g.Early != nil {
			f.early, f.upstream = b, v
		}
		if g.Over == OverInput {
			f.armProbe(inputs[g.Of], b)
		}
	}
	return grads, nil
}

// constantUpstream returns the upstream gradient of a packed op's one scalar part, if it is a constant.
func constantUpstream(packGrad *Node) (float64, bool) {
	b, ok := packGrad.Op().(*backward)
	if !ok || !native.IsConstant(b.children[0]) {
		return 0, false
	}
	switch v := b.children[0].Value().(type) {
	case *gorgonia.F32:
		return float64(*v), true
	case *gorgonia.F64:
		return float64(*v), true
	default:
		return 0, false
	}
}

// armProbe lets the op tell an input from a parameter on its very first run.
// BindDualValues gives a leaf its dual value only once one of its gradients has
// been computed, which would be too late. The probe is a zero that counts as a
// gradient of the leaf, and runs before the op does.
func (f *forward) armProbe(leaf *Node, b *backward) {
	if f.probe == nil || !readOnlyBy(leaf, f.probe, f.node, b.node) {
		return
	}
	gorgonia.SetDerivOf(f.probe, leaf)
	gorgonia.SetDerivOf(b.node, leaf)
	f.armed = true
}
