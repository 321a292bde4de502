package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn/generate"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/cuda"
	"github.com/fusegrad/fusegrad/ops/half"
)

var gpuGenerations = []generation{{1, 128, 256, 0}, {32, 128, 256, 0}, {32, 128, 256, 16}, {1, 128, 0, 0}, {1, 2048, 0, 0}}

// longAttention has the layers, the heads of queries and of keys, the cached tokens and the size of a head.
// There are several layers, as in a model, so that none finds its keys in the second-level cache.
var longAttention = forward("cached-attention", "bfloat16", 8, 32, 8, 32768, 128)

const longAttentionName = "attention of one query on 32,768 tokens, 32 heads on 8, of 128"

func (s *suite) compareGeneratingOnGPU(out io.Writer, filter *regexp.Regexp) (err error) {
	if err := os.WriteFile(s.modelConfig(), []byte(llama1B), 0o600); err != nil {
		return err
	}
	if s.limits.bytes, err = s.copyRate(); err != nil {
		return err
	}
	about := fmt.Sprintf("%s; a copy moves %.0f GB/s; bfloat16", s.dev.name, s.limits.bytes/1e9)
	if len(s.pythons) > 0 {
		if err := s.startPeer(s.script(s.pythons[0], "generate.py", s.folder), false); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, s.peers[0].close()) }()
		about += "; " + s.peers[0].Version
	}
	_, _ = fmt.Fprintf(out, "%s.\n\n", about)
	printColumns(out, "case", "tokens a second", "ms a step", "of the limit", "best peer, ms", "speed-up", "other peers, ms")
	if filter.MatchString(longAttentionName) {
		if err := s.compareLongAttention(out); err != nil {
			return fmt.Errorf("%s: %w", longAttentionName, err)
		}
	}
	cases := slices.DeleteFunc(slices.Clone(gpuGenerations), func(c generation) bool { return !filter.MatchString(c.String()) })
	if len(cases) == 0 {
		return nil
	}
	gpu, err := cuda.Open(0)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, gpu.Close()) }()
	ours := &generating{random: rand.New(rand.NewPCG(1, 2)), storedBytes: 2}
	if ours.model, err = pretrained.Load(context.Background(), s.folder, pretrained.WithRandomWeights(1), pretrained.WithDtype(half.BFloat16)); err != nil {
		return err
	}
	if ours.generator, err = generate.New(ours.model, generate.WithDevice(gpu)); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, ours.generator.Close()) }()
	for _, c := range cases {
		if err := s.compareSteps(out, ours, c); err != nil {
			return fmt.Errorf("%v: %w", c, err)
		}
	}
	return nil
}

// compareSteps gives the median of some turns, after one that builds the graphs. A whole prompt counts as one step.
func (s *suite) compareSteps(out io.Writer, ours *generating, c generation) (err error) {
	const turns = 3
	tokensAStep := c.requests
	if c.tokens == 0 {
		tokensAStep = c.prompt
	}
	var samples []float64
	for range 1 + turns {
		rate, err := ours.rate(c)
		if err != nil {
			return err
		}
		samples = append(samples, float64(tokensAStep)/rate)
	}
	r := comparison{fused: result{seconds: median(samples[1:])}}
	if len(s.peers) > 0 && c.rank == 0 { // transformers compiles no batch of mixed adapters
		if r.peers, err = s.peers[0].sample(forward("generate", "bfloat16", c.requests, c.prompt, c.tokens), s.budget); err != nil {
			return err
		}
	}
	bytes := 0.0
	if c.tokens > 0 {
		bytes = ours.stepBytes(c)
	}
	s.printStep(out, c.String(), float64(tokensAStep), bytes, r)
	return nil
}

func (s *suite) printStep(out io.Writer, name string, tokens, bytes float64, r comparison) {
	best, ratio, others := r.summary()
	share := cell("%.0f%%", 100*bytes/s.limits.bytes/r.fused.seconds)
	printCells(out, name, cell("%.0f", tokens/r.fused.seconds), milliseconds(r.fused), share, best, speedUp(ratio), others)
}

// compareLongAttention gives the time of one layer, by the GPU's clock.
func (s *suite) compareLongAttention(out io.Writer) (err error) {
	shape := longAttention.Shape
	layers, heads, keyHeads, tokens, dim := shape[0], shape[1], shape[2], shape[3], shape[4]
	caches := make([]*ops.KVCache, layers)
	for i := range caches {
		if caches[i], err = ops.NewKVCache(half.BFloat16, tokens/ops.PageSize, keyHeads, dim); err != nil {
			return err
		}
	}
	// attending reads the last tokens of the sequence, with queries that each layer takes from the one before.
	attending := func(heads, count int, opts ...ops.MaskOption) func(*graph) (*node, error) {
		return func(g *graph) (q *node, err error) {
			positions := tensor.New(tensor.WithShape(1, count), tensor.WithBacking(tensor.Range(tensor.Int, tokens-count, tokens)))
			at := ops.Places{Positions: g.input("positions", positions)}
			q, k, v := g.variable("q", 1, heads, count, dim), g.variable("k", 1, keyHeads, count, dim), g.variable("v", 1, keyHeads, count, dim)
			for i := 0; i < layers && err == nil; i++ {
				q, err = ops.CachedAttention(q, k, v, caches[i], at, opts...)
			}
			return q, err
		}
	}
	filling, err := s.prepare(longAttention, attending(keyHeads, tokens, ops.WithWindow(0, 0)))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, filling.vm.Close()) }()
	r, err := s.takeTurns(longAttention, attending(heads, 1), nil)
	if err != nil {
		return err
	}
	r.fused.seconds /= float64(layers)
	s.printStep(out, longAttentionName, 0, float64(2*keyHeads*tokens*dim*int(half.BFloat16.Size())), r)
	return nil
}
