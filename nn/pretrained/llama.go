package pretrained

import "github.com/fusegrad/fusegrad/nn"

var llama = family{
	root: "model",
	defaults: `{"hidden_act": "silu", "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "eos_token_id": 2,
		"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}`,
	wire: func(model scope) nn.Sequential {
		return preNorm(model, func(layer scope) (attention, nn.Layer) {
			return layer.attention(layer.AttentionBias, layer.AttentionBias), layer.glu(layer.MLPBias)
		})
	},
}

// preNorm is Llama's decoder, around the attention and the feed-forward block that parts gives for each layer.
func preNorm(model scope, parts func(layer scope) (attention, nn.Layer)) nn.Sequential {
	return nn.Sequential{
		model.embedding("embed_tokens"),
		model.layers("layers", func(layer scope) nn.Sequential {
			selfAttention, feedForward := parts(layer)
			return nn.Sequential{
				nn.Residual{layer.rmsNorm("input_layernorm", layer.Width), layer.attend(selfAttention)},
				nn.Residual{layer.rmsNorm("post_attention_layernorm", layer.Width), feedForward},
			}
		}),
		model.rmsNorm("norm", model.Width),
	}
}
