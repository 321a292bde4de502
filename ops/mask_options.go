package ops

import (
	"errors"
	"fmt"
	"math"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/internal/option"
)

// MaskOption hides some of the scores of a softmax, or changes them. All may be combined, but for the two
// causal options. A scaled score is capped, then added to, and then hidden unless every option lets it be seen.
type MaskOption func(*option.Mask) error

func setOnce(what string, to **Node, n *Node) error {
	switch {
	case n == nil:
		return fmt.Errorf("%s is nil", what)
	case *to != nil:
		return fmt.Errorf("%s is given twice; combine the two into one", what)
	}
	*to = n
	return nil
}

// WithMask hides the places where mask is true, or above 0. A boolean attention
// mask in PyTorch means the opposite.
//
// The mask is bool, uint8 or floating-point. Its axes line up with the last ones
// of the scores, and any of size 1 is broadcast, without being expanded in memory.
func WithMask(mask *Node) MaskOption {
	return func(m *option.Mask) error { return setOnce("the mask", &m.HideNode, mask) }
}

// WithAdditiveMask adds mask to the scores after they are scaled. It broadcasts
// as in [WithMask], and gets no gradient. It has the type of the scores, or
// float32 if that is a half type.
func WithAdditiveMask(mask *Node) MaskOption {
	return func(m *option.Mask) error { return setOnce("the additive mask", &m.AddNode, mask) }
}

// WithCausal lets query i see the keys j ≤ i. It needs no tensor, and the hidden scores are not read.
func WithCausal() MaskOption { return causal(op.TopLeft) }

// WithCausalBottomRight lets query i of q see the keys j ≤ i + k − q of k, so
// that the last query sees all keys, as when earlier keys come from a cache.
func WithCausalBottomRight() MaskOption { return causal(op.BottomRight) }

// WithScoreBias is an additive mask with a gradient, such as a learned position bias. It has the shape and type of one
// for [WithAdditiveMask], and its gradient is summed over the axes along which it is broadcast.
func WithScoreBias(bias *Node) MaskOption {
	return func(m *option.Mask) error { return setOnce("the score bias", &m.BiasNode, bias) }
}

// WithDocuments lets a query see only the keys of its own document, and skips the rest. ids is [batch, seq], or [seq]
// for the whole batch, of an integer type, and may have a new value for each run. A document is a run of equal ids: one that
// comes back after another document is an error. There must be as many queries as keys.
func WithDocuments(ids *Node) MaskOption {
	return func(m *option.Mask) error { return setOnce("the ids of the documents", &m.DocumentsNode, ids) }
}

// WithWindow lets query i see the keys from i − left to i + right, and skips the rest. −1 is no bound.
// Under [WithCausalBottomRight], i gains the number of keys less that of queries.
// The sliding window W of transformers is WithWindow(W−1, 0).
func WithWindow(left, right int) MaskOption {
	return func(m *option.Mask) error {
		if left < -1 || right < -1 {
			return fmt.Errorf("the window is (%d, %d); want each bound at least 0, or −1 for none", left, right)
		}
		m.Behind, m.Ahead = tightened(m.Behind, left), tightened(m.Ahead, right)
		return nil
	}
}

// tightened applies a bound to a count of visible keys, where 0 stands for all.
func tightened(keys, bound int) int {
	const beyondAnyLength = math.MaxInt / 4
	if bound == -1 || bound >= beyondAnyLength || keys != 0 && keys <= bound {
		return keys
	}
	return bound + 1
}

// WithScoreCap replaces each scaled score s by limit·tanh(s/limit), before anything is added to it. A limit of 0 is no cap.
func WithScoreCap(limit float64) MaskOption {
	return func(m *option.Mask) error {
		m.Cap = limit
		return op.Within("the score cap", limit, 0, 1e30, "a number from 0 to 1e30")
	}
}

// WithSinks gives each head one more logit, which is neither scaled nor capped and has no value, so that the
// probabilities add up to less than 1. sinks is [heads], of a type as for [WithAdditiveMask], and gets a gradient.
// The scores are [..., heads, queries, keys].
func WithSinks(sinks *Node) MaskOption {
	return func(m *option.Mask) error { return setOnce("sinks", &m.SinksNode, sinks) }
}

// WithDropout is [Dropout] of the probabilities, and drops the same places, though [Attention] never holds them.
// At a rate of 0 it does nothing, and seed may be nil.
func WithDropout(rate float64, seed *Node) MaskOption {
	return func(m *option.Mask) error {
		if err := op.Within("the dropout's rate", rate, 0, math.Nextafter(1, 0), "a number in [0, 1)"); err != nil || rate == 0 {
			return err
		}
		m.Rate = rate
		return setOnce("the dropout's seed", &m.SeedNode, seed)
	}
}

// maskInputs lists the operands that go with m.Masking, for the op of some name.
func maskInputs(name string, m option.Mask) ([]*Node, error) {
	inputs := given(m.HideNode, m.AddNode, m.BiasNode, m.SinksNode)
	if m.DocumentsNode == nil {
		return inputs, nil
	}
	spans, err := adapter.ApplyOp(op.DocumentSpans{}, m.DocumentsNode)
	if err != nil {
		return nil, invalid(name, err)
	}
	return append(inputs, spans), nil
}

// WithScale replaces the factor of the scores in [Attention], which is 1/√dim by default.
func WithScale(scale float64) MaskOption {
	return func(m *option.Mask) error {
		m.Scale = &scale
		return op.Finite("scale", scale)
	}
}

func causal(a op.Alignment) MaskOption {
	return func(m *option.Mask) error {
		if m.Alignment != op.NotCausal && m.Alignment != a {
			return errors.New("WithCausal and WithCausalBottomRight exclude each other")
		}
		m.Alignment = a
		return nil
	}
}
