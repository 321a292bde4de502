package generate

import (
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/ops"
)

const testContext = 400

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func modelOf(t *testing.T, config string, opts ...pretrained.Option) *pretrained.Model {
	t.Helper()
	folder := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(folder, "config.json"), []byte(config), 0o600))
	return must(pretrained.Load(t.Context(), folder, append(opts, pretrained.WithRandomWeights(1))...))
}

// tinyModel has a context of several pages.
func tinyModel(t *testing.T, family string, opts ...pretrained.Option) *pretrained.Model {
	t.Helper()
	return modelOf(t, modeltest.WithContext(family, testContext), opts...)
}

func newGenerator(t *testing.T, model *pretrained.Model, opts ...Option) *Generator {
	t.Helper()
	if testGPU != nil {
		opts = append(opts, WithDevice(testDevice))
	}
	g := must(New(model, opts...))
	t.Cleanup(func() { require.NoError(t, g.Close()) })
	return g
}

func seeded(seed int) *rand.Rand { return rand.New(rand.NewPCG(uint64(seed), 1)) }

func randomIDs(r *rand.Rand, n int) []int {
	ids := make([]int, n)
	for i := range ids {
		ids[i] = r.IntN(modeltest.Vocabulary)
	}
	return ids
}

// trainedAdapter changes the model, as a new one does not.
func trainedAdapter(model *pretrained.Model, rank int, targets ...string) *pretrained.Adapter {
	a, r := must(model.NewAdapter(pretrained.AdapterConfig{Rank: rank, Alpha: 6, Targets: targets, Seed: uint64(rank)})), seeded(rank)
	for _, p := range a.Params().All() {
		weights := must(weightsOf(&nn.Linear{Weight: p}))
		for i := range weights.Len {
			weights.SetFloat(i, r.NormFloat64()/8)
		}
	}
	return a
}

func collect(t *testing.T, g *Generator, r Request) (tokens []int, err error) {
	t.Helper()
	for token, err := range g.Tokens(t.Context(), r) {
		if err != nil {
			return tokens, err
		}
		tokens = append(tokens, token)
	}
	return tokens, nil
}

// enqueue puts a request in the queue of a generator whose steps the test takes itself.
func enqueue(g *Generator, r Request) *sequence {
	if err := g.check(&r); err != nil {
		panic(err)
	}
	s := g.newSequence(r, must(g.inspect(r.Adapter)))
	g.arrived = append(g.arrived, s)
	return s
}

func takeStep(g *Generator) {
	if g.takeArrivals() {
		g.scheduler.step()
	}
}

// together runs requests that arrive at once.
func together(t *testing.T, g *Generator, requests ...Request) (done []*sequence) {
	t.Helper()
	for _, r := range requests {
		done = append(done, enqueue(g, r))
	}
	g.serve()
	for _, s := range done {
		require.NoError(t, s.unread[len(s.unread)-1].err)
	}
	requireIdle(t, g)
	return done
}

func requireIdle(t *testing.T, g *Generator) {
	t.Helper()
	g.serving.Wait()
	require.Equal(t, pagesFor(g.cacheSize), g.scheduler.pool.idle.Len(), "idle pages")
	for _, s := range g.scheduler.runner.adapters.slots {
		require.Zero(t, s.users)
	}
}

// logitsDuring runs requests as together does, and returns each row of logits, step by step.
func logitsDuring(t *testing.T, g *Generator, requests ...Request) (done []*sequence, rows [][]float32) {
	t.Helper()
	r, latest := g.scheduler.runner, map[*gorgonia.Value]bool{}
	output := r.output
	defer func() { r.output = output }()
	require.NoError(t, r.dropHeads())
	r.output = nn.Sequential{output, nn.Func(func(logits *nn.Node) (*nn.Node, error) {
		read := new(gorgonia.Value)
		gorgonia.Read(logits, read)
		latest[read] = true
		return logits, nil
	})}
	for _, request := range requests {
		done = append(done, enqueue(g, request))
	}
	for g.takeArrivals() {
		g.scheduler.step()
		for read := range latest {
			if *read != nil {
				rows = slices.AppendSeq(rows, slices.Chunk((*read).Data().([]float32), g.vocabulary))
				*read = nil
			}
		}
	}
	return done, rows
}

// wholePass returns the logits after each token, with no cache.
func wholePass(model *pretrained.Model, a *pretrained.Adapter, tokens []int) [][]float32 {
	ids := gorgonia.NodeFromAny(gorgonia.NewGraph(), tensor.New(tensor.WithShape(1, len(tokens)), tensor.WithBacking(tokens)))
	logits := must(model.Logits(ids, pretrained.WithAdapter(a), pretrained.WithComputeDtype(tensor.Float32)))
	if err := must(ops.Compile(ids.Graph())).RunAll(); err != nil {
		panic(err)
	}
	return slices.Collect(slices.Chunk(logits.Value().Data().([]float32), model.Config().Vocabulary))
}
