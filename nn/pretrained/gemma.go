package pretrained

import (
	"cmp"
	"errors"
	"math"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
)

type gemmaSettings struct {
	HiddenActivation string  `json:"hidden_activation"`
	QueryScalar      float64 `json:"query_pre_attn_scalar"`
	WindowPattern    int     `json:"sliding_window_pattern"`
	LocalRotaryBase  float64 `json:"rope_local_base_freq"`
	LogitCap         float64 `json:"final_logit_softcapping"`
}

// gemma3 has a norm on each side of each block, and one layer that sees the whole text after every few with a window.
var gemma3 = family{
	root: "model",
	defaults: `{"hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
		"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "pad_token_id": 0, "eos_token_id": 1,
		"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
		"sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4}`,
	rename: func(s *settings) { s.Activation = s.HiddenActivation },
	wire:   wireGemma3,
}

// gemma3Wrapper is the same beside a vision model, which is not run.
var gemma3Wrapper = family{
	root: "model.language_model", defaults: gemma3.defaults, rename: gemma3.rename,
	aliases:     [][2]string{{"model.language_model.", "language_model.model."}, {"lm_head.", "language_model.lm_head."}},
	otherModels: []string{"vision_tower", "multi_modal_projector"},
	wire: func(model scope) nn.Sequential {
		if model.LogitCap != 0 {
			model.refuse(errors.New("final_logit_softcapping is set: transformers ignores it in the multimodal model, so the maths is in doubt"))
		}
		return wireGemma3(model)
	},
}

func wireGemma3(model scope) nn.Sequential {
	model.refuse(cmp.Or(checkRange("sliding_window_pattern", model.WindowPattern, 1, maxCount), checkRange("query_pre_attn_scalar", model.QueryScalar, 1, maxSize)))
	return nn.Sequential{
		model.embedding("embed_tokens"),
		nn.Func(scaleByRootOfWidth),
		model.layers("layers", func(layer scope) nn.Sequential {
			norm := func(name string) nn.Layer { return gemmaNorm(layer, name, layer.Width) }
			return nn.Sequential{
				nn.Residual{norm("input_layernorm"), layer.attend(gemmaAttention(layer)), norm("post_attention_layernorm")},
				nn.Residual{norm("pre_feedforward_layernorm"), layer.glu(false), norm("post_feedforward_layernorm")},
			}
		}),
		gemmaNorm(model, "norm", model.Width),
	}
}

// scaleByRootOfWidth rounds the factor to the type of x, as the model's training did.
func scaleByRootOfWidth(x *Node) (*Node, error) {
	factor := kernel.NewHost(value.TypeOf(x.Dtype()), 1)
	factor.SetFloat(0, math.Sqrt(float64(x.Shape()[x.Dims()-1])))
	return nn.Scale{Factor: factor.Float(0)}.Forward(x)
}

func gemmaNorm(s scope, name string, width int) *nn.RMSNorm {
	norm := s.rmsNorm(name, width)
	norm.Offset = 1
	return norm
}

func gemmaAttention(layer scope) attention {
	a := layer.projections(layer.AttentionBias, layer.AttentionBias)
	a.queryNorm = gemmaNorm(layer, "self_attn.q_norm", layer.headSize())
	a.keyNorm = gemmaNorm(layer, "self_attn.k_norm", layer.headSize())
	a.scale = 1 / math.Sqrt(layer.QueryScalar)
	a.window = layer.windowIf((layer.index+1)%layer.WindowPattern != 0)

	byType := layer.Rotary
	if byType != (rotaryParameters{Full: byType.Full, Sliding: byType.Sliding}) {
		layer.refuse(errors.New("rope_parameters must have a set for each layer type, and nothing else"))
	}
	if a.window > 0 {
		a.position = layer.rotaryOf(valueOr(byType.Sliding, rotaryParameters{}), layer.LocalRotaryBase)
	} else {
		full := valueOr(byType.Full, rotaryParameters{})
		a.position = layer.rotaryOf(cmp.Or(layer.RotaryScaling, full), cmp.Or(full.Base, layer.RotaryBase))
	}
	return a
}
