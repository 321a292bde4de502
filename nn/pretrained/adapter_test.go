package pretrained_test

import (
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/nn/pretrained"
)

const (
	adapterConfig  = "adapter_config.json"
	adapterWeights = "adapter_model.safetensors"
)

func TestAnAdapterIsSavedLoadedAndMerged(t *testing.T) {
	onEachFamily(t, func(t *testing.T, folder string) {
		model, saved := modeltest.Load(t, folder), t.TempDir()
		plain := modeltest.Logits(t, model, batch.IDs)
		require.Equal(t, plain, modeltest.Logits(t, model, batch.IDs, pretrained.WithAdapter(get(model.NewAdapter(pretrained.AdapterConfig{})))))

		adapter := trainedAdapter(t, model, pretrained.AdapterConfig{Rank: 3, Alpha: 5})
		want := modeltest.Logits(t, model, batch.IDs, pretrained.WithAdapter(adapter))
		require.Greater(t, modeltest.Distance(plain, want), 0.01)
		require.Equal(t, plain, modeltest.Logits(t, model, batch.IDs), "the model is frozen")
		require.NoError(t, adapter.Save(saved))

		other := modeltest.Load(t, folder)
		require.Equal(t, want, modeltest.Logits(t, other, batch.IDs, pretrained.WithAdapter(get(other.LoadAdapter(t.Context(), saved)))))
		require.NoError(t, other.Merge(adapter))
		modeltest.Near(t, want, modeltest.Logits(t, other, batch.IDs), 1e-5, "the merged model")
		require.Equal(t, plain, modeltest.Logits(t, model, batch.IDs), "a merge into a copy leaves the first alone")
	})
}

func savedAdapter(t testing.TB, model *pretrained.Model) string {
	t.Helper()
	folder := t.TempDir()
	require.NoError(t, get(model.NewAdapter(pretrained.AdapterConfig{Rank: 4, Targets: []string{"q_proj", "layers.1.mlp.up_proj"}})).Save(folder))
	return folder
}

func TestPeftsWaysToChooseModulesAndScales(t *testing.T) {
	model := modeltest.Load(t, modeltest.Folder(t, "llama"))
	modules := []string{"model.layers.0.self_attn.q_proj", "model.layers.1.mlp.up_proj", "model.layers.1.self_attn.q_proj"}
	for fields, scales := range map[string][]float64{
		`"lora_alpha": 2, "use_dora": false, "modules_to_save": null, "loftq_config": {}, "new_option": []`: {0.5, 0.5, 0.5},
		`"target_modules": ["up_proj", "q_proj", "absent"], "exclude_modules": ".*0\\.mlp.*"`:               {1, 1, 1},
		`"target_modules": "(?!.*0\\.mlp).*\\.(q|up)_proj", "use_rslora": true`:                             {2, 2, 2},
		`"r": 8, "rank_pattern": {"q_proj": 4, "up_proj": 4}, "alpha_pattern": {"1.self_attn.q_proj": 12}`:  {1, 1, 3},
	} {
		folder := savedAdapter(t, model)
		configure(t, folder, adapterConfig, fields)
		layers := get(model.LoadAdapter(t.Context(), folder)).Layers()
		require.Equal(t, modules, slices.Sorted(maps.Keys(layers)))
		for i, name := range modules {
			require.Equal(t, scales[i], layers[name].Scale, fields)
		}
	}
}

func TestAdaptersNameWhatTheyCannotFollow(t *testing.T) {
	model := modeltest.Load(t, modeltest.Folder(t, "llama"))
	for message, fields := range map[string]string{
		"adapter_config.json: use_dora is set":                   `"use_dora": true`,
		"modules_to_save is set":                                 `"modules_to_save": ["lm_head"]`,
		"target_parameters is set":                               `"target_parameters": ["experts.down_proj"]`,
		"next_years_option is set":                               `"next_years_option": 3`,
		`peft_type is "IA3"`:                                     `"peft_type": "IA3"`,
		`task_type is "SEQ_CLS"`:                                 `"task_type": "SEQ_CLS"`,
		`bias is "all"`:                                          `"bias": "all"`,
		`init_lora_weights is "pissa"`:                           `"init_lora_weights": "pissa"`,
		"the rank is 0":                                          `"r": 0`,
		"q_proj.lora_A.weight\" has shape [4 32]; want [5 32]":   `"r": 5`,
		"alpha_pattern gives model.layers.0.self_attn.q_proj":    `"alpha_pattern": {"q_proj": 1, "self_attn.q_proj": 2}`,
		`no tensor "base_model.model.model.layers.0.self_attn.k`: `"target_modules": "all-linear"`,
		`no use to tensor "base_model.model.model.layers.0.self`: `"target_modules": ["q_proj", "up_proj"], "layers_to_transform": 1`,
		"parsing regexp":                                         `"target_modules": "("`,
	} {
		folder := savedAdapter(t, model)
		configure(t, folder, adapterConfig, fields)
		require.ErrorContains(t, errorOf(model.LoadAdapter(t.Context(), folder)), message)
	}
	folder := savedAdapter(t, model)
	editTensors(t, folder, adapterWeights, func(all tensors) {
		all["base_model.model.lm_head.lora_A.weight"] = all["base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"]
	})
	experts := modeltest.Load(t, modeltest.Folder(t, "mixtral"))
	for message, err := range map[string]error{
		"it adapts embeddings, the output layer, routers or experts":                       errorOf(model.LoadAdapter(t.Context(), folder)),
		`target "w1" is none of the model's projections, which are q_proj, k_proj, v_proj`: errorOf(experts.NewAdapter(pretrained.AdapterConfig{Targets: []string{"w1"}})),
		"pretrained.Model.NewAdapter: the rank is -1":                                      errorOf(model.NewAdapter(pretrained.AdapterConfig{Rank: -1})),
		"pretrained.Model.NewAdapter: the dropout is 1":                                    errorOf(model.NewAdapter(pretrained.AdapterConfig{Dropout: 1})),
		"pretrained.Model.Merge: the adapter is nil":                                       model.Merge(nil),
		"q_proj maps 32 to 32, and this one's 32 to 48":                                    modeltest.Load(t, modeltest.Folder(t, "mistral")).Merge(get(model.NewAdapter(pretrained.AdapterConfig{Targets: []string{"q_proj"}}))),
	} {
		require.ErrorContains(t, err, message)
	}
}

func FuzzAdapterConfig(f *testing.F) {
	model := modeltest.Load(f, modeltest.Folder(f, "llama"))
	folder := savedAdapter(f, model)
	f.Add(read(folder, adapterConfig))
	f.Add(`{"peft_type": "LORA", "r": 4, "target_modules": "(.*q|.*1.mlp.up)_proj", "rank_pattern": {"x": 1}, "layers_to_transform": [0]}`)
	f.Fuzz(func(t *testing.T, text string) {
		write(t, folder, adapterConfig, text)
		adapter, err := model.LoadAdapter(t.Context(), folder)
		if err != nil {
			require.ErrorContains(t, err, "pretrained.Model.LoadAdapter: ")
			return
		}
		require.Len(t, adapter.Layers(), 3)
	})
}
