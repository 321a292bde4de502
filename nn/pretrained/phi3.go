package pretrained

import (
	"cmp"
	"fmt"

	"github.com/fusegrad/fusegrad/nn"
)

// phi3 is Mistral with one matrix for the queries, keys and values, and one for the gate and the values that it gates.
var phi3 = family{
	root: "model",
	defaults: `{"hidden_act": "silu", "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "rope_theta": 1e4,
		"pad_token_id": 32000, "eos_token_id": 32000}`,
	partialRotary: true,
	wire: func(model scope) nn.Sequential {
		// Its files call longrope by several names, yarn among them.
		rotary := cmp.Or(model.RotaryScaling, model.Rotary)
		if kind := cmp.Or(rotary.Type, rotary.OlderType, "default"); kind != "default" {
			model.refuse(fmt.Errorf("its rotary type is %q, and longrope is not supported; use the model with the short context", kind))
		}
		return preNorm(model, phi3Parts)
	},
}

func phi3Parts(layer scope) (attention, nn.Layer) {
	width, hidden, dropout := layer.Width, layer.Hidden, layer.dropout(layer.ResidualDropout)
	queries, keys := layer.Heads*layer.headSize(), layer.keyHeads()*layer.headSize()
	qkv := split(layer.linear("self_attn.qkv_proj", width, queries+2*keys, false), queries, keys, keys)
	a := attention{
		query: qkv[0], key: qkv[1], value: qkv[2], output: nn.Sequential{layer.linear("self_attn.o_proj", queries, width, false), dropout},
		position: layer.rotary(), scale: layer.usualScale(), window: layer.windowIf(true),
	}
	gateUp := split(layer.linear("mlp.gate_up_proj", width, 2*hidden, false), hidden, hidden)
	down := layer.linear("mlp.down_proj", hidden, width, false)
	return a, nn.Sequential{nn.GLU{Gate: gateUp[0], Up: gateUp[1], Down: down, Activation: layer.activation().gated}, dropout}
}
