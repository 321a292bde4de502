package generate

import (
	"context"
	"errors"
	"math"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/ops"
)

func TestWhereTokensEnd(t *testing.T) {
	g := newGenerator(t, tinyModel(t, "llama"))
	r := sampled(1, 5, 0)
	r.Temperature = 5
	all := must(collect(t, g, r))
	require.Len(t, all, testContext-5)

	r.IgnoreEnd = false
	end := slices.Index(all, modeltest.EndToken)
	require.Greater(t, end, 3)
	require.Equal(t, all[:end], must(collect(t, g, r)))
	r.StopTokens = []int{all[3]}
	require.Equal(t, all[:slices.Index(all, all[3])], must(collect(t, g, r)))

	small := newGenerator(t, tinyModel(t, "llama"), WithCacheSize(100))
	require.Equal(t, 2*ops.PageSize, small.ContextLength())
	require.Len(t, must(collect(t, small, sampled(1, 5, 0))), 2*ops.PageSize-5)
}

func TestEachSettingReachesTheSampler(t *testing.T) {
	g := newGenerator(t, tinyModel(t, "llama"))
	with := func(change func(*Request)) []int {
		r := sampled(1, 5, 40)
		change(&r)
		return must(collect(t, g, r))
	}
	greedy, drawn := with(func(r *Request) { r.Temperature = 0 }), with(func(*Request) {})
	require.NotEqual(t, greedy, drawn)
	require.Equal(t, drawn, with(func(*Request) {}))
	require.NotEqual(t, drawn, with(func(r *Request) { r.Seed++ }))
	require.Equal(t, greedy, with(func(r *Request) { r.TopK = 1 }))
	require.Equal(t, greedy, with(func(r *Request) { r.TopP = 1e-9 }))
	require.Equal(t, greedy, with(func(r *Request) { r.MinP = 1 }))

	penalised := with(func(r *Request) { r.Temperature, r.RepetitionPenalty, r.MaxTokens = 0, 1e6, 12 })
	require.NotEqual(t, greedy[:12], penalised)
	for i, token := range penalised {
		require.NotContains(t, slices.Concat(sampled(1, 5, 0).Prompt, penalised[:i]), token)
	}
}

func TestBadRequestsFailAlone(t *testing.T) {
	model := tinyModel(t, "llama")
	g, one := newGenerator(t, model, WithContextLength(100), WithCacheSize(64)), []int{1}
	for message, r := range map[string]Request{
		"the prompt is empty":                              {},
		"Prompt[1] is 96, outside the vocabulary, [0, 96)": {Prompt: []int{1, 96}},
		"StopTokens[0] is -1":                              {Prompt: one, StopTokens: []int{-1}},
		"MaxTokens is -1":                                  {Prompt: one, MaxTokens: -1},
		"a prompt of 100 tokens and 1 more do not fit the context of 100":  {Prompt: make([]int, 100)},
		"a prompt of 1 tokens and 9223372036854775807 more":                {Prompt: one, MaxTokens: math.MaxInt},
		"a prompt of 1 tokens and 64 more do not fit the whole cache of 6": {Prompt: one, MaxTokens: 64},
		"Temperature is NaN":           {Prompt: one, Temperature: math.NaN()},
		"TopP is 2":                    {Prompt: one, TopP: 2},
		"the request has Stop strings": {Prompt: one, Stop: []string{"."}},
		"the adapter is empty":         {Prompt: one, Adapter: new(pretrained.Adapter)},
		"the adapter is for another model: this one has no model.layers.0": {Prompt: one, Adapter: trainedAdapter(tinyModel(t, "mistral"), 1)},
	} {
		tokens, err := collect(t, g, r)
		require.ErrorContains(t, err, "generate.Tokens: "+message)
		require.Empty(t, tokens)
	}
	require.Len(t, must(collect(t, g, sampled(1, 1, 63))), 63)

	for message, option := range map[string]Option{
		"the context length is 401; the model's is at most 400": WithContextLength(401), "the batch size is 0": WithBatchSize(0),
		"the cache size is -1": WithCacheSize(-1), "the cache's type is int": WithCacheDtype(tensor.Int),
		"the cache's type is float64": WithCacheDtype(tensor.Float64), "the tokenizer is nil": WithTokenizer(nil),
	} {
		_, err := New(model, option)
		require.ErrorContains(t, err, "generate.New: "+message)
	}
	for _, none := range []*pretrained.Model{nil, {}} {
		_, err := New(none)
		require.ErrorContains(t, err, "the model is nil or empty")
	}
	_, err := collect(t, nil, Request{Prompt: one})
	require.ErrorContains(t, err, "the generator is nil")
}

// The test takes the steps itself, so a request cannot finish before its reader acts.
func TestALeavingReaderFreesItsPagesBeforeTheNextStep(t *testing.T) {
	for _, cancels := range []bool{false, true} {
		g := newGenerator(t, tinyModel(t, "llama"))
		g.busy = true
		ctx, cancel := context.WithCancel(t.Context())
		var reader sync.WaitGroup
		reader.Go(func() {
			for _, err := range g.Tokens(ctx, sampled(1, 70, 0)) {
				if !cancels {
					break
				}
				if ctx.Err() != nil {
					assert.ErrorIs(t, err, context.Canceled)
				}
				cancel()
			}
		})
		require.Eventually(t, func() bool { g.mu.Lock(); defer g.mu.Unlock(); return len(g.arrived) > 0 }, time.Minute, time.Millisecond)
		for g.takeArrivals() && g.scheduler.pool.serials == 0 {
			g.scheduler.step()
		}
		for g.scheduler.running[0].pending() > 1 {
			g.scheduler.step()
		}
		reader.Wait()
		require.False(t, g.takeArrivals())
		requireIdle(t, g)
		cancel()
	}
}

func TestASlowReaderHoldsUpNoOne(t *testing.T) {
	g := newGenerator(t, tinyModel(t, "llama"), WithBatchSize(1), WithCacheSize(ops.PageSize))
	var slow, nested []int
	for token, err := range g.Tokens(t.Context(), sampled(1, 3, 60)) {
		require.NoError(t, err)
		if slow == nil {
			nested = must(collect(t, g, sampled(1, 3, 60)))
		}
		slow = append(slow, token)
	}
	require.Equal(t, nested, slow)
}

func TestCloseEndsEveryRequest(t *testing.T) {
	g := newGenerator(t, tinyModel(t, "llama"), WithBatchSize(1))
	running, waiting := enqueue(g, sampled(1, 3, 0)), enqueue(g, sampled(2, 3, 0))
	takeStep(g)
	g.closed = true
	g.serving.Go(g.serve)
	require.NoError(t, g.Close())
	require.ErrorIs(t, running.unread[1].err, ErrClosed)
	require.ErrorIs(t, waiting.unread[0].err, ErrClosed)
	_, err := collect(t, g, sampled(1, 3, 0))
	require.ErrorIs(t, err, ErrClosed)
}

func TestManyMixedRequestsInFlatMemory(t *testing.T) {
	const clients, kinds = 24, 40
	total := 10000
	if testing.Short() {
		total = 1000
	}
	model := modelOf(t, `{"model_type": "llama", "vocab_size": 96, "max_position_embeddings": 128, "hidden_size": 16, "intermediate_size": 16,
		"num_hidden_layers": 1, "num_attention_heads": 1, "eos_token_id": 2}`)
	adapters := []*pretrained.Adapter{nil, nil, trainedAdapter(model, 1, "q_proj"), trainedAdapter(model, 4), trainedAdapter(model, 9, "down_proj")}
	g, alone := newGenerator(t, model, WithBatchSize(8), WithCacheSize(9*ops.PageSize)), newGenerator(t, model)
	requests, want := make([]Request, kinds), make([][]int, kinds)
	for i := range requests {
		requests[i] = sampled(i, []int{1, 3, 9, 62}[i%4], 1+i%7)
		requests[i].Adapter, requests[i].TopK, requests[i].IgnoreEnd = adapters[i%len(adapters)], i%3*10, false
		want[i] = must(collect(t, alone, requests[i]))
	}
	serve := func(i int) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		r, got := requests[i*7%kinds], []int(nil)
		r.TopP = []float64{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, -1}[i%11]
		for token, err := range g.Tokens(ctx, r) {
			if err != nil {
				assert.True(t, r.TopP < 0 || ctx.Err() != nil, err)
				return
			}
			got = append(got, token)
			if i%13 == 0 {
				cancel()
			} else if i%17 == 0 {
				return
			}
		}
		assert.Equal(t, want[i*7%kinds], got)
	}
	var next atomic.Int64
	heapAfter := func(end int) uint64 {
		var group sync.WaitGroup
		for range clients {
			group.Go(func() {
				for i := int(next.Add(1)); i < end; i = int(next.Add(1)) {
					serve(i)
				}
			})
		}
		group.Wait()
		requireIdle(t, g)
		// Which sizes have been built depends on chance.
		require.NoError(t, errors.Join(g.scheduler.runner.dropBodies(func(*body) bool { return true }), g.scheduler.runner.dropHeads()))
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return stats.HeapAlloc
	}
	early := heapAfter(total / 5)
	require.Less(t, heapAfter(total), early+512<<10)
}
