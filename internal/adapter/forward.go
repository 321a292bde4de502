package adapter

import (
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// forward is the Gorgonia op of a Def. Its children are the inputs, then any markers.
type forward struct {
	base
	def    *Def
	inputs int
	saved  kernel.Buffer   // by the last run at home
	terms  []kernel.Buffer // for the Lisp machine to add to the gradients

	// probe finds out whether the machine gives a leaf a dual value; see armProbe.
	probe *Node
	armed bool

	// family has the backward op of the Def's first gradient, and of those that are joint with it.
	family []*backward
	// early says that this pass can compute them along with its output, for upstream.
	early    bool
	upstream float64

	logReplaced bool // see NoteReplaced
}

func (f *forward) Do(values ...gorgonia.Value) (gorgonia.Value, error) {
	return f.call(f.compute, nil, values)
}

func (f *forward) UsePreallocDo(prealloc gorgonia.Value, values ...gorgonia.Value) (gorgonia.Value, error) {
	return f.call(f.compute, prealloc, values)
}

func (f *forward) compute(granted bool, values []gorgonia.Value) (out kernel.Buffer, err error) {
	home := f.atHome(values)
	if err := f.begin(home); err != nil {
		return out, err
	}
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
		a.Saved = f.def.newSaved()
		return a.Out, f.run(f.def.Forward(a))
	}
	if !f.saved.Present() {
		f.saved = f.def.newSaved()
	}
	a.Saved = f.saved
	for _, b := range f.family {
		b.done = kernel.Buffer{}
	}
	var sure []*backward
	if f.early {
		sure = f.sureToRun()
	}
	if len(sure) == 0 {
		return a.Out, f.run(f.def.Forward(a))
	}
	first := sure[0]
	g := first.grad
	if g.Over == OverInput && alone(g.Of, a.In) && first.ownsInput(a.In[g.Of]) {
		a.Grad = a.In[g.Of]
	} else {
		a.Grad = first.output(true)
	}
	return a.Out, f.computeFor(sure, a, func(a Args) kernel.Call { return g.Early(a, f.upstream) })
}

// sureToRun lists the wanted gradients that are in every machine that has this
// pass, so that none of those is an evaluation of part of the graph.
func (f *forward) sureToRun() []*backward {
	machines := f.machines.Load()
	return slices.DeleteFunc(slices.Clone(f.family), func(b *backward) bool {
		return machines == 0 || machines != b.machines.Load() || b.learn().unwanted
	})
}

// computeFor computes gradients, the first of them in a.Grad, for their nodes to collect.
func (f *forward) computeFor(gradients []*backward, a Args, call func(Args) kernel.Call) error {
	buffers := []kernel.Buffer{a.Grad}
	for _, b := range gradients[1:] {
		buffers = append(buffers, b.output(true))
	}
	if err := f.run(call(a.writing(gradients, buffers))); err != nil {
		return err
	}
	for i, b := range gradients {
		b.done = buffers[i]
	}
	return nil
}

// writing gives each of some gradients its buffer.
func (a Args) writing(gradients []*backward, buffers []kernel.Buffer) Args {
	a.Grad, a.Grads = buffers[0], make([]kernel.Buffer, len(gradients[0].fwd.def.Grads))
	for i, b := range gradients {
		a.Grads[b.position] = buffers[i]
	}
	return a
}

func (f *forward) SetTraining(training bool) error {
	if f.def.SetTraining != nil {
		f.def.SetTraining(training)
	}
	f.warnOfLog()
	return f.base.SetTraining(training)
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
	if f.def.Log != nil {
		if ofLog, others := splitUpstream(output, upstream); ofLog != nil {
			return f.diffThroughLog(inputs, output, ofLog, others)
		}
	}
	return f.diff(inputs, output, upstream)
}

func (f *forward) diff(inputs gorgonia.Nodes, output, upstream *Node) (grads gorgonia.Nodes, err error) {
	grads = make(gorgonia.Nodes, len(inputs))
	for i := range f.def.Grads {
		g := &f.def.Grads[i]
		// A leaf's gradient needs memory of its own, since solvers change it, and a native op may pass this one on to a leaf.
		if g.Identity && ours(inputs[g.Of]) != nil && !upstream.IsScalar() {
			grads[g.Of] = upstream
			continue
		}
		if grads[g.Of], err = newBackward(f, i, inputs, output, upstream); err != nil {
			return nil, err
		}
		b, isOurs := grads[g.Of].Op().(*backward)
		if !isOurs || output != f.node || i > 0 && !f.def.Joint {
			continue
		}
		if len(f.family) > 0 && f.family[0].children[0] != upstream { // the newest differentiation takes over
			f.family = nil
		}
		if !slices.Contains(f.family, b) {
			f.family = append(f.family, b)
		}
		f.upstream, f.early = constantUpstream(upstream)
		f.early = f.early && g.Early != nil
		if g.Over == OverInput {
			f.armProbe(inputs[g.Of], b)
		}
	}
	return grads, nil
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
