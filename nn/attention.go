package nn

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/fusegrad/fusegrad/ops"
)

// AttentionConfig describes a [SelfAttention].
type AttentionConfig struct {
	Width, Heads int
	KeyHeads     int   // a divisor of Heads, or 0 for as many
	Bias         bool  // of the four linear layers
	Position     Layer // if set, applied to the heads of the queries and the keys, as [Rotary] is
	// Options are for [ops.Attention]. A mask among them ties the layer to one graph.
	Options []ops.MaskOption
}

// SelfAttention is multi-head attention of x, of shape [batch, seq, width], on itself.
type SelfAttention struct {
	AttentionConfig
	Query, Key, Value, Output *Linear
}

// NewSelfAttention adds the linear layers name.query, name.key, name.value and name.output.
func NewSelfAttention(params *Params, name string, c AttentionConfig) (*SelfAttention, error) {
	c.KeyHeads = cmp.Or(c.KeyHeads, c.Heads)
	if c.Heads < 1 || c.KeyHeads < 1 || c.Width%c.Heads != 0 || c.Heads%c.KeyHeads != 0 {
		return nil, fmt.Errorf("nn.NewSelfAttention: Width, Heads and KeyHeads are %d, %d and %d; want each a multiple of the next", c.Width, c.Heads, c.KeyHeads)
	}
	l, keyWidth := SelfAttention{AttentionConfig: c}, c.Width/c.Heads*c.KeyHeads
	var errs [4]error
	l.Query, errs[0] = newLinear(params, name+".query", c.Width, c.Width, c.Bias)
	l.Key, errs[1] = newLinear(params, name+".key", c.Width, keyWidth, c.Bias)
	l.Value, errs[2] = newLinear(params, name+".value", c.Width, keyWidth, c.Bias)
	l.Output, errs[3] = newLinear(params, name+".output", c.Width, c.Width, c.Bias)
	if err := cmp.Or(errs[:]...); err != nil {
		return nil, fmt.Errorf("nn.NewSelfAttention: %w", err)
	}
	return &l, nil
}

// Forward implements [Layer].
func (l *SelfAttention) Forward(x *Node) (*Node, error) {
	if l == nil {
		return nil, errors.New("nn.SelfAttention: the layer is nil")
	}
	var position Sequential
	if l.Position != nil {
		position = Sequential{l.Position}
	}
	q, qErr := Sequential{l.Query, SplitHeads{l.Heads}, position}.Forward(x)
	k, kErr := Sequential{l.Key, SplitHeads{l.KeyHeads}, position}.Forward(x)
	v, vErr := Sequential{l.Value, SplitHeads{l.KeyHeads}}.Forward(x)
	if err := cmp.Or(qErr, kErr, vErr); err != nil {
		return nil, err
	}
	attend := func(q *Node) (*Node, error) { return ops.Attention(q, k, v, l.Options...) }
	return Sequential{Func(attend), MergeHeads{}, l.Output}.Forward(q)
}
