package adapter

import (
	"fmt"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Result is one of the results of an op. They lie in one vector, its pack, with whatever the
// backward pass needs, since Gorgonia's machines cannot carry a tuple. A node selects each.
// The gradient of the vector gathers those of the results, so one kernel serves all.
type Result struct {
	Offset int
	Shape  tensor.Shape
	Factor float64 // by which the part of the pack is multiplied

	Differentiable bool
	Optional       bool // the caller may leave it unused
}

// In is the result's part of the pack, or of the pack's gradient.
func (r Result) In(pack kernel.Buffer) kernel.Buffer {
	return pack.Slice(r.Offset, kernel.Product(r.Shape))
}

func unpack(pack *Node, results []Result) (nodes gorgonia.Nodes, err error) {
	for _, r := range results {
		n, err := Apply(r.selection(pack), pack)
		if err == nil && r.Optional && !n.IsScalar() {
			_, err = Sink(n)
		}
		if err != nil {
			return nil, err
		}
		nodes = append(nodes, n)
	}
	return nodes, nil
}

func (r Result) selection(pack *Node) Def {
	whole := pack.Op().(*forward).def
	def := Def{
		Name: whole.Name, label: fmt.Sprint(whole.Name, "{part ", r.Offset, r.Differentiable, r.Factor, "}"),
		Dtype: whole.Dtype, Shape: r.Shape, Problem: whole.Problem, factor: r.Factor,
		Forward: func(a Args) kernel.Call { return r.move(r.In(a.In[0]), a.Out) },
	}
	if r.Differentiable {
		def.Grads = []Grad{{Kernel: func(a Args) kernel.Call {
			return kernel.Sequence{kernel.Fill{Dst: a.Grad}, r.move(a.Upstream, r.In(a.Grad))}
		}}}
	}
	return def
}

func (r Result) move(src, dst kernel.Buffer) kernel.Call {
	if r.Factor == 1 {
		return kernel.Copy{Src: src, Dst: dst}
	}
	return kernel.Axpby{A: r.Factor, X: src, Out: dst}
}
