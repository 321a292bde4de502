package tokenizer

import (
	"fmt"
	"strings"
	"unicode/utf8"
)

const replacement = string(utf8.RuneError)

// A Stream decodes ids one at a time, and never gives half a character. Where the ids spell valid UTF-8,
// its texts add up to what Decode gives. It is for one goroutine.
type Stream struct {
	t       *Tokenizer
	held    []byte // not given yet
	started bool
	strips  int // how many more characters the start of the text may lose

	// wholeRuns holds a run of fallback tokens until it ends, since Python replaces all of a run that has one fault.
	wholeRuns bool
}

// NewStream returns a stream for the ids that follow a prompt, which may be empty. It gives none of the
// prompt's text, but needs it since some tokenizers drop the space before a text's first word.
func (t *Tokenizer) NewStream(prompt []int) *Stream {
	s := &Stream{t: t, strips: t.decoder.strips}
	for _, id := range prompt {
		s.next(id)
	}
	return s
}

// Next returns the text that an id completes, which may be empty.
func (s *Stream) Next(id int) (string, error) {
	if id < 0 {
		return "", fmt.Errorf("tokenizer.Stream.Next: id %d is negative", id)
	}
	return s.next(id), nil
}

func (s *Stream) next(id int) string {
	if id < 0 || id >= s.t.Size() || s.t.tokens[id] == "" {
		return ""
	}
	text, fallback := s.t.decoder.text(s.t.tokens[id], !s.started)
	s.started = true
	if !fallback && !s.t.decoder.byteLevel {
		return s.Flush() + s.stripped(text)
	}
	s.held = append(s.held, text...)
	if fallback && s.wholeRuns {
		return ""
	}
	return s.stripped(s.takeCharacters())
}

// Flush ends the text. If it stops inside a character, Flush returns U+FFFD for that.
func (s *Stream) Flush() string {
	held := s.held
	s.held = s.held[:0]
	switch {
	case utf8.Valid(held):
		return s.stripped(string(held))
	case s.t.decoder.byteLevel:
		return s.stripped(replacement)
	}
	return s.stripped(strings.Repeat(replacement, len(held)))
}

// takeCharacters returns what is held, up to a character that later bytes may complete.
func (s *Stream) takeCharacters() string {
	var text strings.Builder
	rest := s.held
	for utf8.FullRune(rest) {
		r, size := utf8.DecodeRune(rest)
		// The start of a character that breaks off is one fault, however many bytes it has.
		for r == utf8.RuneError && s.t.decoder.byteLevel && size < len(rest) && !utf8.FullRune(rest[:size+1]) {
			size++
		}
		text.WriteRune(r)
		rest = rest[size:]
	}
	s.held = append(s.held[:0], rest...)
	return text.String()
}

// stripped takes from the start of the text what the decoder strips.
func (s *Stream) stripped(text string) string {
	for s.strips > 0 && text != "" {
		var found bool
		text, found = strings.CutPrefix(text, s.t.decoder.strip)
		s.strips--
		if !found {
			s.strips = 0
		}
	}
	return text
}
