package generate

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

func sampled(seed, prompt, tokens int) Request {
	return Request{Prompt: randomIDs(seeded(seed), prompt), MaxTokens: tokens, Temperature: 1, Seed: uint64(seed), IgnoreEnd: true}
}

// requireAsAlone compares a sequence's tokens, and their log-probabilities, with those from a new generator.
func requireAsAlone(t *testing.T, g *Generator, s *sequence) {
	t.Helper()
	want := together(t, newGenerator(t, g.scheduler.runner.model), s.Request)[0]
	require.Equal(t, want.tokens, s.tokens)
	for i, e := range s.unread {
		require.Equal(t, want.unread[i].logProb, e.logProb, "token %d", i)
	}
}

func TestAFullCacheMakesRequestsWaitInOrder(t *testing.T) {
	g := newGenerator(t, tinyModel(t, "llama"), WithCacheSize(4*ops.PageSize))
	first, large, small := enqueue(g, sampled(1, 100, 5)), enqueue(g, sampled(2, 150, 5)), enqueue(g, sampled(3, 2, 5))
	for !first.ended.Load() {
		require.False(t, large.started || small.started, "the small one would fit, but it came later")
		takeStep(g)
	}
	takeStep(g)
	require.True(t, large.started && small.started)
	g.serve()
	requireIdle(t, g)
	requireAsAlone(t, g, large)
}

func TestASequenceThatGivesUpItsPagesLosesNothing(t *testing.T) {
	model := tinyModel(t, "qwen2")
	g := newGenerator(t, model, WithCacheSize(5*ops.PageSize))
	all := []*sequence{enqueue(g, sampled(1, 3, 250)), enqueue(g, sampled(2, 30, 200)), enqueue(g, sampled(3, 5, 150))}
	preempted := false
	for g.takeArrivals() {
		g.scheduler.step()
		preempted = preempted || slices.ContainsFunc(g.scheduler.waiting, func(s *sequence) bool { return s.started })
	}
	require.True(t, preempted)
	requireIdle(t, g)
	for _, s := range all {
		require.Zero(t, s.reused)
		requireAsAlone(t, g, s)
	}
}

func TestALongPromptStallsNoOne(t *testing.T) {
	g := newGenerator(t, tinyModel(t, "llama"))
	decoding := enqueue(g, sampled(1, 2, 50))
	takeStep(g)
	long, short := enqueue(g, sampled(2, 390, 1)), enqueue(g, sampled(3, 10, 1))
	for steps := 1; !long.ended.Load(); steps++ {
		before := long.cached
		takeStep(g)
		require.Len(t, decoding.unread, 1+steps)
		require.True(t, short.ended.Load())
		require.InDelta(t, pieceAmongOthers, long.cached-before, pieceAmongOthers-1)
	}
	requireAsAlone(t, g, long)
}

func TestPrefixesAreReused(t *testing.T) {
	model := tinyModel(t, "llama")
	g, a := newGenerator(t, model), trainedAdapter(model, 4)
	reused := func(r Request) int {
		s := together(t, g, r)[0]
		requireAsAlone(t, g, s)
		return s.reused
	}
	r := sampled(1, 20, 10)
	for range 4 { // a chat, which goes on across two boundaries of pages
		said := together(t, g, r)[0].tokens
		r.Prompt = slices.Concat(said, randomIDs(seeded(len(said)), 30))
		next := together(t, g, r)[0]
		require.Equal(t, len(said)-1, next.reused)
		requireAsAlone(t, g, next)
	}
	r.Prompt = slices.Concat(r.Prompt[:70], randomIDs(seeded(9), 90))
	require.Equal(t, 64, reused(r), "a full page is shared only whole")
	r.Prompt = r.Prompt[:128]
	require.Equal(t, 64, reused(r), "the last token is read again")

	r.Adapter = a
	require.Zero(t, reused(r), "an adapter changes the keys")
	require.Equal(t, 64, reused(r))
	must(weightsOf(&nn.Linear{Weight: a.Params().All()[1]})).SetFloat(0, 3)
	require.Zero(t, reused(r), "and so does training it")
}

func TestAPageIsNotFoundBehindAnotherPrefix(t *testing.T) {
	g := newGenerator(t, tinyModel(t, "llama"), WithCacheSize(6*ops.PageSize))
	blocks, random := [][]int{randomIDs(seeded(1), 64), randomIDs(seeded(2), 64), randomIDs(seeded(3), 64)}, seeded(4)
	reused := 0
	for range 8 {
		requests := []Request{sampled(1, 0, 2), sampled(2, 0, 2), sampled(3, 0, 2)}
		for i := range requests {
			prompt := slices.Concat(blocks[random.IntN(2)], blocks[random.IntN(3)], blocks[random.IntN(3)])
			requests[i].Prompt = prompt[:60+random.IntN(132)]
		}
		for _, s := range together(t, g, requests...) {
			requireAsAlone(t, g, s)
			reused += s.reused
		}
	}
	require.Greater(t, reused, 10*ops.PageSize)
}

func TestAdaptersComeAndGoWhileOthersRun(t *testing.T) {
	model := tinyModel(t, "llama")
	g := newGenerator(t, model)
	var all []*sequence
	for i, targets := range [][]string{{"q_proj"}, {"v_proj", "layers.1.mlp.down_proj"}, nil, {"o_proj"}, {"up_proj"}, {"k_proj"}} {
		r := sampled(i, 4, []int{14, 3}[i%2])
		r.Adapter = trainedAdapter(model, []int{2, 8, 20, 1, 9, 33}[i], targets...)
		all = append(all, enqueue(g, r))
		takeStep(g)
		takeStep(g)
	}
	g.serve()
	for _, s := range all {
		requireAsAlone(t, g, s)
	}
	require.Len(t, g.scheduler.runner.adapters.slots, 5, "a slot is used again")
}

func TestNaNFailsItsRequestAloneAndSpoilsNoPage(t *testing.T) {
	model := tinyModel(t, "llama")
	g, broken := newGenerator(t, model, WithCacheSize(3*ops.PageSize)), sampled(1, 120, 5)
	broken.Adapter = trainedAdapter(model, 2)
	must(weightsOf(&nn.Linear{Weight: broken.Adapter.Params().All()[0]})).SetFloat(0, math.NaN())
	failed, beside, later := enqueue(g, broken), enqueue(g, sampled(2, 5, 5)), enqueue(g, sampled(3, 130, 5))
	g.serve()
	require.Len(t, failed.unread, 1)
	require.ErrorContains(t, failed.unread[0].err, "the logits are not finite")
	requireAsAlone(t, g, beside)
	requireAsAlone(t, g, later)
}

func TestEveryStepHasRoomForItsDecodersAndSomeOfAPrompt(t *testing.T) {
	for decoding := range 70 {
		for prompted := 2; prompted < 300; prompted++ {
			rows := rowsFor(decoding, prompted)
			_, size := graphSizes(rows)
			require.True(t, rows > decoding && rows == size && rows <= pieceAlone, "%d rows for %d and %d", rows, decoding, prompted)
		}
	}
}
