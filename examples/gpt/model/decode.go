package model

import (
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// CachedFeatures is Features for one sequence, given only its newest ids, which are at some positions.
// Each layer keeps the keys and values of the earlier ones, in a new cache.
func (m *GPT) CachedFeatures(dt tensor.Dtype, positions *gorgonia.Node) (nn.Layer, error) {
	embed := func(ids *gorgonia.Node) (*gorgonia.Node, error) { return m.embedAt(ids, positions) }
	layers := nn.Sequential{nn.Func(embed), nn.Cast{To: dt}}
	for _, block := range m.blocks {
		norm, layer := block[0], block[1]
		if attention, ok := layer.(*nn.SelfAttention); ok {
			cache, err := ops.NewKVCache(dt, (m.Context+ops.PageSize-1)/ops.PageSize, m.Heads, m.Width/m.Heads)
			if err != nil {
				return nil, err
			}
			layer = nn.Cached{Layer: attention, Cache: cache, Places: ops.Places{Positions: positions}}
		}
		layers = append(layers, nn.Residual{norm, layer})
	}
	return append(layers, m.last), nil
}
