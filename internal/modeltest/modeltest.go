// Package modeltest makes tiny pretrained models for tests, with no Python and no network.
package modeltest

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/tokenizertest"
	"github.com/fusegrad/fusegrad/nn/pretrained"
)

// The sizes that all the models share.
const (
	Vocabulary = 96
	Context    = 64
	Window     = 5 // of the layers that have one
	EndToken   = 2
)

// Families has the model_type of each.
var Families = []string{"gemma3", "gemma3_text", "gpt2", "llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe"}

const (
	sizes = `"vocab_size": 96, "max_position_embeddings": 64, "eos_token_id": 2, "bos_token_id": 1,
		"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2`
	gemma = sizes + `, "head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 5, "sliding_window_pattern": 2,
		"rope_theta": 500, "rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 2}`
)

// settings are in the form of transformers 4, and use what is particular to each family.
var settings = map[string]string{
	"gemma3": `"text_config": {` + gemma + `}, "mm_tokens_per_image": 4,
		"vision_config": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 2}`,
	"gemma3_text": gemma + `, "final_logit_softcapping": 6.0`,
	"gpt2":        `"vocab_size": 96, "n_positions": 64, "eos_token_id": 2, "bos_token_id": 1, "n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": true`,
	"llama": sizes + `, "tie_word_embeddings": true, "pad_token_id": 2, "rope_theta": 100,
		"rope_scaling": {"rope_type": "llama3", "factor": 4, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32}`,
	"mistral": sizes + `, "sliding_window": 5, "head_dim": 12`,
	"mixtral": sizes + `, "num_local_experts": 4, "num_experts_per_tok": 2`,
	"phi3":    sizes + `, "sliding_window": 5, "pad_token_id": 0, "partial_rotary_factor": 0.5`,
	"qwen2":   sizes + `, "use_sliding_window": true, "sliding_window": 5, "max_window_layers": 1`,
	"qwen3":   sizes + `, "head_dim": 16, "rope_theta": 100, "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16}`,
	"qwen3_moe": sizes + `, "head_dim": 16, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "norm_topk_prob": true,
		"mlp_only_layers": [0]`,
}

// Config returns the text of a family's config.json.
func Config(family string) string {
	return `{"model_type": "` + family + `", ` + settings[family] + `}`
}

var contextSetting = regexp.MustCompile(`"(max_position_embeddings|n_positions)": \d+`)

// WithContext is [Config] with another length of context.
func WithContext(family string, tokens int) string {
	return contextSetting.ReplaceAllString(Config(family), fmt.Sprint(`"$1": `, tokens))
}

// ChatFolder is [Folder] with the tokenizer of package tokenizertest, and a context of 256.
func ChatFolder(tb testing.TB, family string) string {
	tb.Helper()
	folder := FolderOf(tb, strings.NewReplacer(
		`"vocab_size": 96`, fmt.Sprint(`"vocab_size": `, tokenizertest.Size),
		`"eos_token_id": 2`, fmt.Sprint(`"eos_token_id": `, tokenizertest.TurnEnd),
	).Replace(WithContext(family, 256)))
	tokenizertest.Write(tb, folder)
	return folder
}

// Folder returns a folder with a family's model, in float32. Its weights are random, but always the same. It has no tokenizer.
func Folder(tb testing.TB, family string) string {
	tb.Helper()
	return FolderOf(tb, Config(family))
}

// FolderOf is [Folder] for any config.json.
func FolderOf(tb testing.TB, config string, opts ...pretrained.Option) string {
	tb.Helper()
	folder := tb.TempDir()
	require.NoError(tb, os.WriteFile(filepath.Join(folder, "config.json"), []byte(config), 0o600))
	model, err := pretrained.Load(tb.Context(), folder, append(opts, pretrained.WithRandomWeights(1))...)
	require.NoError(tb, err)
	require.NoError(tb, model.Save(folder))
	return folder
}
