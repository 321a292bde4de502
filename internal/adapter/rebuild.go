package adapter

import "gorgonia.org/gorgonia"

// Inputs returns the operands of n, if it is an op of ours that can be made again on others.
func Inputs(n *Node, children gorgonia.Nodes) (gorgonia.Nodes, bool) {
	f, ok := n.Op().(*forward)
	if !ok || f.ordered {
		return nil, false
	}
	return children[:f.inputs], true
}

// Rebuild applies the op of n to other inputs.
func Rebuild(n *Node, inputs gorgonia.Nodes) (*Node, error) {
	return apply(n.Op().(*forward).def, inputs)
}

// Sink keeps n from being a root of its graph, which the Lisp machine would take for a cost.
func Sink(n *Node) (*Node, error) { return marker(sinkName, n) }
