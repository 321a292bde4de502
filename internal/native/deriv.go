package native

import "gorgonia.org/gorgonia"

// MarkGradient makes IsGradient true of a node that a SymDiff made on its way.
func MarkGradient(n *Node) { gorgonia.WithGroupName("gradients")(n) }

// SetDeriv makes deriv the node that leaf.Grad reads. Unlike gorgonia.SetDerivOf it
// does not also make the tape machine add deriv to the leaf's dual value.
func SetDeriv(leaf, deriv *Node) { *member[*Node](leaf, "deriv") = deriv }
