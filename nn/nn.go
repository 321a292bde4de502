// Package nn provides layers and an optimiser built on the fused ops.
//
// A layer owns its parameters and belongs to no graph. Forward adds it to the
// graph of its input, so one model can serve a training graph and, at another
// batch size, an evaluation graph, with the same weights.
package nn

import (
	"fmt"

	"gorgonia.org/gorgonia"
)

// Node is a node of a Gorgonia graph.
type Node = gorgonia.Node

// Layer is the shape that all layers share.
type Layer interface {
	Forward(x *Node) (*Node, error)
}

// Func makes a layer of a function.
type Func func(x *Node) (*Node, error)

// Forward implements [Layer].
func (f Func) Forward(x *Node) (*Node, error) { return f(x) }

// Sequential applies its layers in order.
type Sequential []Layer

// Forward implements [Layer].
func (s Sequential) Forward(x *Node) (_ *Node, err error) {
	for i, layer := range s {
		if layer == nil {
			return nil, fmt.Errorf("nn.Sequential: layer %d is nil", i)
		}
		if x, err = layer.Forward(x); err != nil {
			return nil, err
		}
	}
	return x, nil
}
