package main

import (
	"errors"
	"fmt"
	"math/rand/v2"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/internal/corpus"
)

const vocabulary = 1000

// fewestWords leaves some to hold out, and some for a student.
const fewestWords = 1000

// readText returns ids of words, with the last twentieth held out.
func readText(path string) (text, heldOut []int, err error) {
	if path == "" {
		if path, err = corpus.Opticks(); err != nil {
			return nil, nil, err
		}
	}
	book, err := corpus.Read(path)
	if err != nil {
		return nil, nil, err
	}
	words := corpus.Words(book)
	if len(words) < fewestWords {
		return nil, nil, fmt.Errorf("%s has %d words; want at least %d", path, len(words), fewestWords)
	}
	known := corpus.NewVocabulary(words, vocabulary)
	for _, word := range words {
		text = append(text, known.ID(word))
	}
	cut := len(text) - len(text)/20
	return text[:cut], text[cut:], nil
}

// A batch is the inputs of a graph of its own: words, and the word after each.
type batch struct {
	words, next *gorgonia.Node
	random      *rand.Rand
}

func newBatch(size int) *batch {
	g := gorgonia.NewGraph()
	input := func(name string) *gorgonia.Node {
		return gorgonia.NodeFromAny(g, tensor.New(tensor.WithBacking(make([]int, size))), gorgonia.WithName(name))
	}
	return &batch{input("words"), input("next"), rand.New(rand.NewPCG(1, 2))}
}

func (b *batch) draw(text []int) error {
	words, next := make([]int, b.words.Shape()[0]), make([]int, b.words.Shape()[0])
	for i := range words {
		at := b.random.IntN(len(text) - 1)
		words[i], next[i] = text[at], text[at+1]
	}
	return errors.Join(gorgonia.Let(b.words, tensor.New(tensor.WithBacking(words))), gorgonia.Let(b.next, tensor.New(tensor.WithBacking(next))))
}
