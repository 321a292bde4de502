package main

import (
	"fmt"
	"hash/crc32"
	"path/filepath"
	"slices"

	"github.com/fusegrad/fusegrad/examples/internal/corpus"
)

const (
	maxVocabulary = 8192
	// Every tenth stretch of the text is held out. A stretch is so many passages long.
	stretchPassages = 8
)

// dataset is a text as word ids.
type dataset struct {
	name              string
	checksum          uint32
	training, heldOut []int
}

func load(path string, context int) (d *dataset, v corpus.Vocabulary, err error) {
	if path == "" {
		if path, err = corpus.Opticks(); err != nil {
			return nil, v, err
		}
	}
	text, err := corpus.Read(path)
	if err != nil {
		return nil, v, err
	}
	words := corpus.Words(text)
	if len(words)/10 <= context {
		return nil, v, fmt.Errorf("%s is too short to learn from: it has %d words, and -context %d needs %d", path, len(words), context, 10*(context+1))
	}
	var training, heldOut []string
	for i, stretch := range slices.Collect(slices.Chunk(words, min(stretchPassages*(context+1), len(words)/10))) {
		if i%10 == 9 {
			heldOut = append(heldOut, stretch...)
		} else {
			training = append(training, stretch...)
		}
	}
	v = corpus.NewVocabulary(training, maxVocabulary)
	if len(v.Words) == 1 {
		return nil, v, fmt.Errorf("%s repeats no word, so there is nothing to learn", path)
	}
	return &dataset{filepath.Base(path), crc32.ChecksumIEEE([]byte(text)), idsOf(v, training), idsOf(v, heldOut)}, v, nil
}

func idsOf(v corpus.Vocabulary, words []string) (ids []int) {
	for _, w := range words {
		ids = append(ids, v.ID(w))
	}
	return ids
}
