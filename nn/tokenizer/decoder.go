package tokenizer

import (
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"
)

// decoder says how tokens become text. A file has a sequence of steps, which must come in the order of these fields.
type decoder struct {
	separator    string // between tokens, where the file has no decoder
	old, new     string // Replace or Metaspace, in each token
	dropFirst    bool   // Metaspace: in the first token, old is dropped and not replaced
	byteLevel    bool
	byteFallback bool
	strip        string // Strip: a character that the text loses from its start
	strips       int    // and how many times
}

// decoderStages gives each type of step its place in that order.
var decoderStages = map[string]int{"Replace": 1, "Metaspace": 1, "ByteFallback": 2, "Fuse": 3, "ByteLevel": 3, "Strip": 4}

func newDecoder(file *step) (d decoder, err error) {
	if file == nil {
		return decoder{separator: " "}, nil
	}
	steps, err := file.flatten()
	if err != nil {
		return d, err
	}
	stage := 0
	for i, s := range steps {
		if decoderStages[s.Type] <= stage || (s.Type == "Strip" && stage != decoderStages["Fuse"]) {
			return d, unsupported("type %q as step %d", s.Type, i+1)
		}
		stage = decoderStages[s.Type]
		if err := d.add(s); err != nil {
			return d, err
		}
	}
	return d, nil
}

func (d *decoder) add(s *step) error {
	switch s.Type {
	case "Replace":
		if s.Pattern.String == "" || len(s.Content) > maxGrowth {
			return unsupported("Replace of anything but a string by at most %d bytes", maxGrowth)
		}
		d.old, d.new = s.Pattern.String, s.Content
	case "Metaspace":
		scheme, err := s.prependScheme()
		d.old, d.new, d.dropFirst = s.Replacement, " ", scheme != "never"
		return err
	case "ByteFallback":
		d.byteFallback = true
	case "ByteLevel":
		if d.byteFallback {
			return unsupported("ByteLevel after ByteFallback")
		}
		d.byteLevel = true
	case "Strip":
		if s.Stop != 0 || utf8.RuneCountInString(s.Content) != 1 {
			return unsupported("Strip of %q with stop %d", s.Content, s.Stop)
		}
		d.strip, d.strips = s.Content, s.Start
	}
	return nil
}

// text returns the bytes of a token, which need not be whole characters, and whether it is a fallback token.
func (d *decoder) text(token string, first bool) (_ string, fallback bool) {
	switch {
	case first && d.dropFirst:
		token = strings.ReplaceAll(token, d.old, "")
	case d.old != "":
		token = strings.ReplaceAll(token, d.old, d.new)
	case !first:
		token = d.separator + token
	}
	if d.byteLevel {
		return unspellBytes(token), false
	}
	if d.byteFallback && len(token) == len("<0xFF>") && strings.HasPrefix(token, "<0x") && strings.HasSuffix(token, ">") {
		if b, err := strconv.ParseUint(token[3:5], 16, 8); err == nil {
			return string([]byte{byte(b)}), true
		}
	}
	return token, false
}

// Decode returns the text of some ids, special tokens included. Bytes that form no character become U+FFFD.
// An id beyond the vocabulary gives no text, as in Python: a model's vocabulary is often padded.
func (t *Tokenizer) Decode(ids []int) (string, error) {
	stream := t.NewStream(nil)
	stream.wholeRuns = true
	var text strings.Builder
	for i, id := range ids {
		if id < 0 {
			return "", fmt.Errorf("tokenizer.Decode: id %d at position %d is negative", id, i)
		}
		text.WriteString(stream.next(id))
	}
	return text.String() + stream.Flush(), nil
}
