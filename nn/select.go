package nn

import (
	"fmt"

	"github.com/fusegrad/fusegrad/ops"
)

// Slice is [ops.Slice] as a layer.
type Slice struct{ Axis, Start, End int }

// Forward implements [Layer].
func (l Slice) Forward(x *Node) (*Node, error) { return ops.Slice(x, l.Axis, l.Start, l.End) }

// Gather is [ops.Gather] as a layer. Its Indices tie it to one graph.
type Gather struct {
	Axis    int
	Indices *Node
}

// Forward implements [Layer].
func (l Gather) Forward(x *Node) (*Node, error) { return ops.Gather(x, l.Axis, l.Indices) }

// TopK is [ops.TopK] as a layer.
type TopK struct{ K, Axis int }

// Forward implements [Layer]. It returns the values.
func (l TopK) Forward(x *Node) (*Node, error) {
	values, _, err := ops.TopK(x, l.K, l.Axis)
	return values, err
}

// Concat gives its input to each of its Branches, and joins their results with [ops.Concat].
type Concat struct {
	Axis     int
	Branches []Layer
}

// Forward implements [Layer].
func (l Concat) Forward(x *Node) (*Node, error) {
	parts := make([]*Node, len(l.Branches))
	for i, branch := range l.Branches {
		if branch == nil {
			return nil, fmt.Errorf("nn.Concat: branch %d is nil", i)
		}
		var err error
		if parts[i], err = branch.Forward(x); err != nil {
			return nil, err
		}
	}
	return ops.Concat(l.Axis, parts...)
}
