package adapter

import (
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// NameOf is the Name in the Def of n, or "" if n is no forward op of ours.
func NameOf(n *Node) string {
	if f, ok := n.Op().(*forward); ok {
		return f.name
	}
	return ""
}

// IsPack reports whether n is the vector that holds the results of a [Pack].
func IsPack(n *Node) bool {
	f, ok := n.Op().(*forward)
	return ok && f.def.packed
}

// Pin keeps the tape machine from writing over some nodes until reader has run.
// It is a marker that comes after reader, and that the machine takes to read them.
func Pin(reader *Node, nodes ...*Node) (*Node, error) {
	return apply(&Def{
		Name: "pin", Dtype: tensor.Float32,
		Forward: func(a Args) kernel.Call { return kernel.Fill{Dst: a.Out} },
	}, append(gorgonia.Nodes{reader}, nodes...))
}
