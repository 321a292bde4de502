package nn

import (
	"cmp"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/ops"
)

// SoftMax is [ops.SoftMax] as a layer. With no Axes it takes the last.
type SoftMax struct{ Axes []int }

// Forward implements [Layer].
func (l SoftMax) Forward(x *Node) (*Node, error) { return ops.SoftMax(x, l.Axes...) }

// LogSoftMax is [ops.LogSoftMax] as a layer. With no Axes it takes the last.
type LogSoftMax struct{ Axes []int }

// Forward implements [Layer].
func (l LogSoftMax) Forward(x *Node) (*Node, error) { return ops.LogSoftMax(x, l.Axes...) }

// SoftMin is [ops.SoftMin] as a layer. With no Axes it takes the last.
type SoftMin struct{ Axes []int }

// Forward implements [Layer].
func (l SoftMin) Forward(x *Node) (*Node, error) { return ops.SoftMin(x, l.Axes...) }

// SparseMax is [ops.SparseMax] as a layer. With no Axes it takes the last.
type SparseMax struct{ Axes []int }

// Forward implements [Layer].
func (l SparseMax) Forward(x *Node) (*Node, error) { return ops.SparseMax(x, l.Axes...) }

// LogSumExp is [ops.LogSumExp] as a layer.
type LogSumExp struct{ Axis int }

// Forward implements [Layer].
func (l LogSumExp) Forward(x *Node) (*Node, error) { return ops.LogSumExp(x, l.Axis) }

// SoftMaxStats is [ops.SoftMaxStats] as a layer.
type SoftMaxStats struct{ Axis int }

// Forward implements [Layer]. It returns the maximum and the sum side by side along the axis.
func (l SoftMaxStats) Forward(x *Node) (*Node, error) {
	maximum, sum, err := ops.SoftMaxStats(x, l.Axis)
	if err != nil {
		return nil, err
	}
	return gorgonia.Concat((l.Axis+x.Dims())%x.Dims(), maximum, sum)
}

// ScaledSoftMax is [ops.ScaledSoftMax] as a layer. A Scale of 0 stands for 1. A mask among its Options ties it to one graph.
type ScaledSoftMax struct {
	Scale   float64
	Options []ops.MaskOption
}

// Forward implements [Layer].
func (l ScaledSoftMax) Forward(x *Node) (*Node, error) {
	return ops.ScaledSoftMax(x, cmp.Or(l.Scale, 1), l.Options...)
}
