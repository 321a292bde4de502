package pretrained

import "github.com/fusegrad/fusegrad/nn"

// mistral is Llama with a sliding window.
var mistral = family{
	root: "model",
	defaults: `{"hidden_act": "silu", "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "eos_token_id": 2,
		"num_key_value_heads": 8, "sliding_window": 4096}`,
	wire: func(model scope) nn.Sequential {
		return preNorm(model, func(layer scope) (attention, nn.Layer) {
			return mistralAttention(layer), layer.glu(false)
		})
	},
}

// mixtral is Mistral with experts.
var mixtral = family{
	root: "model",
	defaults: `{"hidden_act": "silu", "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "eos_token_id": 2,
		"num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001}`,
	aliases: [][2]string{{".block_sparse_moe.", ".mlp."}},
	wire: func(model scope) nn.Sequential {
		return preNorm(model, func(layer scope) (attention, nn.Layer) {
			return mistralAttention(layer), layer.at("block_sparse_moe").experts(expertNames{"w1", "w3", "w2"}, layer.Hidden, true)
		})
	},
}

func mistralAttention(layer scope) attention {
	a := layer.attention(false, false)
	a.window = layer.windowIf(true)
	return a
}
