package parity

import (
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/nn/generate"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/nn/tokenizer"
)

// generateJob is one for generate.py. A Penalty keeps a greedy model from repeating one token, which would prove little.
type generateJob struct {
	modelJob
	Prompt  []int
	Tokens  int
	Penalty float64
}

func compareGreedyTokens(t *testing.T, jobs []generateJob) {
	for i, want := range askPython[[][]int](t, "generate.py", jobs) {
		job := jobs[i]
		t.Run(job.name, func(t *testing.T) {
			model := modeltest.Load(t, job.Model)
			r := generate.Request{Prompt: job.Prompt, MaxTokens: job.Tokens, RepetitionPenalty: job.Penalty, IgnoreEnd: true}
			g, err := generate.New(model)
			require.NoError(t, err)
			defer func() { require.NoError(t, g.Close()) }()
			if job.Adapter != "" {
				r.Adapter, err = model.LoadAdapter(t.Context(), job.Adapter)
				require.NoError(t, err)
			}
			var got []int
			for token, err := range g.Tokens(t.Context(), r) {
				require.NoError(t, err)
				got = append(got, token)
			}
			require.Equal(t, want, got)
			if job.Penalty > 0 {
				require.Greater(t, len(slices.Compact(slices.Sorted(slices.Values(got)))), 10, "distinct tokens")
			}
		})
	}
}

// The tokens cross two boundaries of pages, and go far beyond the windows.
func TestGreedyTokensAreThoseOfTransformers(t *testing.T) {
	needPython(t)
	var jobs []generateJob
	for _, family := range modeltest.Families {
		plain := generateJob{modelJob: modelJob{name: family, Model: t.TempDir()}, Prompt: modeltest.RandomBatch(1, 60).IDs[0], Tokens: 75}
		require.NoError(t, os.WriteFile(filepath.Join(plain.Model, "config.json"), []byte(modeltest.WithContext(family, 200)), 0o600))
		adapted := plain
		adapted.name, adapted.Adapter, adapted.Create, adapted.Penalty = family+" with an adapter", t.TempDir(), true, 5
		adapted.LoRA = map[string]any{"r": 3, "lora_alpha": 5, "target_modules": `(?!.*vision).*\.(q_proj|v_proj|qkv_proj|o_proj|c_attn|c_proj)`}
		jobs = append(jobs, adapted, plain)
	}
	compareGreedyTokens(t, jobs)
}

func TestGreedyTokensOfRealModelsAreThoseOfTransformers(t *testing.T) {
	var jobs []generateJob
	for name, folder := range needRealModels(t) {
		words, err := tokenizer.Load(t.Context(), folder)
		require.NoError(t, err)
		prompt, err := words.Encode(strings.Repeat("The rays of light bend as they pass from air into glass. ", 3) + "This is because")
		require.NoError(t, err)
		plain := generateJob{modelJob: modelJob{name: name, Model: folder}, Prompt: prompt, Tokens: 40}
		adapted := plain
		adapted.name, adapted.Adapter, adapted.Penalty = name+" with an adapter", t.TempDir(), 1.3

		adapter, err := modeltest.Load(t, folder).NewAdapter(pretrained.AdapterConfig{Rank: 4})
		require.NoError(t, err)
		random, layers := rand.New(rand.NewPCG(1, 2)), adapter.Layers()
		for _, layer := range slices.Sorted(maps.Keys(layers)) {
			up := layers[layer].Up.Weight.Value().Float32s()
			for i := range up {
				up[i] = float32(random.NormFloat64() / 20)
			}
		}
		require.NoError(t, adapter.Save(adapted.Adapter))
		jobs = append(jobs, plain, adapted)
	}
	compareGreedyTokens(t, jobs)
}
