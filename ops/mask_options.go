package ops

import (
	"errors"
	"fmt"

	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/internal/option"
)

// MaskOption hides some of the scores of a softmax, or adds to them. A mask, an
// additive mask and one of the causal options may be combined.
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
