// Package adapter turns a description of an op into Gorgonia nodes. Hashing,
// typing, views, buffers, aliasing, panics and both of Gorgonia's machines are
// handled here, once; docs/architecture.md gives the reasons.
package adapter

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Node is a Gorgonia node.
type Node = gorgonia.Node

// Def describes an [Op] on operands of some types and shapes.
type Def struct {
	Name string // as errors give it; an Op's is filled in
	// Op, if set, is the op in its canonical form, such as with a negative axis resolved.
	Op    Op
	Dtype tensor.Dtype
	Shape tensor.Shape
	// Results, if set, are the parts of the output that the caller gets.
	Results []Result

	Forward func(Args) kernel.Call
	// InPlace says that Forward is right when Out is In[0].
	InPlace bool
	Grads   []Grad
	// Joint says that the Grads share their work. They differ only in Of, and
	// overwrite nothing; one call of Kernel or Early fills all that are wanted.
	Joint bool
	// Saves is how many numbers, of the type that Dtype is computed in, Forward leaves for
	// the gradients. Those must read the output.
	Saves int
	// SavesRounded says that those numbers are of Dtype itself.
	SavesRounded bool
	// Problem, if the op has a plan, is what its kernels take their lines from.
	Problem    *kernel.Problem
	Collective *Collective
	// Probabilities marks a softmax. Log, if set, then gives their logarithm from the same inputs, with Grads that match.
	Probabilities bool
	Log           Op

	// SetTraining, if set, is told the mode of each of Gorgonia's machines that is built.
	SetTraining func(bool)

	label      string  // ops with one label are merged; by default it is the name
	factor     float64 // of a part
	packed     bool    // only part nodes read the output
	readsInput bool
}

// Grad describes the gradient of an op for one input.
type Grad struct {
	Of     int
	Inputs []int // the forward inputs that Kernel reads
	Output bool  // whether it reads the forward output
	Over   Overwrite
	// Identity says that Kernel only copies the upstream gradient, which may then stand for it.
	Identity bool
	Kernel   func(Args) kernel.Call
	// Early, if set, is the forward pass and this gradient in one call. It serves
	// when the op's one differentiable part has a constant upstream gradient.
	Early func(a Args, upstream float64) kernel.Call
}

// Overwrite names the operand whose memory a gradient may take.
type Overwrite int

// The operands that can be overwritten.
const (
	OverNothing Overwrite = iota
	OverUpstream
	// OverInput is input Of, which must be among Grad.Inputs. A leaf that
	// nothing else reads is given up too, so only the user may ask for this.
	OverInput
)

// Args are the buffers of one call. Those that it did not declare are absent.
type Args struct {
	In             []kernel.Buffer
	Out, Saved     kernel.Buffer
	Upstream, Grad kernel.Buffer
	Grads          []kernel.Buffer // in place of Grad for a Joint op, in the order of Def.Grads
}

func (d *Def) saved() value.Spec {
	if d.SavesRounded {
		return value.Spec{Dtype: d.Dtype, Shape: tensor.Shape{d.Saves}}
	}
	return value.Spec{Dtype: value.Compute(d.Dtype), Shape: tensor.Shape{d.Saves}}
}

func (d *Def) newSaved() kernel.Buffer {
	if d.Saves == 0 {
		return kernel.Buffer{}
	}
	return d.saved().NewHost()
}

// Count is how many ops of some name g has.
func Count(g *gorgonia.ExprGraph, name string) (n int) {
	for _, node := range g.AllNodes() {
		if f, ok := node.Op().(*forward); ok && f.name == name {
			n++
		}
	}
	return n
}

// Apply adds an op that is no [Op], and has no attributes, to the graph of its inputs.
func Apply(def Def, inputs ...*Node) (*Node, error) {
	def.readsInput = true
	return apply(&def, inputs)
}

// apply makes the node. It comes after its inputs and any others, which it does not read.
func apply(def *Def, inputs []*Node, others ...*Node) (n *Node, err error) {
	defer guard(def.Name, &err)
	if _, err := kernel.SizeOf(value.TypeOf(def.Dtype), def.Shape...); err != nil {
		return nil, fmt.Errorf("the result's %w", err)
	}
	f := &forward{def: def, inputs: len(inputs)}
	children := slices.Concat(inputs, others)
	for _, g := range def.Grads {
		x := inputs[g.Of]
		if g.Over == OverInput && x.IsVar() && x.DataSize() > 1 {
			if f.probe, err = marker(probeName, x); err != nil {
				return nil, err
			}
			children = append(children, f.probe)
		}
	}
	f.base = base{name: def.Name, label: cmp.Or(def.label, def.Name), out: specFor(def.Dtype, def.Shape), overwrites: -1}
	f.ordered = def.Collective != nil
	if f.ordered {
		def.Collective.watchAll(def)
	}
	if def.InPlace {
		f.overwrites = 0
	}
	return f.attach(f, children)
}

// ProblemOf returns the Problem of the op whose result, or one of whose results, n is.
func ProblemOf(n *Node) (*kernel.Problem, error) {
	if n == nil {
		return nil, errors.New("the node is nil")
	}
	if f, ok := n.Op().(*forward); ok && f.def.Problem != nil {
		return f.def.Problem, nil
	}
	return nil, fmt.Errorf("%s is not the result of a fused softmax or loss", n.Name())
}

const (
	probeName = "probe"
	sinkName  = "sink"
	turnName  = "turn"
)

// marker hangs a scalar zero on x, without reading x.
func marker(name string, x *Node) (*Node, error) {
	dt := x.Dtype()
	if !value.TypeOf(dt).IsFloat() {
		dt = tensor.Float32
	}
	return apply(&Def{
		Name: name, Dtype: dt,
		Forward: func(a Args) kernel.Call { return kernel.Fill{Dst: a.Out} },
	}, []*Node{x})
}

// guard names the op in *err, and turns a panic into an error: ops run on the
// machine's goroutine, where a panic would end the process.
func guard(name string, err *error) {
	if p := recover(); p != nil {
		*err = kernel.Recovered(p)
	}
	if *err != nil {
		*err = fmt.Errorf("%s: %w", name, *err)
	}
}
