package option

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Mask is the settings of a masked softmax, or of attention.
type Mask struct {
	HideNode, AddNode, BiasNode, SinksNode, DocumentsNode *adapter.Node

	Alignment     op.Alignment
	Behind, Ahead int // as in op.Masking
	Cap           float64
	Scale         *float64
	Shard         Shard

	Rate     float64 // of the dropout
	SeedNode *adapter.Node
}

// Masking is what the settings come to, but for the scale and the dropout.
func (m Mask) Masking() op.Masking {
	return op.Masking{
		Hide: m.HideNode != nil, Add: m.AddNode != nil, Bias: m.BiasNode != nil, Sinks: m.SinksNode != nil, Documents: m.DocumentsNode != nil,
		Causal: m.Alignment, Behind: m.Behind, Ahead: m.Ahead, Cap: m.Cap, Shard: m.Shard,
	}
}
