package pretrained

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// rotarySettings has transformers 5's rope_parameters, and the separate settings of transformers 4.
type rotarySettings struct {
	Rotary         rotaryParameters `json:"rope_parameters"`
	RotaryScaling  rotaryParameters `json:"rope_scaling"`
	RotaryBase     float64          `json:"rope_theta"`
	RotaryShare    float64          `json:"partial_rotary_factor"`
	OriginalLength int              `json:"original_max_position_embeddings"`
}

type rotaryParameters struct {
	Type           string  `json:"rope_type"`
	OlderType      string  `json:"type"`
	Base           float64 `json:"rope_theta"`
	Share          float64 `json:"partial_rotary_factor"`
	Factor         float64 `json:"factor"`
	OriginalLength int     `json:"original_max_position_embeddings"`

	LowFrequencyFactor  float64 `json:"low_freq_factor"`
	HighFrequencyFactor float64 `json:"high_freq_factor"`

	AttentionFactor *float64 `json:"attention_factor"`
	BetaFast        float64  `json:"beta_fast"`
	BetaSlow        float64  `json:"beta_slow"`
	MScale          float64  `json:"mscale"`
	MScaleAllDim    float64  `json:"mscale_all_dim"`
	Truncate        *bool    `json:"truncate"`

	// Gemma has a set for each type of layer.
	Full    *rotaryParameters `json:"full_attention"`
	Sliding *rotaryParameters `json:"sliding_attention"`
}

// rotary is the position embedding of a family in which all layers have the same.
func (s scope) rotary() nn.Layer {
	return s.rotaryOf(cmp.Or(s.RotaryScaling, s.Rotary), s.RotaryBase)
}

// rotaryOf takes base if p has none.
func (s scope) rotaryOf(p rotaryParameters, base float64) nn.Layer {
	p.Type, p.Base = cmp.Or(p.Type, p.OlderType, "default"), cmp.Or(p.Base, base)
	p.Share = cmp.Or(p.Share, s.RotaryShare, 1)
	p.OriginalLength = cmp.Or(s.OriginalLength, p.OriginalLength, s.Context)
	layer, err := s.rotaryLayer(p)
	if err != nil {
		s.refuse(fmt.Errorf("its rotary settings: %w", err))
	}
	return layer
}

func (s *settings) rotaryLayer(p rotaryParameters) (nn.Layer, error) {
	switch {
	case p.Full != nil || p.Sliding != nil:
		return nil, errors.New("rope_parameters differs by layer type, which this family does not allow")
	case p.Share != 1 && !s.family.partialRotary || p.Share <= 0 || p.Share > 1:
		return nil, fmt.Errorf("partial_rotary_factor is %v, which this family does not allow", p.Share)
	}
	dim := int(float64(s.headSize()) * p.Share)
	var layer nn.RotaryAt
	var err error
	switch p.Type {
	case "default":
		layer.Frequencies, err = ops.PlainFrequencies(dim, p.Base)
		if dim == s.headSize() { // whose table is a constant
			return nn.Rotary{Base: p.Base}, err
		}
	case "linear":
		layer.Frequencies, err = ops.LinearFrequencies(dim, p.Base, p.Factor)
	case "llama3":
		layer.Frequencies, err = ops.Llama3Frequencies(dim, p.Base, ops.Llama3Scaling{
			Factor: p.Factor, LowFrequencyFactor: p.LowFrequencyFactor, HighFrequencyFactor: p.HighFrequencyFactor, OriginalLength: p.OriginalLength,
		})
	case "yarn":
		p.Factor = cmp.Or(p.Factor, float64(s.Context)/float64(p.OriginalLength))
		layer.Options = []ops.RotaryOption{ops.WithAttentionFactor(p.attentionFactor())}
		layer.Frequencies, err = ops.YaRNFrequencies(dim, p.Base, ops.YaRNScaling{
			Factor: p.Factor, OriginalLength: p.OriginalLength, BetaFast: p.BetaFast, BetaSlow: p.BetaSlow, NoTruncate: !valueOr(p.Truncate, true),
		})
	default:
		err = fmt.Errorf("the type is %q; want default, linear, llama3 or yarn", p.Type)
	}
	return layer, err
}

func (p rotaryParameters) attentionFactor() float64 {
	switch {
	case p.AttentionFactor != nil:
		return *p.AttentionFactor
	case p.MScale != 0 && p.MScaleAllDim != 0:
		return ops.YaRNAttentionFactor(p.Factor, p.MScale) / ops.YaRNAttentionFactor(p.Factor, p.MScaleAllDim)
	default:
		return ops.YaRNAttentionFactor(p.Factor, 1)
	}
}
