package adapter

import (
	"fmt"

	"gorgonia.org/gorgonia"
)

// Op is an op as a value: a struct of plain attributes. Package op has them all.
// Equal values on the same inputs are one node.
type Op interface {
	// Name is how errors call the op.
	Name() string
	// Define checks the attributes and the operands, and describes the op on them.
	Define(in Operands) (Def, error)
}

// Operands are the inputs of an op, of which it sees only the types and shapes.
type Operands struct{ nodes gorgonia.Nodes }

// Len is the number of operands.
func (in Operands) Len() int { return len(in.nodes) }

// Any is [Describe] of operand i.
func (in Operands) Any(i int, name string) (Operand, error) { return Describe(name, in.nodes[i]) }

// Float is [DescribeFloat] of operand i.
func (in Operands) Float(i int, name string) (Operand, error) {
	return DescribeFloat(name, in.nodes[i])
}

// ApplyOp adds op to the graph of its inputs, and returns its first result.
func ApplyOp(op Op, inputs ...*Node) (*Node, error) { return ApplyAs(op.Name(), op, inputs...) }

// ApplyAs is ApplyOp for an op that is a piece of something else, whose name its errors then give.
func ApplyAs(name string, op Op, inputs ...*Node) (*Node, error) {
	results, err := ApplyAll(name, op, inputs...)
	if err != nil {
		return nil, err
	}
	return results[0], nil
}

// ApplyAll is ApplyAs for all the results.
func ApplyAll(name string, op Op, inputs ...*Node) (gorgonia.Nodes, error) {
	def, err := define(name, op, inputs)
	if err != nil {
		return nil, err
	}
	n, err := apply(def, inputs)
	if err != nil {
		return nil, err
	}
	if def.Results == nil {
		return gorgonia.Nodes{n}, nil
	}
	return unpack(n, def.Results)
}

// ApplyInstead is ApplyAs for an op that stands for some function of n, but computes that from other
// inputs. It does not read n, yet counts as its reader, so that n is not taken for a result of the graph.
func ApplyInstead(n *Node, name string, op Op, inputs ...*Node) (*Node, error) {
	def, err := define(name, op, inputs)
	if err != nil {
		return nil, err
	}
	return apply(def, inputs, n)
}

func define(name string, op Op, inputs gorgonia.Nodes) (_ *Def, err error) {
	defer guard(name, &err)
	def, err := op.Define(Operands{inputs})
	if err != nil {
		return nil, err
	}
	if def.Op == nil {
		def.Op = op
	}
	def.Name, def.packed, def.readsInput = name, def.Results != nil, true
	def.label, err = labelOf(name, def.Op)
	if err != nil {
		return nil, fmt.Errorf("%T is not plain data: %w", op, err)
	}
	return &def, nil
}

// OpOf returns the op whose forward pass n is, or nil. An op with several results has
// one such node, which holds them all, and which is the only child of each result.
func OpOf(n *Node) Op {
	if f, ok := n.Op().(*forward); ok {
		return f.def.Op
	}
	return nil
}
