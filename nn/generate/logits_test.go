package generate

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/ops/half"
)

func TestCachedLogitsAreThoseOfAWholePass(t *testing.T) {
	for _, family := range modeltest.Families {
		t.Run(family, func(t *testing.T) {
			model := tinyModel(t, family)
			for _, a := range []*pretrained.Adapter{nil, trainedAdapter(model, 3)} {
				r := Request{Prompt: randomIDs(seeded(1), 120), MaxTokens: 12, Adapter: a, Temperature: 1, IgnoreEnd: true}
				done, got := logitsDuring(t, newGenerator(t, model), r)
				want := wholePass(model, a, done[0].tokens)[len(r.Prompt)-1:]
				require.Len(t, got, r.MaxTokens)
				for i, row := range got {
					require.InDeltaSlice(t, want[i], row, 2e-5*float64(slices.Max(want[i])-slices.Min(want[i])), "token %d", i)
					total := 0.0
					for _, logit := range want[i] {
						total += math.Exp(float64(logit))
					}
					drawn := done[0].unread[i]
					require.InDelta(t, float64(want[i][drawn.token])-math.Log(total), drawn.logProb, 1e-4)
				}
			}
		})
	}
}

func TestOtherTypesFollowFloat32(t *testing.T) {
	logProbs := func(model *pretrained.Model, opts ...Option) (all []float64) {
		r := Request{Prompt: randomIDs(seeded(2), 70), MaxTokens: 3, Adapter: trainedAdapter(model, 2), IgnoreEnd: true}
		for _, e := range together(t, newGenerator(t, model, opts...), r)[0].unread {
			all = append(all, e.logProb)
		}
		return all
	}
	want := logProbs(tinyModel(t, "llama"))
	require.InDeltaSlice(t, want, logProbs(tinyModel(t, "llama", pretrained.WithDtype(tensor.Float64))), 1e-4)
	rounded := logProbs(tinyModel(t, "llama"), WithCacheDtype(half.Float16))
	require.InDeltaSlice(t, want, rounded, 1e-2)
	require.NotEqual(t, want, rounded)
}

// requireSameInAnyBatch puts one request among others of many lengths and adapters, and compares its logits with those that it has alone.
func requireSameInAnyBatch(t *testing.T, model *pretrained.Model, batches ...int) {
	t.Helper()
	adapters := []*pretrained.Adapter{nil, trainedAdapter(model, 3), trainedAdapter(model, 8), trainedAdapter(model, 21)}
	for _, a := range adapters[:2] {
		own := Request{Prompt: randomIDs(seeded(3), 61), MaxTokens: 5, Adapter: a, Temperature: 1, Seed: 7, IgnoreEnd: true}
		alone, want := logitsDuring(t, newGenerator(t, model), own)
		g := newGenerator(t, model, WithBatchSize(64))
		for _, batch := range batches {
			r := seeded(batch)
			runtime.GOMAXPROCS(1 + batch%3)
			requests := make([]Request, batch)
			for i := range requests {
				requests[i] = Request{Prompt: randomIDs(r, 1+r.IntN(3)), MaxTokens: 12, Adapter: adapters[r.IntN(len(adapters))], IgnoreEnd: true}
			}
			at := r.IntN(batch)
			requests[at] = own
			done, got := logitsDuring(t, g, requests...)
			for i, row := range want {
				require.True(t, slices.ContainsFunc(got, func(other []float32) bool { return slices.Equal(row, other) }),
					"token %d in a batch of %d, with an adapter: %v", i, batch, a != nil)
			}
			require.Equal(t, alone[0].unread, done[at].unread)
			g.scheduler.pool = newPool(pagesFor(g.cacheSize)) // so that the prompt is read again, in other pieces
		}
	}
}

// awkward has sizes that leave remainders, and sums long enough to be cut.
const awkward = `{"model_type": "llama", "vocab_size": 131, "max_position_embeddings": 400, "hidden_size": 108, "intermediate_size": 601,
	"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 1, "attention_bias": true}`

func TestLogitsHaveTheSameBitsInAnyBatch(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, family := range modeltest.Families {
		t.Run(family, func(t *testing.T) { requireSameInAnyBatch(t, tinyModel(t, family), 2, 19) })
	}
	t.Run("every size", func(t *testing.T) {
		var batches []int
		for batch := range 64 {
			batches = append(batches, 1+batch)
		}
		requireSameInAnyBatch(t, tinyModel(t, "llama"), batches...)
	})
	instructionSets := simd.Available()
	if testGPU != nil {
		instructionSets = instructionSets[:1]
	}
	for _, isa := range instructionSets {
		for _, dt := range []tensor.Dtype{tensor.Float32, half.BFloat16} {
			t.Run(fmt.Sprint(isa.Name, " ", dt), func(t *testing.T) {
				defer cpu.Force(isa)()
				requireSameInAnyBatch(t, modelOf(t, awkward, pretrained.WithDtype(dt)), 3, 20)
			})
		}
	}
}
