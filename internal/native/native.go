// Package native tells what can be seen of Gorgonia's own nodes and ops. Their
// types are unexported, so they are known by name, and their parameters are read
// by reflection. The tests pin every name that is relied on.
package native

import (
	"reflect"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// Node is a Gorgonia node.
type Node = gorgonia.Node

var gorgoniaPath = reflect.TypeFor[Node]().PkgPath()

// Wrapper is an op that computes what one of Gorgonia's does, and only differentiates it in another way.
type Wrapper interface{ Unwrap() gorgonia.Op }

// IsWrapped reports whether the op of n is a Wrapper.
func IsWrapped(n *Node) bool {
	_, ok := n.Op().(Wrapper)
	return ok
}

// Wrap gives n a Wrapper of its op, which must have the same hash.
func Wrap(n *Node, wrapper gorgonia.Op) { *member[gorgonia.Op](n, "op") = wrapper }

// Op returns the op of n, or the one that it wraps.
func Op(n *Node) gorgonia.Op {
	if w, ok := n.Op().(Wrapper); ok {
		return w.Unwrap()
	}
	return n.Op()
}

// Kind is the name of the type of n's op, or "" if Gorgonia does not define it.
func Kind(n *Node) string {
	if n.Op() == nil {
		return ""
	}
	t := reflect.Indirect(reflect.ValueOf(Op(n))).Type()
	if t.PkgPath() != gorgoniaPath {
		return ""
	}
	return t.Name()
}

// Children returns the operands of n, in order and with repeats.
func Children(n *Node) gorgonia.Nodes {
	var children gorgonia.Nodes
	for it := n.Graph().From(n.ID()); it != nil && it.Next(); {
		children = append(children, it.Node().(*Node))
	}
	return children
}

// Readers returns the nodes that have n as an operand.
func Readers(n *Node) gorgonia.Nodes {
	var readers gorgonia.Nodes
	for it := n.Graph().To(n.ID()); it != nil && it.Next(); {
		readers = append(readers, it.Node().(*Node))
	}
	return readers
}

// TimesBuilt is how many calls have returned n, an op of one operand. Gorgonia merges a new node with
// an old one of its hash, and adds the edge again. Asking for the operand's Readers resets the count to 1.
func TimesBuilt(n *Node) (times int) {
	readers := reflect.ValueOf(n.Graph()).Elem().FieldByName("to").MapIndex(reflect.ValueOf(Children(n)[0]))
	for i := range readers.Len() {
		if readers.Index(i).UnsafePointer() == reflect.ValueOf(n).UnsafePointer() {
			times++
		}
	}
	return times
}

// IsConstant reports whether n came from gorgonia.NewConstant.
func IsConstant(n *Node) bool { return Kind(n) == "constantScalar" || Kind(n) == "constantTensor" }

// IsReshape reports whether n is Gorgonia's Reshape, which returns its input's memory.
func IsReshape(n *Node) bool { return Kind(n) == "reshapeOp" }

// IsSet reports whether n is a gorgonia.Set statement.
func IsSet(n *Node) bool { return Kind(n) == "letOp" }

// ReadsShapeOnly reports whether n looks at no element of its operand.
func ReadsShapeOnly(n *Node) bool { return Kind(n) == "sizeOp" }

// ReturnsOwnMemory reports whether n is known to give a value in new memory,
// unless the machine has granted it a dead input's.
func ReturnsOwnMemory(n *Node) bool {
	switch Kind(n) {
	case "elemBinOp", "elemUnaryOp", "linAlgBinOp", "sumOp", "maxOp", "sizeOp", "repeatOp", "transposeOp",
		"sliceOp", "sliceIncrOp", "softmaxOp", "softmaxDiffOp", "byIndicesOp", "byIndicesOpDiffOp", "readOp":
		return true
	case "concatOp":
		return len(Children(n)) > 1
	default:
		return false
	}
}

// Overwritable returns the child whose memory the tape machine may grant to n, or nil.
func Overwritable(n *Node) *Node {
	op := n.Op()
	if op == nil || !op.ReturnsPtr() || op.CallsExtern() || op.OverwritesInput() < 0 {
		return nil
	}
	switch Kind(n) {
	case "readOp", "sumOp", "maxOp", "transposeOp": // they ask for it and never use it
		return nil
	default:
		return Children(n)[op.OverwritesInput()]
	}
}

// HasDualValue reports whether a machine has given leaf a gradient of its own to accumulate in.
func HasDualValue(leaf *Node) bool {
	grad, err := leaf.Grad()
	return err == nil && (leaf.Deriv() == nil || grad != leaf.Deriv().Value())
}

// IsGradient reports whether gorgonia.Grad made n as the gradient of some node, wanted or not.
func IsGradient(n *Node) bool {
	group := reflect.ValueOf(n).Elem().FieldByName("group").String()
	return group == "gradients" || group == "undifferentiated nodes"
}

// IsInputGradient reports whether n is the gradient of an input, such as a weight.
func IsInputGradient(n *Node) bool { return slices.ContainsFunc(n.DerivOf(), (*Node).IsVar) }

// ReadTarget returns the variable that a gorgonia.Read statement fills, or nil for any other node.
func ReadTarget(n *Node) *gorgonia.Value {
	if Kind(n) != "readOp" {
		return nil
	}
	return (*gorgonia.Value)(field(n, "into").UnsafePointer())
}

func field(n *Node, name string) reflect.Value {
	return reflect.Indirect(reflect.ValueOf(Op(n))).FieldByName(name)
}

// Int returns an integer parameter of n's op.
func Int(n *Node, name string) int { return int(field(n, name).Int()) }

// Float returns a floating-point parameter of n's op.
func Float(n *Node, name string) float64 { return field(n, name).Float() }

// Bool returns a boolean parameter of n's op.
func Bool(n *Node, name string) bool { return field(n, name).Bool() }

// Ints returns a parameter of n's op that is a list of integers.
func Ints(n *Node, name string) []int {
	list := field(n, name)
	ints := make([]int, list.Len())
	for i := range ints {
		ints[i] = int(list.Index(i).Int())
	}
	return ints
}

// SliceOf returns what a Slice node, or its gradient, selects now: UnsafeLet can
// change it between runs. It is nil if that is the whole axis.
func SliceOf(n *Node) tensor.Slice {
	if s, ok := Op(n).(tensor.Slice); ok && !field(n, "Slice").IsNil() && s.End() > s.Start() {
		return s
	}
	return nil
}

// SoftMaxAxis is the axis of a SoftMax node, or of its gradient. By default
// that is the last, but Gorgonia takes a matrix of one column for a vector.
func SoftMaxAxis(n *Node) (axis int, ok bool) {
	axis = Int(n, "axis")
	switch {
	case axis == -1 && n.Shape().IsColVec():
		axis = 0
	case axis < 0:
		axis += n.Dims()
	}
	return axis, axis >= 0 && axis < n.Dims()
}
