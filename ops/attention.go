package ops

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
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
	const name = "ops.Attention"
	m := new(masking)
	sizes, err := m.checkAttention(q, k, v, opts)
	if err != nil {
		return nil, invalid(name, err)
	}
	inputs := append([]*Node{q, k, v}, m.nodes()...)
	forward := func(a adapter.Args) kernel.Attention {
		c := kernel.Attention{Attending: sizes, Out: a.Out, Saved: a.Saved}
		c.Q, c.K, c.V, c.Masks = a.In[0], a.In[1], a.In[2], m.with(a.In[3:])
		return c
	}
	differentiable := 3
	if m.Rewritten {
		differentiable = len(inputs)
	}
	return adapter.Apply(adapter.Def{
		Name: name, Params: fmt.Sprint("scale ", sizes.Scale, " ", m), Dtype: q.Dtype(), Shape: q.Shape(),
		Saves: 2 * sizes.Batch * sizes.Heads * sizes.Queries, Joint: true,
		Forward: func(a adapter.Args) kernel.Call { return forward(a) },
		Grads: gradsOfFirst(differentiable, adapter.Grad{Inputs: upTo(len(inputs)), Output: true, Kernel: func(a adapter.Args) kernel.Call {
			c := kernel.AttentionGrad{Attention: forward(a), DOut: a.Upstream, DQ: a.Grads[0], DK: a.Grads[1], DV: a.Grads[2]}
			if len(a.Grads) > 3 && a.Grads[3].Present() {
				return kernel.Sequence{c, m.attentionMaskGrad(c, a.Grads[3])}
			}
			return c
		}}),
	}, inputs...)
}

func (m *masking) checkAttention(qNode, kNode, vNode *Node, opts []MaskOption) (c kernel.Attending, err error) {
	q, qErr := adapter.DescribeFloat("q", qNode)
	k, kErr := adapter.DescribeFloat("k", kNode)
	v, vErr := adapter.DescribeFloat("v", vNode)
	if err := errors.Join(qErr, kErr, vErr, option.Apply(&m.Mask, opts)); err != nil {
		return c, err
	}
	switch {
	case k.Dtype != q.Dtype || v.Dtype != q.Dtype:
		return c, fmt.Errorf("q, k and v have types %v, %v and %v; want one", q.Dtype, k.Dtype, v.Dtype)
	case len(q.Shape) != 4 || len(k.Shape) != 4 || !slices.Equal(k.Shape, v.Shape) || k.Shape[0] != q.Shape[0] || k.Shape[3] != q.Shape[3]:
		return c, fmt.Errorf("q, k and v have shapes %v, %v and %v; want [batch heads queries dim], and twice [batch keyHeads keys dim]",
			[]int(q.Shape), []int(k.Shape), []int(v.Shape))
	case q.Shape[1]%k.Shape[1] != 0:
		return c, fmt.Errorf("q has %d heads, which is no multiple of the %d of k", q.Shape[1], k.Shape[1])
	case q.Shape[3] > kernel.MaxHeadSize:
		return c, fmt.Errorf("q has heads of size %d; want at most %d", q.Shape[3], kernel.MaxHeadSize)
	}
	c = kernel.Attending{Batch: q.Shape[0], Heads: q.Shape[1], KeyHeads: k.Shape[1], Queries: q.Shape[2], Keys: k.Shape[2], Dim: q.Shape[3]}
	if c.Scale = 1 / math.Sqrt(float64(c.Dim)); m.Scale != nil {
		c.Scale = *m.Scale
	}
	return c, m.layOut(adapter.Operand{Dtype: q.Dtype, Shape: []int{c.Batch, c.Heads, c.Queries, c.Keys}})
}
