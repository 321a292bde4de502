package pretrained

import (
	"cmp"
	"fmt"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

type gpt2Settings struct {
	NEmbd              int     `json:"n_embd"`
	NInner             int     `json:"n_inner"`
	NLayer             int     `json:"n_layer"`
	NHead              int     `json:"n_head"`
	NPositions         int     `json:"n_positions"`
	ActivationFunction string  `json:"activation_function"`
	LayerNormEpsilon   float64 `json:"layer_norm_epsilon"`
	AttnPDrop          float64 `json:"attn_pdrop"`
	EmbeddingDropout   float64 `json:"embd_pdrop"`
	ScaleScores        bool    `json:"scale_attn_weights"`
	ScaleByLayer       bool    `json:"scale_attn_by_inverse_layer_idx"`
}

// gpt2 has learned positions, layer norms, and projections that are stored as [in, out].
var gpt2 = family{
	root: "transformer",
	defaults: `{"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12, "activation_function": "gelu_new",
		"layer_norm_epsilon": 1e-5, "scale_attn_weights": true, "tie_word_embeddings": true, "eos_token_id": 50256,
		"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1}`,
	rename: func(s *settings) {
		s.Width, s.Layers, s.Heads, s.Context = cmp.Or(s.Width, s.NEmbd), cmp.Or(s.Layers, s.NLayer), cmp.Or(s.Heads, s.NHead), cmp.Or(s.Context, s.NPositions)
		s.Hidden, s.Activation, s.Epsilon, s.AttentionDropout = cmp.Or(s.NInner, 4*s.Width), s.ActivationFunction, s.LayerNormEpsilon, s.AttnPDrop
		s.KeyHeads, s.HeadSize, s.PaddingToken = nil, nil, nil // which it has no use for
	},
	unused: []string{".attn.bias", ".attn.masked_bias"},
	wire: func(model scope) nn.Sequential {
		return nn.Sequential{
			model.embedding("wte"), learnedPositions(model, "wpe"), model.dropout(model.EmbeddingDropout),
			model.layers("h", gpt2Block),
			model.layerNorm("ln_f"),
		}
	},
}

func gpt2Block(layer scope) nn.Sequential {
	width, hidden, dropout := layer.Width, layer.Hidden, layer.dropout(layer.ResidualDropout)
	qkv := split(layer.transposed("attn.c_attn", width, 3*width), width, width, width)
	a := attention{query: qkv[0], key: qkv[1], value: qkv[2], output: layer.transposed("attn.c_proj", width, width), scale: 1}
	if layer.ScaleScores {
		a.scale = layer.usualScale()
	}
	if layer.ScaleByLayer {
		a.scale /= float64(layer.index + 1)
	}
	return nn.Sequential{
		nn.Residual{layer.layerNorm("ln_1"), layer.attend(a), dropout},
		nn.Residual{
			layer.layerNorm("ln_2"), layer.transposed("mlp.c_fc", width, hidden), layer.activation().plain,
			layer.transposed("mlp.c_proj", hidden, width), dropout,
		},
	}
}

// learnedPositions adds a row of a table to each token.
func learnedPositions(model scope, name string) nn.Layer {
	table := model.param(name+".weight", model.Context, model.Width)
	return nn.Func(func(x *Node) (*Node, error) {
		seq := x.Shape()[1]
		var rows nn.Layer = nn.Gather{Indices: model.pass.Positions}
		if model.pass.Positions == nil {
			if seq > model.Context {
				return nil, fmt.Errorf("ids has rows of %d tokens, but the model has only %d positions", seq, model.Context)
			}
			rows = nn.Slice{End: seq}
		}
		all, err := table.Node(x.Graph())
		if err != nil {
			return nil, err
		}
		positions, err := nn.Sequential{rows, nn.Cast{To: x.Dtype()}}.Forward(all)
		if err != nil {
			return nil, err
		}
		return ops.Add(x, positions)
	})
}
