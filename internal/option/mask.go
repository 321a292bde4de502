package option

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Mask is the settings of a masked softmax, or of attention.
type Mask struct {
	HideNode, AddNode *adapter.Node
	Alignment         op.Alignment
	Scale             *float64
	Shard             Shard
	// Rewritten gives the additive mask a gradient, as it had in the native graph.
	Rewritten bool
}

// Masking is what the settings come to.
func (m Mask) Masking() op.Masking {
	return op.Masking{Hide: m.HideNode != nil, Add: m.AddNode != nil, Causal: m.Alignment, Learnt: m.Rewritten, Shard: m.Shard}
}
