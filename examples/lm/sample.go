package main

import (
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/internal/corpus"
	"github.com/fusegrad/fusegrad/nn"
)

// sample continues a held-out passage, on a graph of batch size 1 with the same weights.
func (t *trainer) sample(length int) (words []string, err error) {
	g := gorgonia.NewGraph()
	context := intVector(g, "context", contextWords)
	next, err := nn.Sequential{t.features(), t.output, nn.Cast{To: tensor.Float32}, nn.SoftMax{}}.Forward(context)
	if err != nil {
		return nil, err
	}
	vm, err := t.dev.Machine(g, t.params.Nodes(g))
	if err != nil {
		return nil, err
	}
	ids := slices.Clone(t.data.ids[t.data.heldOut[0]:][:contextWords])
	for range length {
		if err := letInts(context, ids[len(ids)-contextWords:]); err != nil {
			return nil, err
		}
		vm.Reset()
		if err := vm.RunAll(); err != nil {
			return nil, err
		}
		id := corpus.DrawKnown(t.random, next.Value().Data().([]float32))
		ids, words = append(ids, id), append(words, t.data.Words[id])
	}
	return words, vm.Close()
}
