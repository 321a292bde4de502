package main

import (
	"fmt"
	"math"

	"github.com/fusegrad/fusegrad/examples/internal/corpus"
)

const (
	maxVocabulary = 4096
	fewestWords   = 1000
	passageWords  = 100 // every tenth passage is held out
)

// dataset is a text as word ids, with the positions to predict in training and in evaluation.
type dataset struct {
	corpus.Vocabulary
	ids               []int
	training, heldOut []int
}

func load(path string) (*dataset, error) {
	text, err := corpus.Read(path)
	if err != nil {
		return nil, err
	}
	words := corpus.Words(text)
	if len(words) < fewestWords {
		return nil, fmt.Errorf("%s is too short to learn from: it has %d of the %d words needed", path, len(words), fewestWords)
	}
	d := new(dataset)
	var seen []string
	for at := contextWords; at < len(words); at++ {
		if at/passageWords%10 == 9 {
			d.heldOut = append(d.heldOut, at)
		} else {
			d.training, seen = append(d.training, at), append(seen, words[at])
		}
	}
	d.Vocabulary = corpus.NewVocabulary(seen, maxVocabulary)
	if len(d.Words) == 1 {
		return nil, fmt.Errorf("%s repeats no word, so there is nothing to learn", path)
	}
	for _, w := range words {
		d.ids = append(d.ids, d.ID(w))
	}
	return d, nil
}

// unigramPerplexity is that of guessing by how common each word is, counting one more of each.
func (d *dataset) unigramPerplexity() float64 {
	counts := make([]float64, len(d.Words))
	for _, at := range d.training {
		counts[d.ids[at]]++
	}
	var loss float64
	for _, at := range d.heldOut {
		loss -= math.Log((counts[d.ids[at]] + 1) / float64(len(d.training)+len(counts)))
	}
	return math.Exp(loss / float64(len(d.heldOut)))
}
