package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/fusegrad/fusegrad/nn/generate"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/ops/half"
)

// smolLM2 has the sizes of SmolLM2-135M.
const smolLM2 = `{"model_type": "llama", "vocab_size": 49152, "max_position_embeddings": 8192, "hidden_size": 576, "intermediate_size": 1536,
	"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": true}`

// generation is some requests that arrive together. Their prompts are timed if no tokens follow the first, and otherwise those tokens.
type generation struct {
	requests, prompt, tokens int
	rank                     int // of each request's own adapter, or 0 for none
}

var generations = []generation{{1, 128, 256, 0}, {1, 128, 0, 0}, {1, 512, 0, 0}, {32, 2, 32, 0}, {32, 2, 32, 16}}

var largeGenerations = []generation{{1, 32, 32, 0}, {1, 128, 0, 0}, {32, 2, 8, 0}}

func (c generation) String() string {
	switch {
	case c.tokens == 0:
		return fmt.Sprintf("a prompt of %d", c.prompt)
	case c.requests == 1:
		return fmt.Sprintf("one request, %d + %d tokens", c.prompt, c.tokens)
	case c.rank == 0:
		return fmt.Sprintf("%d requests, %d + %d tokens", c.requests, c.prompt, c.tokens)
	default:
		return fmt.Sprintf("%d requests with %[1]d adapters of rank %d", c.requests, c.rank)
	}
}

// generating is our side.
type generating struct {
	model     *pretrained.Model
	generator *generate.Generator
	adapters  []*pretrained.Adapter
	random    *rand.Rand
	// storedBytes is the size of an element of the cache, and of the generator's copy of an adapter.
	storedBytes int
}

func (s *suite) newGenerating(config string) (*generating, error) {
	if err := os.WriteFile(s.modelConfig(), []byte(config), 0o600); err != nil {
		return nil, err
	}
	model, err := pretrained.Load(context.Background(), s.folder, pretrained.WithRandomWeights(1), pretrained.WithDtype(half.BFloat16))
	if err == nil {
		err = model.Save(s.folder)
	}
	if err != nil {
		return nil, err
	}
	return loadGenerating(s.folder)
}

// loadGenerating maps the weights from their file, as a user does. They then lie in small pages, which are slower to read.
func loadGenerating(folder string, opts ...generate.Option) (*generating, error) {
	model, err := pretrained.Load(context.Background(), folder)
	if err != nil {
		return nil, err
	}
	g := &generating{model: model, random: rand.New(rand.NewPCG(1, 2)), storedBytes: 4}
	g.generator, err = generate.New(model, opts...)
	return g, err
}

func (s *suite) modelConfig() string { return filepath.Join(s.folder, "config.json") }

// request has a new prompt each time, so that none of it is in the cache.
func (g *generating) request(c generation, i int) (generate.Request, error) {
	r := generate.Request{MaxTokens: 1 + c.tokens, IgnoreEnd: true}
	for range c.prompt {
		r.Prompt = append(r.Prompt, g.random.IntN(g.model.Config().Vocabulary))
	}
	if c.rank == 0 {
		return r, nil
	}
	if i == len(g.adapters) {
		a, err := g.model.NewAdapter(pretrained.AdapterConfig{Rank: c.rank, Seed: uint64(i)})
		if err != nil {
			return r, err
		}
		g.adapters = append(g.adapters, a)
	}
	r.Adapter = g.adapters[i]
	return r, nil
}

// arrivals runs c, and gives the time at which each token of each request came.
func (g *generating) arrivals(c generation) ([][]time.Duration, error) {
	requests := make([]generate.Request, c.requests)
	errs, arrivals := make([]error, c.requests), make([][]time.Duration, c.requests)
	for i := range requests {
		requests[i], errs[i] = g.request(c, i)
	}
	var readers sync.WaitGroup
	start := time.Now()
	for i, r := range requests {
		readers.Go(func() {
			for _, err := range g.generator.Tokens(context.Background(), r) {
				arrivals[i], errs[i] = append(arrivals[i], time.Since(start)), errors.Join(errs[i], err)
			}
		})
	}
	readers.Wait()
	return arrivals, errors.Join(errs...)
}

// rate is the tokens a second. Of several requests, it counts those that come while all are running.
func (g *generating) rate(c generation) (float64, error) {
	arrivals, err := g.arrivals(c)
	if err != nil {
		return 0, err
	}
	if c.tokens == 0 {
		return float64(c.prompt) / arrivals[0][0].Seconds(), nil
	}
	from, to := arrivals[0][0], arrivals[0][c.tokens]
	for _, times := range arrivals {
		from, to = max(from, times[0]), min(to, times[c.tokens])
	}
	// The latest to start is running throughout, and has one token in each step.
	latest := arrivals[slices.IndexFunc(arrivals, func(times []time.Duration) bool { return times[0] == from })]
	steps, _ := slices.BinarySearch(latest[1:], to+1)
	return float64(c.requests*steps) / (latest[steps] - from).Seconds(), nil
}

// stepBytes is what a step of c must read, on average: the weights, the adapters, and the keys and values.
func (g *generating) stepBytes(c generation) (bytes float64) {
	for _, p := range g.model.Params().All() {
		bytes += float64(p.Value().MemSize())
	}
	if c.rank > 0 {
		for _, p := range g.adapters[0].Params().All() {
			bytes += float64(c.requests * p.Value().Size() * g.storedBytes)
		}
	}
	m := g.model.Config()
	return bytes + float64(c.requests*(c.prompt+c.tokens/2)*2*m.Layers*m.KeyHeads*m.HeadSize*g.storedBytes)
}

// compareGenerating gives the best of some turns of each side, which alternate.
func (s *suite) compareGenerating(out io.Writer, config string, cases []generation, filter *regexp.Regexp) (err error) {
	const turns = 3
	if s.dev.gpu != nil {
		return s.compareGeneratingOnGPU(out, filter)
	}
	ours, err := s.newGenerating(config)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, ours.generator.Close()) }()
	peer, err := s.newLlama()
	if err != nil {
		return err
	}
	_, _ = fmt.Fprintf(out, "%s; bfloat16 weights; the best of %d turns.\n\n", s.dev.name, turns)
	printColumns(out, "case", "tokens a second", "GB/s", "of a plain read", "llama.cpp", "speed-up")
	for _, c := range cases {
		if !filter.MatchString(c.String()) {
			continue
		}
		way, err := peer.fastestWay(c)
		var rate, peerRate, bandwidth float64
		for turn := 0; turn < turns && err == nil; turn++ {
			own, ownErr := ours.rate(c)
			theirs, peerErr := peer.rate(c, way)
			read, readErr := readBandwidth()
			rate, peerRate, bandwidth, err = max(rate, own), max(peerRate, theirs), max(bandwidth, read), errors.Join(ownErr, peerErr, readErr)
		}
		if err != nil {
			return fmt.Errorf("%v: %w", c, err)
		}
		cells := []string{c.String(), cell("%.0f", rate), "–", "–", "–", "–"}
		if c.tokens > 0 {
			moved := ours.stepBytes(c) * rate / float64(c.requests)
			cells[2], cells[3] = cell("%.1f", moved/1e9), fmt.Sprintf("%.0f%% of %.1f", 100*moved/bandwidth, bandwidth/1e9)
		}
		if peerRate > 0 {
			cells[4], cells[5] = fmt.Sprintf("%.0f (%v)", peerRate, way), speedUp(rate/peerRate)
		}
		printCells(out, cells...)
	}
	return nil
}
