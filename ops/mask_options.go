package ops

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/option"
	"github.com/fusegrad/fusegrad/internal/value"
)

// MaskOption hides some of the scores of a softmax, or adds to them. A mask, an
// additive mask and one of the causal options may be combined.
type MaskOption func(*option.Mask) error

// masking is the options, and the layout that they come to for one shape of scores.
type masking struct {
	option.Mask
	kernel.Masks
}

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
func WithCausal() MaskOption { return causal(option.TopLeft) }

// WithCausalBottomRight lets query i of q see the keys j ≤ i + k − q of k, so
// that the last query sees all keys, as when earlier keys come from a cache.
func WithCausalBottomRight() MaskOption { return causal(option.BottomRight) }

// WithScale replaces the factor of the scores in [Attention], which is 1/√dim by default.
func WithScale(scale float64) MaskOption {
	return func(m *option.Mask) error {
		m.Scale = &scale
		return finite("scale", scale)
	}
}

func causal(a option.Alignment) MaskOption {
	return func(m *option.Mask) error {
		if m.Alignment != option.NotCausal && m.Alignment != a {
			return errors.New("WithCausal and WithCausalBottomRight exclude each other")
		}
		m.Alignment = a
		return nil
	}
}

// layOut fits the options to the scores.
func (m *masking) layOut(scores adapter.Operand) (err error) {
	if rank := len(scores.Shape); m.Alignment != option.NotCausal {
		if rank < 2 {
			return fmt.Errorf("a causal mask needs scores of shape [..., queries, keys], not %v", []int(scores.Shape))
		}
		whole, start := m.Shard.Locate(scores.Shape)
		if m.Queries, m.Diagonal = scores.Shape[rank-2], start[rank-2]-start[rank-1]; m.Alignment == option.BottomRight {
			m.Diagonal += whole[rank-1] - whole[rank-2]
		}
	}
	m.Hide.Broadcast, err = m.broadcast("the mask", m.HideNode, scores.Shape, "bool, uint8 or a float type", func(dt tensor.Dtype) bool {
		return value.TypeOf(dt) == kernel.Uint8 || value.TypeOf(dt).IsFloat()
	})
	if err != nil {
		return err
	}
	m.Add.Broadcast, err = m.broadcast("the additive mask", m.AddNode, scores.Shape, scores.Companions(), scores.GoesWith)
	return err
}

func (m *masking) broadcast(what string, mask *Node, shape []int, want string, accepts func(tensor.Dtype) bool) (b kernel.Broadcast, err error) {
	if mask == nil {
		return b, nil
	}
	o, err := adapter.Describe(what, mask)
	if err != nil {
		return b, err
	}
	if !accepts(o.Dtype) {
		return b, fmt.Errorf("%s has type %v; want %s", what, o.Dtype, want)
	}
	aligned := append(slices.Repeat([]int{1}, max(len(shape)-len(o.Shape), 0)), o.Shape...)
	whole, start := m.Shard.Locate(shape)
	offset := 0
	for axis, size := range aligned {
		if len(aligned) > len(shape) || size != 1 && size != shape[axis] && size != whole[axis] {
			return b, fmt.Errorf("%s has shape %v, which does not broadcast to %v", what, []int(o.Shape), shape)
		}
		if offset *= size; size > shape[axis] {
			offset += start[axis]
		}
	}
	b, ok := kernel.NewBroadcast(aligned, shape)
	if b.Start = offset; !ok {
		return b, fmt.Errorf("%s of shape %v is broadcast and not by turns along more than %d axes", what, []int(o.Shape), kernel.MaxMaskAxes)
	}
	return b, nil
}

// nodes are the masks, as inputs of an op.
func (m *masking) nodes() []*Node {
	return slices.DeleteFunc([]*Node{m.HideNode, m.AddNode}, func(n *Node) bool { return n == nil })
}

// with gives the masks their values, which are in the order of nodes.
func (m *masking) with(values []kernel.Buffer) kernel.Masks {
	masks := m.Masks
	if m.HideNode != nil {
		masks.Hide.Buffer, values = values[0], values[1:]
	}
	if m.AddNode != nil {
		masks.Add.Buffer = values[0]
	}
	return masks
}

// String is what sets an op apart from one on the same inputs.
func (m *masking) String() string {
	return fmt.Sprint("causal ", m.Causal, " mask ", m.HideNode != nil, " additive ", m.AddNode != nil, m.Rewritten) + m.Shard.String()
}
