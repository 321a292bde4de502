package adapter

import (
	"fmt"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Pack is an op with several results. They lie in one vector, with whatever the
// backward pass needs, since Gorgonia's machines cannot carry a tuple. The
// gradient of the vector gathers those of the parts, so one kernel serves all.
type Pack struct {
	name   string
	node   *Node
	factor float64
}

// ApplyPack adds an op whose output is a vector of n elements.
func ApplyPack(def Def, n int, inputs ...*Node) (Pack, error) {
	def.Shape, def.packed = tensor.Shape{n}, true
	node, err := Apply(def, inputs...)
	return Pack{def.Name, node, 1}, err
}

// Times returns a Pack whose parts are multiplied by factor.
func (p Pack) Times(factor float64) Pack {
	p.factor = factor
	return p
}

func (p Pack) move(src, dst kernel.Buffer) kernel.Call {
	if p.factor == 1 {
		return kernel.Copy{Src: src, Dst: dst}
	}
	return kernel.Blend{A: p.factor, X: src, Out: dst}
}

// Result is the part that an op with one result returns.
func (p Pack) Result(offset int, shape tensor.Shape) (*Node, error) {
	return p.part(offset, shape, true)
}

// Part is one of several results, which the caller may leave unused.
func (p Pack) Part(offset int, shape tensor.Shape, differentiable bool) (*Node, error) {
	n, err := p.part(offset, shape, differentiable)
	if err == nil && !n.IsScalar() {
		// The Lisp machine refuses a graph with a root that is not a scalar.
		_, err = Sink(n)
	}
	return n, err
}

func (p Pack) part(offset int, shape tensor.Shape, differentiable bool) (*Node, error) {
	size := kernel.Product(shape)
	def := Def{
		Name: p.name, Params: fmt.Sprint("part ", offset, differentiable, p.factor), factor: p.factor, Dtype: p.node.Dtype(), Shape: shape,
		Sweep:   p.node.Op().(*forward).def.Sweep,
		Forward: func(a Args) kernel.Call { return p.move(a.In[0].Slice(offset, size), a.Out) },
	}
	if differentiable {
		def.Grads = []Grad{{Kernel: func(a Args) kernel.Call {
			return kernel.Sequence{kernel.Fill{Dst: a.Grad}, p.move(a.Upstream, a.Grad.Slice(offset, size))}
		}}}
	}
	return Apply(def, p.node)
}
