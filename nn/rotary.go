package nn

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/ops"
)

// PositionLayer is a position embedding that can be told the positions, which are [batch, seq] or [seq].
type PositionLayer interface {
	Layer
	ForwardAt(x, positions *Node) (*Node, error)
}

// Rotary is [ops.Rotary] as a layer. A Base of 0 stands for 10000.
type Rotary struct {
	Base  float64
	First int
}

func (l Rotary) base() float64 { return cmp.Or(l.Base, 10000) }

// Forward implements [Layer].
func (l Rotary) Forward(x *Node) (*Node, error) { return ops.Rotary(x, l.base(), l.First) }

// ForwardAt implements [PositionLayer]. The positions take the place of those that count from First.
func (l Rotary) ForwardAt(x, positions *Node) (*Node, error) {
	_, dim, err := seqAndDim(x)
	if err != nil {
		return nil, fmt.Errorf("nn.Rotary: %w", err)
	}
	frequencies, err := ops.PlainFrequencies(dim, l.base())
	if err != nil {
		return nil, fmt.Errorf("nn.Rotary: %w", err)
	}
	return RotaryAt{Frequencies: frequencies}.ForwardAt(x, positions)
}

// RotaryAt is [ops.RotaryAt] as a layer.
type RotaryAt struct {
	Frequencies []float64 // such as [ops.PlainFrequencies]
	// Positions, if set, ties the layer to one graph. Otherwise Forward counts from 0.
	Positions *Node
	Options   []ops.RotaryOption
}

// Forward implements [Layer].
func (l RotaryAt) Forward(x *Node) (*Node, error) {
	if l.Positions != nil {
		return l.ForwardAt(x, l.Positions)
	}
	seq, _, err := seqAndDim(x)
	if err != nil {
		return nil, fmt.Errorf("nn.RotaryAt: %w", err)
	}
	positions := make([]int, seq)
	for i := range positions {
		positions[i] = i
	}
	return l.ForwardAt(x, constantVector("rotary positions", positions))
}

// ForwardAt implements [PositionLayer].
func (l RotaryAt) ForwardAt(x, positions *Node) (*Node, error) {
	if len(l.Frequencies) == 0 {
		return nil, errors.New("nn.RotaryAt: it has no Frequencies")
	}
	return ops.RotaryAt(x, positions, constantVector("rotary frequencies", slices.Clone(l.Frequencies)), l.Options...)
}

func constantVector[T int | float64](name string, elements []T) *Node {
	return gorgonia.NewConstant(tensor.New(tensor.WithShape(len(elements)), tensor.WithBacking(elements)), gorgonia.WithName(name))
}

func seqAndDim(x *Node) (seq, dim int, err error) {
	in, err := adapter.DescribeFloat("x", x)
	if err != nil {
		return 0, 0, err
	}
	rank := len(in.Shape)
	if rank < 2 {
		return 0, 0, fmt.Errorf("x has shape %v; want [batch heads seq dim]", []int(in.Shape))
	}
	return in.Shape[rank-2], in.Shape[rank-1], nil
}

// DocumentPositions is [ops.DocumentPositions] as a layer.
type DocumentPositions struct{}

// Forward implements [Layer].
func (DocumentPositions) Forward(ids *Node) (*Node, error) { return ops.DocumentPositions(ids) }
