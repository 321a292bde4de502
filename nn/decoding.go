package nn

import "github.com/fusegrad/fusegrad/ops"

// Cached is [ops.CachedAttention] for a [SelfAttention]. Its Places tie it to one graph.
type Cached struct {
	Layer  *SelfAttention
	Cache  *ops.KVCache
	Places ops.Places
}

// Forward implements [Layer]. x has the new tokens only.
func (l Cached) Forward(x *Node) (*Node, error) {
	call := AttentionCall{Attend: func(q, k, v *Node, opts ...ops.MaskOption) (*Node, error) {
		return ops.CachedAttention(q, k, v, l.Cache, l.Places, opts...)
	}}
	if l.Layer != nil && l.Layer.Position != nil {
		call.Positions = l.Places.Positions
	}
	return l.Layer.With(call).Forward(x)
}

// Sample is [ops.Sample] as a layer. Its nodes tie it to one graph.
type Sample struct {
	Seeds *Node
	ops.Sampling
}

// Forward implements [Layer]. It returns the ids.
func (l Sample) Forward(logits *Node) (*Node, error) {
	sampled, err := ops.Sample(logits, l.Seeds, l.Sampling)
	return sampled.IDs, err
}
