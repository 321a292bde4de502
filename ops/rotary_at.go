package ops

import (
	"cmp"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/internal/option"
)

// RotaryOption changes how [RotaryAt] turns its pairs.
type RotaryOption func(*option.Rotary) error

// WithInterleaved pairs elements 2j and 2j + 1, as in GPT-J and Meta's own Llama weights.
func WithInterleaved() RotaryOption {
	return func(r *option.Rotary) error {
		r.Interleaved = true
		return nil
	}
}

// WithAttentionFactor multiplies the cosines and the sines, as YaRN does: see [YaRNAttentionFactor].
// Elements that are not turned are not multiplied.
func WithAttentionFactor(factor float64) RotaryOption {
	return func(r *option.Rotary) error {
		r.Factor = factor
		return op.Finite("the attention factor", factor)
	}
}

// RotaryAt returns the rotary position embedding of x, of shape [batch, heads, seq, dim], at positions that may change
// on every run. positions is [batch, seq] or [seq], of integers; a negative one is an error when the graph runs.
//
// frequencies is [n] with 2n ≤ dim, float32 or float64 whatever the type of x, and gets no gradient: see [PlainFrequencies].
// Elements j and j + n are turned together through the angle position·frequencies[j], and those from 2n on pass through.
// A late position is as exact as an early one. Calls with the same positions, frequencies and options share their sines and cosines.
func RotaryAt(x, positions, frequencies *Node, opts ...RotaryOption) (*Node, error) {
	name := op.RotaryAt{}.Name()
	settings := option.Rotary{Factor: 1}
	in, xErr := adapter.DescribeFloat("x", x)
	places, positionsErr := adapter.Describe("positions", positions)
	err := cmp.Or(xErr, positionsErr, option.Apply(&settings, opts))
	if err == nil {
		err = op.FitPositions(in, places)
	}
	// The angles are not computed from x, so a constant would not find its graph.
	if err == nil && native.IsLooseConstant(positions) && x.Graph() != nil {
		positions, err = native.AddConstant(x.Graph(), positions)
	}
	if err != nil {
		return nil, invalid(name, err)
	}
	angles := op.RotaryAngles{Dtype: in.Wide(), Width: in.Shape[len(in.Shape)-1], Interleaved: settings.Interleaved, Factor: settings.Factor}
	table, err := adapter.ApplyOp(angles, positions, frequencies)
	if err != nil {
		return nil, err
	}
	return adapter.ApplyOp(op.RotaryAt{Pairs: frequencies.Shape()[0], Interleaved: settings.Interleaved}, x, table)
}

// DocumentPositions returns each token's position in its own document, as int32, for [RotaryAt] or a table of positions.
// ids is [batch, seq] or [seq], of integers. The count starts at 0 in each row, and wherever the id changes.
func DocumentPositions(ids *Node) (*Node, error) {
	return adapter.ApplyOp(op.DocumentPositions{}, ids)
}
