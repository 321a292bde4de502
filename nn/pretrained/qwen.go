package pretrained

import (
	"slices"

	"github.com/fusegrad/fusegrad/nn"
)

const qwenDefaults = `"hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "sliding_window": 4096`

// qwen2 is Llama with biases on the queries, keys and values. Its later layers may have a window.
var qwen2 = family{
	root:     "model",
	defaults: `{"num_key_value_heads": 32, "max_window_layers": 28, ` + qwenDefaults + `}`,
	wire: func(model scope) nn.Sequential {
		return preNorm(model, func(layer scope) (attention, nn.Layer) {
			a := layer.attention(true, false)
			a.window = layer.windowIf(layer.UseWindow && layer.index >= layer.FirstWindowed)
			return a, layer.glu(false)
		})
	},
}

// qwen3 has norms on the heads of the queries and keys, in place of those biases.
var qwen3 = family{
	root:     "model",
	defaults: `{"num_key_value_heads": 32, "head_dim": 128, "max_window_layers": 28, ` + qwenDefaults + `}`,
	wire: func(model scope) nn.Sequential {
		return preNorm(model, func(layer scope) (attention, nn.Layer) {
			return qwen3Attention(layer, layer.index >= layer.FirstWindowed), layer.glu(false)
		})
	},
}

// qwen3MoE has experts in some layers, or in all.
var qwen3MoE = family{
	root: "model",
	defaults: `{"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
		"decoder_sparse_step": 1, "router_aux_loss_coef": 0.001, ` + qwenDefaults + `}`,
	wire: func(model scope) nn.Sequential {
		model.refuse(checkRange("decoder_sparse_step", model.SparseStep, 1, maxCount))
		return preNorm(model, func(layer scope) (attention, nn.Layer) {
			a := qwen3Attention(layer, true)
			if layer.expertCount() == 0 || (layer.index+1)%layer.SparseStep != 0 || slices.Contains(layer.DenseLayers, layer.index) {
				return a, layer.glu(false)
			}
			return a, layer.at("mlp").experts(expertNames{"gate_proj", "up_proj", "down_proj"}, layer.ExpertHidden, layer.Renormalize)
		})
	},
}

func qwen3Attention(layer scope, mayHaveWindow bool) attention {
	a := layer.attention(layer.AttentionBias, layer.AttentionBias)
	a.queryNorm = layer.rmsNorm("self_attn.q_norm", layer.headSize())
	a.keyNorm = layer.rmsNorm("self_attn.k_norm", layer.headSize())
	a.window = layer.windowIf(layer.UseWindow && mayHaveWindow)
	return a
}
