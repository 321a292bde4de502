package nn

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/ops"
)

// Projections is a set of the linear layers of a [SelfAttention].
type Projections uint8

// The four projections, to be combined with |.
const (
	QueryProjection Projections = 1 << iota
	KeyProjection
	ValueProjection
	OutputProjection
)

// AttentionConfig describes a [SelfAttention].
type AttentionConfig struct {
	Width, Heads int
	KeyHeads     int   // a divisor of Heads, or 0 for as many
	Bias         bool  // of the four linear layers
	Position     Layer // if set, applied to the heads of the queries and the keys, as [Rotary] is
	// Options are for [ops.Attention]. A mask among them ties the layer to one graph; one in an [AttentionCall] does not.
	Options []ops.MaskOption

	HeadSize int         // or 0 for Width/Heads
	Biases   Projections // those that have a bias even without Bias, such as all but the output's in Qwen2
	Norms    bool        // an [RMSNorm] on each head of the queries and of the keys, as in Qwen3
}

// SelfAttention is multi-head attention of x, of shape [batch, seq, width], on itself.
type SelfAttention struct {
	AttentionConfig
	Query, Key, Value, Output *Linear
	QueryNorm, KeyNorm        *RMSNorm // if set, applied to each head before Position
}

// NewSelfAttention adds the linear layers name.query, name.key, name.value and name.output,
// and under Norms, the norms name.query_norm and name.key_norm.
func NewSelfAttention(params *Params, name string, c AttentionConfig) (*SelfAttention, error) {
	c.KeyHeads = cmp.Or(c.KeyHeads, c.Heads)
	if err := c.check(); err != nil {
		return nil, fmt.Errorf("nn.NewSelfAttention: %w", err)
	}
	l, size := SelfAttention{AttentionConfig: c}, cmp.Or(c.HeadSize, c.Width/c.Heads)
	biased := func(p Projections) bool { return c.Bias || c.Biases&p != 0 }
	var errs [6]error
	l.Query, errs[0] = newLinear(params, name+".query", c.Width, c.Heads*size, biased(QueryProjection))
	l.Key, errs[1] = newLinear(params, name+".key", c.Width, c.KeyHeads*size, biased(KeyProjection))
	l.Value, errs[2] = newLinear(params, name+".value", c.Width, c.KeyHeads*size, biased(ValueProjection))
	l.Output, errs[3] = newLinear(params, name+".output", c.Heads*size, c.Width, biased(OutputProjection))
	if c.Norms {
		l.QueryNorm, errs[4] = NewRMSNorm(params, name+".query_norm", size)
		l.KeyNorm, errs[5] = NewRMSNorm(params, name+".key_norm", size)
	}
	if err := cmp.Or(errs[:]...); err != nil {
		return nil, fmt.Errorf("nn.NewSelfAttention: %w", err)
	}
	return &l, nil
}

func (c AttentionConfig) check() error {
	grouped := c.Heads >= 1 && c.KeyHeads >= 1 && c.Heads%c.KeyHeads == 0
	switch {
	case c.HeadSize == 0 && (!grouped || c.Width%c.Heads != 0):
		return fmt.Errorf("its Width, Heads and KeyHeads are %d, %d and %d; want each a multiple of the next", c.Width, c.Heads, c.KeyHeads)
	case !grouped:
		return fmt.Errorf("there are %d Heads and %d KeyHeads; want the first a multiple of the second", c.Heads, c.KeyHeads)
	case c.HeadSize < 0 || c.HeadSize > math.MaxInt/c.Heads:
		return fmt.Errorf("%d heads cannot have a HeadSize of %d", c.Heads, c.HeadSize)
	case c.Biases >= OutputProjection<<1:
		return fmt.Errorf("the set of Biases is %#b, which has more than the four projections", c.Biases)
	default:
		return nil
	}
}

// AttentionCall is what one use of a [SelfAttention] adds to the layer, or replaces in it. Every field may be left out.
type AttentionCall struct {
	Positions *Node            // for the layer's Position, which must then be a [PositionLayer]
	Options   []ops.MaskOption // after the layer's own
	// These take the place of the layer's projections, as a low-rank adapter does.
	Query, Key, Value, Output Layer
	// Attend takes the place of [ops.Attention], as a cache of keys and values does.
	// It gets the heads after their norms and positions, and all the options.
	Attend func(q, k, v *Node, opts ...ops.MaskOption) (*Node, error)
}

// With returns the layer as one graph uses it. The two share their parameters, and l is not changed.
func (l *SelfAttention) With(call AttentionCall) Layer {
	return Func(func(x *Node) (*Node, error) { return l.forward(x, call) })
}

// Forward implements [Layer].
func (l *SelfAttention) Forward(x *Node) (*Node, error) { return l.forward(x, AttentionCall{}) }

func (l *SelfAttention) forward(x *Node, call AttentionCall) (*Node, error) {
	if l == nil {
		return nil, errors.New("nn.SelfAttention: the layer is nil")
	}
	position, err := l.positionAt(call.Positions)
	if err != nil {
		return nil, fmt.Errorf("nn.SelfAttention: %w", err)
	}
	heads, keyHeads := SplitHeads{l.Heads}, SplitHeads{cmp.Or(l.KeyHeads, l.Heads)}
	q, qErr := Sequential{replaced(l.Query, call.Query), heads, optionalNorm(l.QueryNorm), position}.Forward(x)
	k, kErr := Sequential{replaced(l.Key, call.Key), keyHeads, optionalNorm(l.KeyNorm), position}.Forward(x)
	v, vErr := Sequential{replaced(l.Value, call.Value), keyHeads}.Forward(x)
	if err := cmp.Or(qErr, kErr, vErr); err != nil {
		return nil, err
	}
	if call.Attend == nil {
		call.Attend = ops.Attention
	}
	attend := func(q *Node) (*Node, error) { return call.Attend(q, k, v, slices.Concat(l.Options, call.Options)...) }
	return Sequential{Func(attend), MergeHeads{}, replaced(l.Output, call.Output)}.Forward(q)
}

func (l *SelfAttention) positionAt(positions *Node) (Layer, error) {
	positional, isPositional := l.Position.(PositionLayer)
	switch {
	case positions != nil && !isPositional:
		return nil, fmt.Errorf("the call has Positions, but the layer's Position is %T; want a PositionLayer, such as RotaryAt", l.Position)
	case positions != nil:
		return Func(func(x *Node) (*Node, error) { return positional.ForwardAt(x, positions) }), nil
	case l.Position != nil:
		return l.Position, nil
	default:
		return Sequential{}, nil
	}
}

func replaced(own *Linear, other Layer) Layer {
	if other != nil {
		return other
	}
	return own
}

func optionalNorm(norm *RMSNorm) Layer {
	if norm == nil {
		return Sequential{}
	}
	return norm
}
