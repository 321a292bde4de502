package tokenizer

import (
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
)

// matchTimeout stops an expression that backtracks without end. Those of real tokenizers take linear time.
const matchTimeout = 30 * time.Second

// patternFile is a plain string or a regular expression.
type patternFile struct{ String, Regex string }

// A pattern finds its matches in a text, in order. None is empty.
type pattern func(text string) ([]span, error)

func newPattern(file patternFile) (pattern, error) {
	switch {
	case len(file.String)+len(file.Regex) > maxStringBytes:
		return nil, fmt.Errorf("a pattern has more than %d bytes", maxStringBytes)
	case file.Regex != "":
		return regexPattern(file.Regex)
	case file.String == "":
		return nil, errors.New("a pattern is empty")
	}
	return func(text string) ([]span, error) { return occurrences(text, file.String), nil }, nil
}

func occurrences(text, literal string) (spans []span) {
	for at := 0; ; {
		found := strings.Index(text[at:], literal)
		if found < 0 {
			return spans
		}
		spans = append(spans, span{at + found, at + found + len(literal)})
		at += found + len(literal)
	}
}

func regexPattern(expression string) (pattern, error) {
	// Python's library matches with Oniguruma, where ^ and $ are the ends of a line.
	re, err := regexp2.Compile(expression, regexp2.Multiline)
	if err != nil {
		return nil, err
	}
	re.MatchTimeout = matchTimeout
	return func(text string) (spans []span, err error) {
		runes := make([]rune, 0, utf8.RuneCountInString(text))
		for _, r := range text {
			runes = append(runes, standIn(r))
		}
		index, offset := 0, 0
		offsetOf := func(target int) int {
			for ; index < target; index++ {
				_, size := utf8.DecodeRuneInString(text[offset:])
				offset += size
			}
			return offset
		}
		err = re.FindRunesMatches(runes, 0, func(match regexp2.MatchView) bool {
			start, length, _ := match.GroupRange(0)
			if length > 0 {
				spans = append(spans, span{offsetOf(start), offsetOf(start + length)})
			}
			return true
		})
		if err != nil {
			return nil, fmt.Errorf("matching %q: %w", expression, err)
		}
		return spans, nil
	}, nil
}
