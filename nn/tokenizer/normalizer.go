package tokenizer

import (
	"fmt"

	"golang.org/x/text/unicode/norm"
)

// A normalizer rewrites a piece before it is split into words.
type normalizer func(piece) (piece, error)

func newNormalizer(file *step) (normalizer, error) {
	steps, err := file.flatten()
	if err != nil {
		return nil, err
	}
	sequence := make([]normalizer, len(steps))
	growth := 1
	for i, s := range steps {
		if sequence[i], err = s.normalizer(); err != nil {
			return nil, err
		}
		growth *= max(1, len(s.Content), 1+len(s.Prepend))
		if growth > maxGrowth {
			return nil, fmt.Errorf("it can make a text more than %d times longer", maxGrowth)
		}
	}
	return func(p piece) (_ piece, err error) {
		for _, normalize := range sequence {
			if p, err = normalize(p); err != nil {
				return piece{}, err
			}
		}
		return p, nil
	}, nil
}

func (s *step) normalizer() (normalizer, error) {
	switch s.Type {
	case "NFC":
		return normalForm{whole: norm.NFC, decomposed: norm.NFD}.apply, nil
	case "NFKC":
		return normalForm{whole: norm.NFKC, decomposed: norm.NFKD}.apply, nil
	case "Prepend":
		return func(p piece) (piece, error) { return p.prepend(s.Prepend), nil }, nil
	case "Replace":
		find, err := newPattern(s.Pattern)
		return func(p piece) (piece, error) {
			spans, err := find(p.text)
			return p.replace(spans, s.Content), err
		}, err
	}
	return nil, unsupported("type %q", s.Type)
}
