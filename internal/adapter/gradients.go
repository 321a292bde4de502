package adapter

import (
	"fmt"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

const gradientCopyName = "copy of a gradient"

// GradientCopies give each leaf a gradient in memory of its own. Gorgonia's solvers clear a gradient once they
// have used it, yet its Add hands one node to both terms, and a gradient may even be an input or a constant.
type GradientCopies []gradientCopy

type gradientCopy struct{ leaf, shared, own *Node }

// CopySharedGradients adds the copies that the leaves among nodes need. They are left
// roots of the graph, so that machines which were built before go on as they did.
func CopySharedGradients(nodes gorgonia.Nodes) (copies GradientCopies, err error) {
	members, taken := map[*Node]bool{}, map[*Node]bool{}
	for _, n := range nodes {
		members[n] = true
	}
	for _, leaf := range nodes {
		shared := leaf.Deriv()
		if !leaf.IsVar() || shared == nil {
			continue
		}
		if b := ours(shared); b != nil && b.name == gradientCopyName { // another machine's
			shared = native.Children(shared)[0]
		}
		if !members[shared] || !value.SpecOf(shared).Type().IsFloat() {
			continue
		}
		memory := shared
		for native.IsReshape(memory) {
			memory = native.Children(memory)[0]
		}
		if !taken[memory] && !memory.IsVar() && !native.IsConstant(memory) {
			taken[memory] = true
			continue
		}
		own, err := Apply(Def{
			Name: gradientCopyName, label: fmt.Sprint(gradientCopyName, " for node ", leaf.ID()), Dtype: shared.Dtype(), Shape: shared.Shape(),
			Forward: func(a Args) kernel.Call { return kernel.Copy{Src: a.In[0], Dst: a.Out} },
		}, shared)
		if err != nil {
			return nil, err
		}
		copies = append(copies, gradientCopy{leaf, shared, own})
	}
	return copies, nil
}

// Nodes lists the copies.
func (copies GradientCopies) Nodes() (nodes gorgonia.Nodes) {
	for _, c := range copies {
		nodes = append(nodes, c.own)
	}
	return nodes
}

// Attach makes the copies what Node.Grad returns.
func (copies GradientCopies) Attach() {
	for _, c := range copies {
		native.SetDeriv(c.leaf, c.own)
	}
}

// Detach undoes Attach.
func (copies GradientCopies) Detach() {
	for _, c := range copies {
		native.SetDeriv(c.leaf, c.shared)
	}
}
