package ops

import (
	"fmt"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
)

const defaultScratchLimit = 32 << 20

// invalid is the error of an op's arguments.
func invalid(name string, err error) error { return fmt.Errorf("%s: %w", name, err) }

// given lists those of some optional nodes that are not nil.
func given(nodes ...*Node) []*Node {
	return slices.DeleteFunc(nodes, func(n *Node) bool { return n == nil })
}

// isHalf reports whether n is a usable node of a half type.
func isHalf(n *Node) bool {
	o, err := adapter.DescribeFloat("", n)
	return err == nil && o.Dtype != o.Wide()
}

// widened casts a vector to float32 if it has the half type of x. Any other node is left for the op to check.
func widened(vector, x *Node) (*Node, error) {
	if !isHalf(x) || !isHalf(vector) || vector.Dtype() != x.Dtype() {
		return vector, nil
	}
	return Cast(vector, tensor.Float32)
}
