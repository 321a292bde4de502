package adapter

import (
	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/native"
)

// constantUpstream returns the upstream gradient of a packed op's one scalar part, if it is a constant.
func constantUpstream(packGrad *Node) (float64, bool) {
	b, ok := packGrad.Op().(*backward)
	if !ok {
		return 0, false
	}
	switch v := foldedScalar(b.children[0], maxFoldedDepth).(type) {
	case *gorgonia.F32:
		return b.fwd.def.factor * float64(*v), true
	case *gorgonia.F64:
		return b.fwd.def.factor * float64(*v), true
	default:
		return 0, false
	}
}

// maxFoldedDepth is more steps than lie between a loss and a weighted sum of losses.
const maxFoldedDepth = 12

// foldedScalar is a copy of the value of n, if that is arithmetic on scalar constants, and otherwise nil.
func foldedScalar(n *Node, depth int) gorgonia.Value {
	if !n.IsScalar() || depth == 0 {
		return nil
	}
	if native.IsConstant(n) {
		// An op that gets a node's own value takes it that a machine is running.
		v, _ := gorgonia.CloneValue(n.Value())
		return v
	}
	b, isGradient := n.Op().(*backward)
	if isGradient && (b.fwd.ordered || b.fwd.def.SetTraining != nil) { // it exchanges, or has a mode
		return nil
	}
	if kind := native.Kind(n); !isGradient && kind != "elemBinOp" && kind != "elemUnaryOp" {
		return nil
	}
	var values []gorgonia.Value
	for _, child := range native.Children(n) {
		v := foldedScalar(child, depth-1)
		if v == nil {
			return nil
		}
		values = append(values, v)
	}
	v, err := n.Op().Do(values...)
	if err != nil {
		return nil
	}
	return v
}
