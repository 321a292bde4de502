package pretrained_test

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/internal/tensorfile"
	"github.com/fusegrad/fusegrad/nn/pretrained"
)

const (
	config     = "config.json"
	weights    = "model.safetensors"
	embeddings = "model.embed_tokens.weight"
)

// change alters the files of a family's model.
type change struct {
	family  string
	config  string
	tensors func(tensors)
	files   func(t *testing.T, folder string)
}

func (c change) apply(t *testing.T, folder string) {
	t.Helper()
	configure(t, folder, config, c.config)
	if c.tensors != nil {
		editTensors(t, folder, weights, c.tensors)
	}
	if c.files != nil {
		c.files(t, folder)
	}
}

func shard(t *testing.T, folder string) {
	t.Helper()
	all, index, shards := readTensors(t, folder, weights), map[string]string{}, []tensors{{}, {}, {}}
	for i, name := range slices.Sorted(maps.Keys(all)) {
		shards[i%3][name], index[name] = all[name], fmt.Sprint(i%3, ".safetensors")
	}
	for i, part := range shards {
		require.NoError(t, tensorfile.Write(filepath.Join(folder, fmt.Sprint(i, ".safetensors")), part, nil))
	}
	write(t, folder, weights+".index.json", `{"weight_map": `+string(get(json.Marshal(index)))+`}`)
	require.NoError(t, os.Remove(filepath.Join(folder, weights)))
}

// misalign lengthens the header by a byte.
func misalign(t *testing.T, folder string) {
	t.Helper()
	data := []byte(read(folder, weights))
	size := binary.LittleEndian.Uint64(data)
	binary.LittleEndian.PutUint64(data, size+1)
	write(t, folder, weights, string(slices.Insert(data, 8+int(size), ' ')))
}

func TestFilesAsPeopleHaveThemGiveTheSameModel(t *testing.T) {
	buffer := tensorfile.Tensor{Buffer: kernel.NewHost(kernel.Float32, 2), Sizes: []int{2}}
	for name, c := range map[string]change{
		"shards":            {family: "mixtral", files: shard},
		"an odd header":     {family: "gpt2", files: misalign},
		"both tied tensors": {family: "llama", tensors: func(all tensors) { all["lm_head.weight"] = all[embeddings] }},
		"only the head":     {family: "llama", tensors: renaming(embeddings, "lm_head.weight")},
		"no prefix":         {family: "gpt2", tensors: renaming("transformer.", "")},
		"a mask":            {family: "gpt2", tensors: func(all tensors) { all["transformer.h.0.attn.bias"], all["h.1.attn.masked_bias"] = buffer, buffer }},
		"frequencies":       {family: "llama", tensors: func(all tensors) { all["model.layers.0.self_attn.rotary_emb.inv_freq"] = buffer }},
		"a vision model": {family: "gemma3", tensors: func(all tensors) {
			renaming("model.language_model", "language_model.model")(all)
			all["vision_tower.norm.weight"] = buffer
		}},
		"nulls": {family: "llama", config: `"head_dim": null, "quantization_config": null, "sliding_window": null, "rope_interleaved": false`},
		"transformers 5": {family: "qwen3", config: `"rope_scaling": null, "rope_theta": null, "layer_types": ["full_attention", "full_attention"],
			"rope_parameters": {"rope_type": "yarn", "rope_theta": 100, "factor": 4, "original_max_position_embeddings": 16}`},
		"transformers 5's Gemma": {family: "gemma3_text", config: `"rope_scaling": null, "rope_theta": 7, "sliding_window_pattern": 1,
			"layer_types": ["sliding_attention", "full_attention"], "rope_parameters": {"sliding_attention": {"rope_type": "default", "rope_theta": 50},
			"full_attention": {"rope_type": "linear", "factor": 2, "rope_theta": 500}}`},
		"UTF-16": {family: "llama", files: func(t *testing.T, folder string) {
			write(t, folder, config, get(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(read(folder, config)+"\r\n")))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			folder, saved := modeltest.Folder(t, c.family), t.TempDir()
			want := logitsOf(t, folder)
			c.apply(t, folder)
			require.Equal(t, want, logitsOf(t, folder))
			require.NoError(t, modeltest.Load(t, folder).Save(saved))
			require.Equal(t, want, logitsOf(t, saved))
			if c.family == "gemma3" {
				require.ElementsMatch(t, slices.Collect(maps.Keys(readTensors(t, folder, weights))), slices.Collect(maps.Keys(readTensors(t, saved, weights))))
			}
		})
	}
}

func TestLoadNamesWhatItCannotFollow(t *testing.T) {
	const norm = "model.norm.weight"
	for message, c := range map[string]change{
		`config.json: model_type is "bert"; want one of gemma3,`:            {config: `"model_type": "bert"`},
		"quantization_config is set: the weights are quantised":             {config: `"quantization_config": {"bits": 4}`},
		`its rotary settings: the type is "dynamic"`:                        {config: `"rope_scaling": {"type": "dynamic", "factor": 2}`},
		"partial_rotary_factor is 0.5":                                      {config: `"partial_rotary_factor": 0.5`},
		`its rotary type is "yarn", and longrope is not supported`:          {family: "phi3", config: `"rope_scaling": {"type": "yarn"}`},
		`the activation is "relu2"`:                                         {config: `"hidden_act": "relu2"`},
		`the activation is "gelu"; for experts, want silu`:                  {family: "mixtral", config: `"hidden_act": "gelu"`},
		"num_experts_per_tok is 5; want 1 to 4":                             {family: "mixtral", config: `"num_experts_per_tok": 5`},
		"attn_logit_softcapping is set":                                     {family: "gemma3_text", config: `"attn_logit_softcapping": 50`},
		"use_bidirectional_attention is set":                                {family: "gemma3", config: `"text_config": {"use_bidirectional_attention": true}`},
		`layer_types has "linear_attention"`:                                {config: `"layer_types": ["linear_attention", "full_attention"]`},
		"num_hidden_layers is 1000000000; want 1 to 4096":                   {config: `"num_hidden_layers": 1000000000`},
		"num_attention_heads is 4, which is no multiple of":                 {config: `"num_key_value_heads": 3`},
		"hidden_size is a JSON string; want a value of type int":            {config: `"hidden_size": "32"`},
		"it is longer than the limit of 4 MiB":                              {config: `"x": "` + strings.Repeat(" ", 4<<20) + `"`},
		`it has no tensor "model.layers.2.self_attn.q_proj.weight"`:         {config: `"num_hidden_layers": 3`},
		`it has no tensor "lm_head.weight"`:                                 {config: `"tie_word_embeddings": false`},
		`no use to tensor "model.layers.1.input_layernorm.weight", nor to`:  {config: `"num_hidden_layers": 1`},
		`tensor "model.embed_tokens.weight" has shape [96 32]; want [97 32`: {config: `"vocab_size": 97`},
		`tensors "model.embed_tokens.weight" and "lm_head.weight" differ`:   {family: "mistral", config: `"tie_word_embeddings": true`},
		`it has no tensor "model.layers.0.block_sparse_moe.experts.3.w2.`: {family: "mixtral", tensors: func(all tensors) {
			delete(all, "model.layers.0.block_sparse_moe.experts.3.w2.weight")
		}},
		`tensor "model.norm.weight" has type I64`: {tensors: func(all tensors) {
			all[norm] = tensorfile.Tensor{Buffer: kernel.NewHost(kernel.Int64, 32), Sizes: []int{32}}
		}},
		"model.safetensors: it is cut short": {files: func(t *testing.T, folder string) {
			write(t, folder, weights, read(folder, weights)[:9000])
		}},
		"generation_config.json: eos_token_id": {files: func(t *testing.T, folder string) {
			write(t, folder, "generation_config.json", `{"eos_token_id": "</s>"}`)
		}},
	} {
		if c.family == "" {
			c.family = "llama"
		}
		folder := modeltest.Folder(t, c.family)
		c.apply(t, folder)
		err := errorOf(pretrained.Load(t.Context(), folder))
		require.ErrorContains(t, err, "pretrained.Load: "+folder+": ", message)
		require.ErrorContains(t, err, message)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, errorOf(pretrained.Load(ctx, modeltest.Folder(t, "llama"))), context.Canceled)
}

func TestGenerationSettings(t *testing.T) {
	folder := modeltest.Folder(t, "llama")
	require.Equal(t, pretrained.Generation{EndTokens: []int{2}}, modeltest.Load(t, folder).Generation())
	for text, want := range map[string]pretrained.Generation{
		`{"eos_token_id": [7, 9], "temperature": 0.5, "top_p": 0.9}`:                    {EndTokens: []int{7, 9, 2}},
		`{"do_sample": true, "top_p": 1.0, "repetition_penalty": 1.0}`:                  {EndTokens: []int{2}, Temperature: 1, TopK: 50},
		`{"do_sample": true, "temperature": 0.5, "top_k": 0, "top_p": 0.9, "min_p": 1}`: {EndTokens: []int{2}, Temperature: 0.5, TopP: 0.9, MinP: 1},
		`{"do_sample": true, "top_k": null, "repetition_penalty": 1.5}`:                 {EndTokens: []int{2}, Temperature: 1, RepetitionPenalty: 1.5},
	} {
		write(t, folder, "generation_config.json", text)
		require.Equal(t, want, modeltest.Load(t, folder).Generation(), text)
	}
}

func TestTrainingLeavesTheFilesAloneAndASaveHasEverything(t *testing.T) {
	folder := modeltest.Folder(t, "qwen3_moe")
	companions := []string{"tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json", "additional_chat_templates/tools.jinja"}
	for _, name := range companions {
		write(t, folder, name, `{"name": "`+name+`"}`)
	}
	file, before, model := read(folder, weights), logitsOf(t, folder), modeltest.Load(t, folder)
	losses := modeltest.Train(t, batch.Loss(t, gorgonia.NewGraph(), model), model.Params(), 0.01, 5)
	require.Less(t, losses[4], losses[0]/2)
	require.Equal(t, file, read(folder, weights))
	require.Equal(t, before, logitsOf(t, folder))

	want, parent := modeltest.Logits(t, model, batch.IDs), t.TempDir()
	fresh := filepath.Join(parent, "a", "b")
	require.NoError(t, model.Save(folder)) // over the files that it has mapped
	require.Equal(t, want, logitsOf(t, folder))
	require.NoError(t, os.RemoveAll(folder))
	require.NoError(t, model.Save(fresh))
	require.Equal(t, want, logitsOf(t, fresh))
	for _, name := range companions {
		require.Equal(t, `{"name": "`+name+`"}`, read(fresh, name))
	}
	require.Len(t, get(os.ReadDir(filepath.Join(parent, "a"))), 1)
}

func TestASaveThatFailsChangesNothing(t *testing.T) {
	model, folder := modeltest.Load(t, modeltest.Folder(t, "llama")), t.TempDir()
	write(t, folder, config, "old")
	require.NoError(t, os.Mkdir(filepath.Join(folder, weights), 0o700))
	require.ErrorContains(t, model.Save(folder), "model.safetensors is not a plain file")
	require.Equal(t, "old", read(folder, config))
	require.Len(t, get(os.ReadDir(folder)), 2)

	require.NoError(t, get(model.NewAdapter(pretrained.AdapterConfig{})).Save(folder))
	require.ErrorContains(t, model.Save(folder), "holds an adapter")
	require.ErrorContains(t, model.Save(""), "name is empty")
}

func FuzzConfig(f *testing.F) {
	folders := map[string]string{}
	for _, family := range modeltest.Families {
		folders[family] = modeltest.Folder(f, family)
		f.Add(family, modeltest.Config(family))
	}
	f.Fuzz(func(t *testing.T, family, text string) {
		if folders[family] == "" {
			return
		}
		write(t, folders[family], config, text)
		model, err := pretrained.Load(t.Context(), folders[family])
		if err != nil {
			require.ErrorContains(t, err, "pretrained.Load: ")
			return
		}
		require.Len(t, modeltest.Logits(t, model, [][]int{{1}}), modeltest.Vocabulary)
	})
}
