package native

import (
	"fmt"
	"slices"
	"strings"

	"github.com/fusegrad/fusegrad/internal/value"
)

func isHalf(n *Node) bool { return n.Type() != nil && value.TypeOf(n.Dtype()).IsHalf() }

// FailsOnHalf reports whether n is an op of Gorgonia's that gives or takes half
// values, and that panics or is wrong on them even under value.HalfEngine.
func FailsOnHalf(n *Node) bool {
	operands := append(Children(n), n)
	if Kind(n) == "" || IsConstant(n) || ReadTarget(n) != nil || !slices.ContainsFunc(operands, isHalf) {
		return false
	}
	if slices.ContainsFunc(operands, (*Node).IsScalar) {
		return true
	}
	switch Kind(n) {
	case "elemBinOp":
		return !strings.HasPrefix(n.Op().String(), "+")
	case "reshapeOp", "transposeOp", "sliceOp", "sliceIncrOp", "concatOp":
		return false
	default:
		return true
	}
}

// NeedsCast is the error of an op that cannot run on its half values.
func NeedsCast(n *Node) error {
	var operands []string
	for _, child := range Children(n) {
		operands = append(operands, fmt.Sprintf("%s %v %v", child.Name(), child.Dtype(), []int(child.Shape())))
	}
	return fmt.Errorf("op %v of (%s) cannot run in half precision; cast its operands to float32 with ops.Cast", n.Op(), strings.Join(operands, ", "))
}
