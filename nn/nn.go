// Package nn provides layers and an optimiser built on the fused ops.
//
// A layer owns its parameters and belongs to no graph. Forward adds it to the
// graph of its input, so one model can serve a training graph and, at another
// batch size, an evaluation graph, with the same weights.
package nn

import (
	"errors"
	"fmt"
	"reflect"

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
func (f Func) Forward(x *Node) (*Node, error) {
	if f == nil {
		return nil, errors.New("nn.Func: the function is nil")
	}
	return f(x)
}

// Sequential applies its layers in order.
type Sequential []Layer

// Forward implements [Layer].
func (s Sequential) Forward(x *Node) (_ *Node, err error) {
	for i, layer := range s {
		if x, err = forward(i, layer, x); err != nil {
			return nil, err
		}
	}
	return x, nil
}

// forward applies layer i of a sequence.
func forward(i int, layer Layer, x *Node) (y *Node, err error) {
	// A nil pointer is still called, since its method may allow for that.
	if v := reflect.ValueOf(layer); layer == nil || v.Kind() == reflect.Pointer && v.IsNil() {
		defer func() {
			if recover() != nil {
				y, err = nil, fmt.Errorf("nn.Sequential: layer %d is nil", i)
			}
		}()
	}
	if y, err = layer.Forward(x); err == nil && y == nil && x != nil {
		err = fmt.Errorf("nn.Sequential: layer %d gave neither a node nor an error", i)
	}
	return y, err
}
