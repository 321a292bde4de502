package ops

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/internal/option"
)

// Attention returns softmax(scale·q·kᵀ)·v without ever holding the scores. q is [batch, heads, queries, dim],
// k is [batch, keyHeads, keys, dim], v is [batch, keyHeads, keys, valueDim], and the result is
// [batch, heads, queries, valueDim]. Both sizes of head are at most 256. Query head h reads key head
// h / (heads/keyHeads). k and v may both have a batch of 1, which the whole batch of q then shares.
//
// The options are those of [ScaledSoftMax], on scores of shape [batch, heads, queries, keys],
// and [WithScale]. A query that sees nothing gives zeros. A hidden key has no effect, whatever
// it holds in k and v.
func Attention(q, k, v *Node, opts ...MaskOption) (*Node, error) {
	results, err := attend(op.Attention{}, q, k, v, opts)
	if err != nil {
		return nil, err
	}
	return results[0], nil
}

// AttentionWithLSE is [Attention], and also returns each query's log-sum-exp: the logarithm of its softmax's
// denominator, with any sink and without dropout. That is [batch, heads, queries], float32 if q has a half type, and
// −Inf for a query that sees nothing. Both results have gradients, so attention over pieces of the keys can be merged.
func AttentionWithLSE(q, k, v *Node, opts ...MaskOption) (out, lse *Node, err error) {
	results, err := attend(op.Attention{LSE: true}, q, k, v, opts)
	if err != nil {
		return nil, nil, err
	}
	out, err = Cast(results[0], q.Dtype())
	if err == nil && out != results[0] {
		_, err = adapter.Sink(out) // it too may be left unused
	}
	if err != nil {
		return nil, nil, invalid(op.Attention{LSE: true}.Name(), err)
	}
	return out, results[1], nil
}

func attend(attention op.Attention, q, k, v *Node, opts []MaskOption) ([]*Node, error) {
	name := attention.Name()
	var m option.Mask
	if err := option.Apply(&m, opts); err != nil {
		return nil, invalid(name, err)
	}
	attention.DefaultScale, attention.Masking = m.Scale == nil, m.Masking()
	if m.Scale != nil {
		attention.Scale = *m.Scale
	}
	if m.SeedNode != nil {
		attention.Dropout.Rate = m.Rate
		if q != nil && q.Graph() != nil {
			attention.Dropout.Stream = dropoutsIn(q.Graph())
		}
	}
	masks, err := maskInputs(name, m)
	if err != nil {
		return nil, err
	}
	return adapter.ApplyAll(name, attention, slices.Concat([]*Node{q, k, v}, masks, given(m.SeedNode))...)
}
