package adapter

import (
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/native"
)

// Gorgonia lets an op overwrite an input once that node has no later reader,
// and overlooks that Reshape and a few other ops return their input's memory.
// This file finds out from the graph what is really shared.

// facts are what an op knows of its place in the graph.
type facts struct {
	graphSize    int
	mayOverwrite bool // the child to overwrite shares its memory with no other node
	soleReader   bool // and only this op's two passes read it
	otherLeaves  gorgonia.Nodes
	exposed      bool // a native op may overwrite the output while it is still needed
	unwanted     bool // nothing reads the output, and it is no gradient that was asked for
}

// learn returns the facts, worked out afresh if the graph has grown.
func (b *base) learn() *facts {
	g := b.node.Graph()
	if b.facts != nil && b.facts.graphSize == len(g.AllNodes()) {
		return b.facts
	}
	readers := native.Readers(b.node)
	f := &facts{
		graphSize: len(g.AllNodes()),
		exposed:   exposed(b.node),
		unwanted:  isIdle(b.node),
	}
	if b.overwrites >= 0 {
		child := b.children[b.overwrites]
		// Under a Set statement Gorgonia grants even a live input.
		f.mayOverwrite = private(child, nil) && !slices.ContainsFunc(readers, native.IsSet)
		if op, ok := b.node.Op().(*backward); ok && op.grad.Over == OverInput {
			f.soleReader = readOnlyBy(child, b.node, op.fwd.node, op.fwd.probe)
			f.otherLeaves = slices.DeleteFunc(slices.Clone(g.AllNodes()), func(n *Node) bool {
				return n == child || !n.IsVar() && !native.IsConstant(n)
			})
		}
	}
	b.facts = f
	return f
}

// mayAlias reports whether n's value may be the memory of a child that is still
// in use. Ours take a child's memory only when it is private and dead.
func mayAlias(n *Node) bool { return ours(n) == nil && !native.ReturnsOwnMemory(n) }

// mayWriteOver reports whether native op n may write its result over child.
func mayWriteOver(n, child *Node) bool {
	return ours(n) == nil && native.Overwritable(n) == child
}

// isIdle reports whether n is a gradient of ours that nobody wants, and so is never computed.
func isIdle(n *Node) bool {
	_, ok := n.Op().(*backward)
	return ok && len(n.DerivOf()) == 0 && len(native.Readers(n)) == 0
}

// readOnlyBy reports whether no node but these reads the elements of n.
func readOnlyBy(n *Node, these ...*Node) bool {
	return !slices.ContainsFunc(native.Readers(n), func(r *Node) bool {
		return !slices.Contains(these, r) && !native.ReadsShapeOnly(r) && !isIdle(r)
	})
}

// private reports whether n's memory is out of reach of the user and of every
// node but n's direct readers, not counting the path through via.
func private(n, via *Node) bool {
	if n.IsVar() || native.IsConstant(n) || n.IsScalar() || native.IsInputGradient(n) {
		return false
	}
	if slices.ContainsFunc(native.Readers(n), func(r *Node) bool { return r != via && mayAlias(r) }) {
		return false
	}
	switch {
	case ours(n) != nil:
		return true
	case native.IsReshape(n):
		source := native.Children(n)[0]
		return readOnlyBy(source, n) && private(source, n)
	case mayAlias(n):
		return false
	}
	source := native.Overwritable(n)
	return source == nil || source.IsVar() || native.IsConstant(source) ||
		native.IsInputGradient(source) || private(source, nil)
}

// exposed reports whether a native op may write over an alias of n.
func exposed(n *Node) bool {
	return slices.ContainsFunc(native.Readers(n), func(alias *Node) bool {
		return mayAlias(alias) && (exposed(alias) ||
			slices.ContainsFunc(native.Readers(alias), func(r *Node) bool { return mayWriteOver(r, alias) && !native.IsReshape(r) }))
	})
}
