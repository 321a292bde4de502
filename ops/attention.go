package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/internal/option"
)

// Attention returns softmax(scale·q·kᵀ)·v, of the shape of q, without ever holding the
// scores. q is [batch, heads, queries, dim], with dim at most 256, and k and v are
// [batch, keyHeads, keys, dim]. Query head h reads key head h / (heads/keyHeads).
//
// The options are those of [ScaledSoftMax], on scores of shape [batch, heads, queries, keys],
// and [WithScale]. A query that sees nothing gives zeros. A hidden key has no effect, whatever
// it holds, but its row of v must be finite.
func Attention(q, k, v *Node, opts ...MaskOption) (*Node, error) {
	var m option.Mask
	if err := option.Apply(&m, opts); err != nil {
		return nil, invalid(op.Attention{}.Name(), err)
	}
	attention := op.Attention{DefaultScale: m.Scale == nil, Masking: m.Masking()}
	if m.Scale != nil {
		attention.Scale = *m.Scale
	}
	return adapter.ApplyOp(attention, append([]*Node{q, k, v}, given(m.HideNode, m.AddNode)...)...)
}
