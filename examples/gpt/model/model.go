// Package model is a GPT, in the layers of package nn.
package model

import (
	"fmt"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// Config gives the sizes. Classic chooses GPT-2's parts (learnt positions, LayerNorm,
// GELU and biases) over Llama's (rotary positions, RMSNorm and SwiGLU).
type Config struct {
	Vocabulary, Context, Width, Heads, Layers int
	Classic                                   bool
	Dropout                                   float64
}

// GPT predicts each token from those before it.
type GPT struct {
	Config
	Params         *nn.Params
	Tokens, places *nn.Embedding
	blocks         []nn.Sequential // two for each layer
	last           nn.Layer
}

func (m *GPT) build(b *builder) {
	m.Tokens, m.last = b.embedding("tokens", m.Vocabulary), b.norm("norm")
	attention := nn.AttentionConfig{Width: m.Width, Heads: m.Heads, Position: nn.Rotary{}, Options: []ops.MaskOption{ops.WithCausal()}}
	if m.Classic {
		m.places, attention.Position, attention.Bias = b.embedding("places", m.Context), nil, true
	}
	for i := range m.Layers {
		name := func(part string) string { return fmt.Sprint("layers.", i, ".", part) }
		var feedForward nn.Layer
		if m.Classic {
			up, down := b.add(nn.NewLinear(m.Params, name("up"), m.Width, 4*m.Width)), b.add(nn.NewLinear(m.Params, name("down"), 4*m.Width, m.Width))
			feedForward = nn.Sequential{up, nn.GELU{}, down}
		} else {
			feedForward = b.add(nn.NewSwiGLU(m.Params, name("swiglu"), m.Width, 3*m.Width))
		}
		m.blocks = append(m.blocks,
			nn.Sequential{b.norm(name("norm1")), b.add(nn.NewSelfAttention(m.Params, name("attention"), attention))},
			nn.Sequential{b.norm(name("norm2")), feedForward})
	}
}

// Features maps ids of shape [batch, seq] to what Tokens.Tied() turns into logits. They are
// computed in the type dt. seed is that of the dropout, or nil for none.
func (m *GPT) Features(dt tensor.Dtype, seed *gorgonia.Node) nn.Layer {
	layers := nn.Sequential{nn.Func(m.embed), nn.Cast{To: dt}}
	for _, block := range m.blocks {
		layers = append(layers, nn.Residual{block, nn.Dropout{Rate: m.Dropout, Seed: seed}})
	}
	return append(layers, m.last)
}
