package pretrained

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/decoder"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// attention is the parts of a layer's causal self-attention.
type attention struct {
	query, key, value, output nn.Layer
	queryNorm, keyNorm        *nn.RMSNorm // or nil
	position                  nn.Layer    // or nil
	scale                     float64
	window                    int // or 0
}

// attention is Llama's, for a family to change.
func (s scope) attention(inputBiases, outputBias bool) attention {
	a := s.projections(inputBiases, outputBias)
	a.position, a.scale = s.rotary(), s.usualScale()
	return a
}

func (s scope) projections(inputBiases, outputBias bool) attention {
	queries, keys := s.Heads*s.headSize(), s.keyHeads()*s.headSize()
	return attention{
		query:  s.linear("self_attn.q_proj", s.Width, queries, inputBiases),
		key:    s.linear("self_attn.k_proj", s.Width, keys, inputBiases),
		value:  s.linear("self_attn.v_proj", s.Width, keys, inputBiases),
		output: s.linear("self_attn.o_proj", queries, s.Width, outputBias),
	}
}

func (s scope) usualScale() float64 { return 1 / math.Sqrt(float64(s.headSize())) }

// windowIf is the layer's window, or 0. The family's rule says whether it has one, unless the file lists the layers' types.
func (s scope) windowIf(rule bool) int {
	if s.LayerTypes != nil {
		rule = s.LayerTypes[s.index] == slidingLayer
	}
	if !rule {
		return 0
	}
	return valueOr(s.Window, 0)
}

// attend makes a layer of the parts, for this pass.
func (s scope) attend(a attention) nn.Layer {
	layer := nn.SelfAttention{
		AttentionConfig: nn.AttentionConfig{Heads: s.Heads, KeyHeads: s.keyHeads(), Position: a.position},
		QueryNorm:       a.queryNorm, KeyNorm: a.keyNorm,
	}
	call := nn.AttentionCall{Query: a.query, Key: a.key, Value: a.value, Output: a.output, Options: s.masks(a)}
	if a.position != nil {
		call.Positions = s.pass.Positions
	}
	if s.pass.Attend != nil {
		call.Attend = func(q, k, v *Node, _ ...ops.MaskOption) (*Node, error) {
			return s.pass.Attend(decoder.Attention{Layer: s.index, Window: a.window, Scale: a.scale}, q, k, v)
		}
	}
	return layer.With(call)
}

func (s scope) masks(a attention) []ops.MaskOption {
	opts := []ops.MaskOption{ops.WithCausal(), ops.WithScale(a.scale)}
	if a.window > 0 {
		opts = append(opts, ops.WithWindow(a.window-1, 0))
	}
	if s.pass.Documents != nil {
		opts = append(opts, ops.WithDocuments(s.pass.Documents))
	}
	if s.pass.Seed != nil && s.AttentionDropout != 0 {
		opts = append(opts, ops.WithDropout(s.AttentionDropout, s.pass.Seed))
	}
	return opts
}
