package tokenizer

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"
)

// A preTokenizer splits a piece into words, which no token crosses, and passes each to next. None is empty.
type preTokenizer func(p piece, next func(piece) error) error

// gpt2Words is the expression that ByteLevel stands for.
const gpt2Words = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`

func newPreTokenizer(file *step) (preTokenizer, error) {
	steps, err := file.flatten()
	if err != nil {
		return nil, err
	}
	var sequence preTokenizer = keepWhole
	rewrites := 0
	for _, s := range slices.Backward(steps) {
		if s.Type == "ByteLevel" || s.Type == "Metaspace" {
			rewrites++
		}
		first, err := s.preTokenizer()
		if err != nil {
			return nil, err
		}
		sequence = first.then(sequence)
	}
	if rewrites > 2 { // each can double a text
		return nil, errors.New("more than 2 steps of the types ByteLevel and Metaspace")
	}
	return sequence, nil
}

func keepWhole(p piece, next func(piece) error) error { return next(p) }

func (first preTokenizer) then(second preTokenizer) preTokenizer {
	return func(p piece, next func(piece) error) error {
		return first(p, func(word piece) error { return second(word, next) })
	}
}

func (s *step) preTokenizer() (preTokenizer, error) {
	switch s.Type {
	case "Split":
		find, err := newPattern(s.Pattern)
		if err != nil {
			return nil, err
		}
		return splitAt(find, s.Behavior, s.Invert)
	case "Digits":
		if s.IndividualDigits {
			return splitAt(numerals, "Isolated", false)
		}
		return splitAt(numerals, "Contiguous", false)
	case "ByteLevel":
		return s.byteLevel()
	case "Metaspace":
		return s.metaspace()
	}
	return nil, unsupported("type %q", s.Type)
}

func numerals(text string) (spans []span, _ error) {
	for i, r := range text {
		if isNumeral(r) {
			spans = append(spans, span{i, i + utf8.RuneLen(r)})
		}
	}
	return spans, nil
}

// joins says, for each behaviour of Split, whether a part stays with the one before it.
// Its arguments say whether each of the two is a delimiter.
var joins = map[string]func(before, this bool) bool{
	"Removed":            func(_, _ bool) bool { return false },
	"Isolated":           func(_, _ bool) bool { return false },
	"MergedWithPrevious": func(before, this bool) bool { return this && !before },
	"MergedWithNext":     func(before, this bool) bool { return before && !this },
	"Contiguous":         func(before, this bool) bool { return before == this },
}

// splitAt splits at delimiters: the matches of a pattern or, if inverted, the text between them.
func splitAt(find pattern, behavior string, invert bool) (preTokenizer, error) {
	join, ok := joins[behavior]
	if !ok {
		return nil, unsupported("behavior %q", behavior)
	}
	remove := behavior == "Removed"
	return func(p piece, next func(piece) error) error {
		matches, err := find(p.text)
		var word span
		delimiter := false // whether the last part was one
		flush := func() {
			if err == nil && word.from < word.to && (!remove || !delimiter) {
				err = next(p.slice(word.from, word.to))
			}
			word.from = word.to
		}
		extend := func(to int, isDelimiter bool) {
			if to == word.to {
				return
			}
			if !join(delimiter, isDelimiter) {
				flush()
			}
			word.to, delimiter = to, isDelimiter
		}
		for _, match := range matches {
			extend(match.from, invert)
			extend(match.to, !invert)
		}
		extend(len(p.text), invert)
		flush()
		return err
	}, nil
}

// byteLevel spells each byte as a printable character, after splitting as GPT-2 does.
func (s *step) byteLevel() (preTokenizer, error) {
	var split preTokenizer = keepWhole
	if onByDefault(s.UseRegex) {
		find, err := regexPattern(gpt2Words)
		if err != nil {
			return nil, err
		}
		if split, err = splitAt(find, "Isolated", false); err != nil {
			return nil, err
		}
	}
	addSpace := onByDefault(s.AddPrefixSpace)
	return func(p piece, next func(piece) error) error {
		if addSpace && !strings.HasPrefix(p.text, " ") {
			p = p.prepend(" ")
		}
		return split(p, func(word piece) error { return next(spellBytes(word)) })
	}, nil
}

// metaspace spells spaces as SentencePiece does.
func (s *step) metaspace() (preTokenizer, error) {
	scheme, err := s.prependScheme()
	if err != nil {
		return nil, err
	}
	var split preTokenizer = keepWhole
	if onByDefault(s.Split) {
		find := func(text string) ([]span, error) { return occurrences(text, s.Replacement), nil }
		if split, err = splitAt(find, "MergedWithNext", false); err != nil {
			return nil, err
		}
	}
	return func(p piece, next func(piece) error) error {
		p = p.replace(occurrences(p.text, " "), s.Replacement)
		wanted := scheme == "always" || (scheme == "first" && p.origin[0] == 0)
		if wanted && !strings.HasPrefix(p.text, s.Replacement) {
			p = p.prepend(s.Replacement)
		}
		return split(p, next)
	}, nil
}

// prependScheme checks a Metaspace step, and says which pieces it starts with a space: always, first or never.
func (s *step) prependScheme() (string, error) {
	switch {
	case utf8.RuneCountInString(s.Replacement) != 1:
		return "", fmt.Errorf("the replacement of Metaspace is %q, and not one character", s.Replacement)
	case !onByDefault(s.AddPrefixSpace):
		return "never", nil
	case s.PrependScheme == "":
		return "always", nil
	case !slices.Contains([]string{"always", "first", "never"}, s.PrependScheme):
		return "", unsupported("prepend_scheme %q", s.PrependScheme)
	}
	return s.PrependScheme, nil
}
