package main

import (
	"context"
	"math/rand/v2"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/internal/corpus"
	"github.com/fusegrad/fusegrad/nn"
)

const temperature = 0.8

// sample continues the prompt, on a graph of one passage with the same weights.
func (s *session) sample(ctx context.Context) error {
	g := gorgonia.NewGraph()
	passage := intMatrix(g, "ids", 1, s.Context)
	next, err := nn.Sequential{
		s.gpt.Features(s.activations, nil), s.gpt.Tokens.Tied(), nn.Cast{To: tensor.Float32}, nn.ScaledSoftMax{Scale: 1 / temperature},
	}.Forward(passage)
	if err != nil {
		return err
	}
	vm, err := s.dev.Machine(g, s.gpt.Params.Nodes(g))
	if err != nil {
		return err
	}
	words, random := corpus.Words(s.prompt), rand.New(rand.NewPCG(s.Seed, 0))
	ids := idsOf(s.vocabulary, append([]string{"."}, words...))
	for i := 0; i < s.words && ctx.Err() == nil; i++ {
		window := make([]int, s.Context)
		known := copy(window, ids[max(len(ids)-s.Context, 0):])
		if err := letInts(passage, window); err != nil {
			return err
		}
		if err := vm.RunAll(); err != nil {
			return err
		}
		id := corpus.DrawKnown(random, next.Value().Data().([]float32)[(known-1)*s.Vocabulary:known*s.Vocabulary])
		ids, words = append(ids, id), append(words, s.vocabulary.Words[id])
	}
	s.say("sample: %s", corpus.Join(words))
	return vm.Close()
}
