package parity

import (
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/nn/tokenizer"
)

// modelJob is one for models.py.
type modelJob struct {
	name           string
	Model, Adapter string
	modeltest.Batch
	Details bool // whether the result has logits and gradients
	Steps   int
	Rate    float64

	Create     bool // whether Python writes the folders
	ShardBytes int
	Stacked    bool // whether it saves experts as transformers 5 holds them
	LoRA       map[string]any
}

type modelResult struct {
	Losses, Logits []float64
	Gradients      map[string][]float64
}

// inMemory turns the names of files into those that transformers gives its parameters.
var inMemory = strings.NewReplacer("block_sparse_moe", "mlp", "language_model.model", "model.language_model")

func compareModels(t *testing.T, jobs []modelJob) {
	for i, want := range askPython[[]modelResult](t, "models.py", jobs) {
		job := jobs[i]
		t.Run(job.name, func(t *testing.T) {
			model := modeltest.Load(t, job.Model)
			params, with := model.Params(), pretrained.WithAdapter(nil)
			if job.Adapter != "" {
				adapter, err := model.LoadAdapter(t.Context(), job.Adapter)
				require.NoError(t, err)
				params, with = adapter.Params(), pretrained.WithAdapter(adapter)
			}
			modeltest.Near(t, want.Logits, modeltest.Logits(t, model, job.IDs, with), 1e-4, "logits")
			loss, gradients := modeltest.Gradients(t, job.Loss(t, gorgonia.NewGraph(), model, with), params)
			require.InEpsilon(t, want.Losses[0], loss, 1e-5)
			require.Len(t, gradients, len(want.Gradients))
			for name, gradient := range gradients {
				modeltest.Near(t, want.Gradients[inMemory.Replace(name)], gradient, 1e-4, name)
			}
		})
	}
}

func TestModelsAndAdaptersFromPythonGiveItsLogitsAndGradients(t *testing.T) {
	needPython(t)
	var jobs []modelJob
	add := func(name, config string, job modelJob) {
		job.name, job.Model, job.Batch, job.Details, job.Create = name, t.TempDir(), modeltest.RandomBatch(2, 40), true, true
		if job.LoRA != nil {
			job.Adapter = t.TempDir()
		}
		require.NoError(t, os.WriteFile(filepath.Join(job.Model, "config.json"), []byte(config), 0o600))
		jobs = append(jobs, job)
	}
	for _, family := range modeltest.Families {
		lora := map[string]any{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"}
		if family == "mixtral" || family == "qwen3_moe" {
			lora["target_modules"] = []string{"q_proj", "o_proj"}
		}
		add(family, modeltest.Config(family), modelJob{ShardBytes: 20_000})
		add(family+" with an adapter", modeltest.Config(family), modelJob{LoRA: lora, Stacked: true})
	}
	llama := modeltest.Config("llama")
	add("biases and GELU", strings.Replace(llama, "{", `{"attention_bias": true, "mlp_bias": true, "hidden_act": "gelu", `, 1), modelJob{})
	add("ranks of their own", llama, modelJob{LoRA: map[string]any{
		"r": 4, "use_rslora": true, "target_modules": `(?!.*1\.mlp).*_proj`, "exclude_modules": []string{"k_proj"},
		"rank_pattern": map[string]int{"v_proj": 2}, "alpha_pattern": map[string]int{"layers.0.mlp.up_proj": 30},
	}})
	add("one layer", llama, modelJob{LoRA: map[string]any{"target_modules": []string{"q_proj"}, "layers_to_transform": 1}})
	compareModels(t, jobs)
}

func TestModelsAndAdaptersThatWeSaveOpenInPython(t *testing.T) {
	needPython(t)
	batch := modeltest.RandomBatch(2, 40)
	var jobs []modelJob
	for _, family := range modeltest.Families {
		plain := modelJob{name: family, Model: modeltest.Folder(t, family), Batch: batch, Details: true}
		adapted, merged := plain, plain
		adapted.name, adapted.Adapter = family+" with an adapter", t.TempDir()
		merged.name, merged.Model = family+" merged", t.TempDir()

		model := modeltest.Load(t, plain.Model)
		adapter, err := model.NewAdapter(pretrained.AdapterConfig{Rank: 3, Alpha: 7})
		require.NoError(t, err)
		modeltest.Train(t, batch.Loss(t, gorgonia.NewGraph(), model, pretrained.WithAdapter(adapter)), adapter.Params(), 0.01, 2)
		require.NoError(t, adapter.Save(adapted.Adapter))
		require.NoError(t, model.Merge(adapter))
		require.NoError(t, model.Save(merged.Model))
		jobs = append(jobs, plain, adapted, merged)
	}
	compareModels(t, jobs)
}

func TestRealModelsTrackTransformersAndPeft(t *testing.T) {
	needPython(t)
	text, err := os.ReadFile("../docs/gorgonia.md")
	require.NoError(t, err)
	var jobs []modelJob
	var names []string
	adapters := map[*pretrained.Model]*pretrained.Adapter{}
	var models []*pretrained.Model
	for name, folder := range needRealModels(t) {
		names = append(names, name)
		tokens, err := tokenizer.Load(t.Context(), folder)
		require.NoError(t, err)
		ids, err := tokens.Encode(string(text))
		require.NoError(t, err)
		first := func(n int) modeltest.Batch {
			return modeltest.Batch{IDs: [][]int{ids[:n]}, Targets: [][]int{ids[1 : n+1]}}
		}

		model := modeltest.Load(t, folder)
		adapters[model], err = model.NewAdapter(pretrained.AdapterConfig{Rank: 16, Alpha: 32})
		require.NoError(t, err)
		training := modelJob{Model: folder, Adapter: t.TempDir(), Batch: first(64), Steps: 20, Rate: 2e-4}
		require.NoError(t, adapters[model].Save(training.Adapter))
		jobs, models = append(jobs, modelJob{Model: folder, Batch: first(512)}, training), append(models, model)
	}
	results, wide := askPython[[]modelResult](t, "models.py", jobs), pretrained.WithComputeDtype(tensor.Float32)
	for i, model := range models {
		loss := modeltest.Evaluate(t, jobs[2*i].Loss(t, gorgonia.NewGraph(), model, wide))[0]
		require.InEpsilon(t, math.Exp(results[2*i].Losses[0]), math.Exp(loss), 1e-4, "the perplexity of %s", names[i])

		job, want, adapter := jobs[2*i+1], results[2*i+1].Losses, adapters[model]
		losses := modeltest.Train(t, job.Loss(t, gorgonia.NewGraph(), model, wide, pretrained.WithAdapter(adapter)), adapter.Params(), job.Rate, job.Steps)
		require.Less(t, want[len(want)-1], 0.8*want[0], "the steps must matter")
		require.InDeltaSlice(t, want, losses, 1e-3, names[i])
		t.Logf("%s: perplexity %.5f against %.5f; losses off by %.1e of the first", names[i], math.Exp(loss), math.Exp(results[2*i].Losses[0]), modeltest.Distance(want, losses))
	}
}
