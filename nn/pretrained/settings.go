package pretrained

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
)

// settings is config.json, as transformers 4 or 5 writes it. A pointer is a setting for which null has a meaning of its own.
type settings struct {
	Family string `json:"model_type"`
	family *family

	Vocabulary int     `json:"vocab_size"`
	Width      int     `json:"hidden_size"`
	Hidden     int     `json:"intermediate_size"`
	Layers     int     `json:"num_hidden_layers"`
	Context    int     `json:"max_position_embeddings"`
	Activation string  `json:"hidden_act"`
	Epsilon    float64 `json:"rms_norm_eps"`
	Tied       bool    `json:"tie_word_embeddings"`
	MLPBias    bool    `json:"mlp_bias"`

	Heads           int      `json:"num_attention_heads"`
	KeyHeads        *int     `json:"num_key_value_heads"`
	HeadSize        *int     `json:"head_dim"`
	AttentionBias   bool     `json:"attention_bias"`
	Window          *int     `json:"sliding_window"`
	LayerTypes      []string `json:"layer_types"`
	UseWindow       bool     `json:"use_sliding_window"`
	FirstWindowed   int      `json:"max_window_layers"`
	IsCausal        *bool    `json:"is_causal"`
	PaddingToken    *int     `json:"pad_token_id"`
	generationGiven          // older files have these here

	AttentionDropout float64 `json:"attention_dropout"`
	ResidualDropout  float64 `json:"resid_pdrop"`

	rotarySettings
	expertSettings
	gemmaSettings
	gpt2Settings
}

// lacking has the settings that change the maths in a way that we lack, each with what to do about it.
var lacking = map[string]string{
	"quantization_config":         "the weights are quantised; use the model that they were made from",
	"per_layer_config":            "layers of different sizes are not supported",
	"rope_interleaved":            "transformers ignores it, so the pairing is in doubt",
	"attn_logit_softcapping":      "transformers ignores it for these families, so the maths is in doubt",
	"use_bidirectional_attention": "only causal models are supported",
	"add_cross_attention":         "only models without an encoder are supported",
}

func parseSettings(config []byte) (*settings, error) {
	var named struct {
		Family string          `json:"model_type"`
		Text   json.RawMessage `json:"text_config"`
	}
	if err := decodeConfig(config, &named); err != nil {
		return nil, err
	}
	f, known := families[named.Family]
	if !known {
		return nil, fmt.Errorf("model_type is %q; want one of %s", named.Family, strings.Join(slices.Sorted(maps.Keys(families)), ", "))
	}
	layers := [][]byte{[]byte(f.defaults), config}
	if f.isWrapper() && !isUnset(named.Text) {
		layers = append(layers, named.Text)
	}
	s := &settings{family: f, generationGiven: generationGiven{TopK: new(defaultTopK)}}
	for _, layer := range layers {
		ends := s.EndTokens
		if err := cmp.Or(decodeConfig(layer, s), checkLacking(layer)); err != nil {
			return nil, err
		}
		if f.isWrapper() { // which has end tokens of its own
			s.EndTokens = append(s.EndTokens, ends...)
		}
	}
	s.Family = named.Family
	if f.rename != nil {
		f.rename(s)
	}
	return s, s.check()
}

func checkLacking(config []byte) error {
	var all map[string]json.RawMessage
	if err := decodeConfig(config, &all); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(lacking)) {
		if !isUnset(all[name]) {
			return fmt.Errorf("%s is set: %s", name, lacking[name])
		}
	}
	return nil
}

// These are far above any model's, and keep a damaged file from taking all the time or memory.
const (
	maxSize  = 1 << 24
	maxCount = 1 << 12 // of layers, heads or experts
)

func checkRange[T int | float64](name string, v, least, most T) error {
	if v >= least && v <= most {
		return nil
	}
	return fmt.Errorf("%s is %v; want %v to %v", name, v, least, most)
}

func (s *settings) check() error {
	err := cmp.Or(
		checkRange("vocab_size", s.Vocabulary, 1, maxSize), checkRange("hidden_size", s.Width, 1, maxSize),
		checkRange("intermediate_size", s.Hidden, 1, maxSize), checkRange("num_hidden_layers", s.Layers, 1, maxCount),
		checkRange("num_attention_heads", s.Heads, 1, maxCount), checkRange("max_position_embeddings", s.Context, 1, math.MaxInt32),
		checkRange("rms_norm_eps", s.Epsilon, 0, 1), checkRange("sliding_window", valueOr(s.Window, 1), 1, math.MaxInt32))
	if err != nil {
		return err
	}
	const maxHeadSize = 256 // of attention
	if err := cmp.Or(checkRange("num_key_value_heads", s.keyHeads(), 1, s.Heads), checkRange("head_dim", s.headSize(), 1, maxHeadSize)); err != nil {
		return err
	}
	switch {
	case s.Heads%s.keyHeads() != 0:
		return fmt.Errorf("num_attention_heads is %d, which is no multiple of num_key_value_heads, %d", s.Heads, s.keyHeads())
	case !valueOr(s.IsCausal, true):
		return errors.New("is_causal is false: only causal models are supported")
	default:
		return s.checkLayerTypes()
	}
}

const (
	fullLayer    = "full_attention"
	slidingLayer = "sliding_attention"
)

func (s *settings) checkLayerTypes() error {
	if s.LayerTypes != nil && len(s.LayerTypes) != s.Layers {
		return fmt.Errorf("layer_types has %d entries for %d layers", len(s.LayerTypes), s.Layers)
	}
	for i, kind := range s.LayerTypes {
		if kind != fullLayer && kind != slidingLayer {
			return fmt.Errorf("layer_types has %q; want %q or %q", kind, fullLayer, slidingLayer)
		}
		if kind == slidingLayer && s.Window == nil {
			return fmt.Errorf("layer_types has %q for layer %d, but there is no sliding_window", kind, i)
		}
	}
	return nil
}

func (s *settings) keyHeads() int { return valueOr(s.KeyHeads, s.Heads) }
func (s *settings) headSize() int { return valueOr(s.HeadSize, s.Width/s.Heads) }

func valueOr[T any](p *T, fallback T) T {
	if p == nil {
		return fallback
	}
	return *p
}
