package main

import (
	"context"
	"errors"
	"math/rand/v2"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/internal/corpus"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

const temperature = 0.8

// sampler reads one word a run, and draws the next.
type sampler struct {
	word, position, seed, next *gorgonia.Node
	vm                         gorgonia.VM
	random                     *rand.Rand
}

func (s *session) newSampler() (*sampler, error) {
	g := gorgonia.NewGraph()
	r := &sampler{word: intMatrix(g, "word", 1, 1), position: intMatrix(g, "position", 1, 1), seed: intMatrix(g, "seed", 1, 1)}
	r.random = rand.New(rand.NewPCG(s.Seed, 0))
	features, err := s.gpt.CachedFeatures(s.activations, r.position)
	if err != nil {
		return nil, err
	}
	known := nn.Slice{Axis: -1, Start: corpus.Unknown + 1, End: s.Vocabulary}
	draw := nn.Sample{Seeds: r.seed, Sampling: ops.Sampling{Temperature: gorgonia.NodeFromAny(g, temperature, gorgonia.WithName("temperature"))}}
	if r.next, err = (nn.Sequential{features, s.gpt.Tokens.Tied(), known, draw}).Forward(r.word); err != nil {
		return nil, err
	}
	r.vm, err = s.dev.Machine(g, s.gpt.Params.Nodes(g))
	return r, err
}

func (r *sampler) read(id, position int) (next int, err error) {
	err = errors.Join(letInts(r.word, []int{id}), letInts(r.position, []int{position}), letInts(r.seed, []int{r.random.Int()}))
	if err == nil {
		err = r.vm.RunAll()
	}
	if err != nil {
		return 0, err
	}
	drawn := r.next.Value().(*tensor.Dense).Int32s()[0]
	if drawn < 0 {
		return 0, errors.New("the model's logits are not finite")
	}
	return corpus.Unknown + 1 + int(drawn), nil
}

// sample continues the prompt. When the context is full, its later half is read again from position 0.
func (s *session) sample(ctx context.Context) error {
	r, err := s.newSampler()
	if err != nil {
		return err
	}
	words := corpus.Words(s.prompt)
	ids := idsOf(s.vocabulary, append([]string{"."}, words...))
	ids = ids[max(len(ids)-s.Context, 0):]
	for drawn, cached := 0, 0; drawn < s.words && ctx.Err() == nil; drawn++ {
		if len(ids) > s.Context {
			ids, cached = ids[len(ids)-(s.Context+1)/2:], 0
		}
		var next int
		for ; cached < len(ids); cached++ {
			if next, err = r.read(ids[cached], cached); err != nil {
				return err
			}
		}
		ids, words = append(ids, next), append(words, s.vocabulary.Words[next])
	}
	s.say("sample: %s", corpus.Join(words))
	return r.vm.Close()
}
