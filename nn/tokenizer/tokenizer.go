// Package tokenizer turns text and conversations into the ids that a pretrained language model reads,
// and ids back into text. It reads tokenizer.json, and gives the same ids as Python's tokenizers library.
package tokenizer

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"unicode/utf8"

	"github.com/fusegrad/fusegrad/internal/hub"
)

// A Tokenizer is a byte-pair encoding with the steps around it. It is safe for concurrent use.
type Tokenizer struct {
	added         *addedTokens
	normalizer    normalizer
	preTokenizer  preTokenizer
	model         *bpe
	before, after []int // the special tokens that Encode puts around a text
	decoder       decoder
	tokens        []string // by id; empty where an id has no token
	settings      settings
}

// Load reads the tokenizer of a model, with its chat template and end tokens.
// The source is a folder, or a name on the Hugging Face hub.
func Load(ctx context.Context, source string) (*Tokenizer, error) {
	folder, err := hub.Folder(ctx, source, hub.Tokenizer)
	if err != nil {
		return nil, fmt.Errorf("tokenizer.Load: %w", err)
	}
	path := filepath.Join(folder, "tokenizer.json")
	data, err := readFile(path, maxTokenizerBytes)
	if err != nil {
		return nil, fmt.Errorf("tokenizer.Load: %w", err)
	}
	t, err := parse(data)
	if err != nil {
		return nil, fmt.Errorf("tokenizer.Load: %s: %w", path, err)
	}
	if t.settings, err = readSettings(folder, t); err != nil {
		return nil, fmt.Errorf("tokenizer.Load: %w", err)
	}
	return t, nil
}

// parse builds a tokenizer from the text of a tokenizer.json.
func parse(data []byte) (*Tokenizer, error) {
	var file tokenizerFile
	if err := json.Unmarshal(data, &file); err != nil {
		return nil, err
	}
	t := &Tokenizer{}
	var err error
	if t.model, err = newBPE(file.Model); err != nil {
		return nil, fmt.Errorf("model: %w", err)
	}
	if t.normalizer, err = newNormalizer(file.Normalizer); err != nil {
		return nil, fmt.Errorf("normalizer: %w", err)
	}
	if t.preTokenizer, err = newPreTokenizer(file.PreTokenizer); err != nil {
		return nil, fmt.Errorf("pre_tokenizer: %w", err)
	}
	if t.added, err = newAddedTokens(file.AddedTokens, t.model.vocab, t.normalizer); err != nil {
		return nil, fmt.Errorf("added_tokens: %w", err)
	}
	if t.decoder, err = newDecoder(file.Decoder); err != nil {
		return nil, fmt.Errorf("decoder: %w", err)
	}
	t.tokens = tokensByID(t.model.vocab, t.added)
	if t.before, t.after, err = surroundingTokens(file.PostProcessor, t.Size()); err != nil {
		return nil, fmt.Errorf("post_processor: %w", err)
	}
	return t, nil
}

func tokensByID(vocab map[string]int32, added *addedTokens) []string {
	size := int32(0)
	for _, id := range vocab {
		size = max(size, id+1)
	}
	for id := range added.byID {
		size = max(size, id+1)
	}
	tokens := make([]string, size)
	for token, id := range vocab {
		tokens[id] = token
	}
	for id, token := range added.byID {
		tokens[id] = token.matched
	}
	return tokens
}

// Encode returns the ids of a text, with the special tokens that the tokenizer puts around it.
// A special token that is written out in the text gets its own id.
func (t *Tokenizer) Encode(text string) ([]int, error) {
	ids, err := t.ids(text)
	if err != nil {
		return nil, fmt.Errorf("tokenizer.Encode: %w", err)
	}
	return slices.Concat(t.before, ids, t.after), nil
}

// EncodeBare is Encode with no tokens put around the text.
func (t *Tokenizer) EncodeBare(text string) ([]int, error) {
	ids, err := t.ids(text)
	if err != nil {
		return nil, fmt.Errorf("tokenizer.EncodeBare: %w", err)
	}
	return ids, nil
}

func (t *Tokenizer) ids(text string) (ids []int, err error) {
	err = t.encode(text, func(found token) {
		ids = append(ids, int(found.id))
	})
	return ids, err
}

// A token is an id, with the offsets in the input of its first and last bytes.
type token struct {
	id, first, last int32
}

// encode calls emit for each token of a text.
func (t *Tokenizer) encode(text string, emit func(token)) error {
	if err := checkText(text); err != nil {
		return err
	}
	var scratch mergeScratch
	word := func(p piece) error { //nolint:unparam // a pre-tokenizer passes its words to one that may fail
		t.model.encode(p, &scratch, emit)
		return nil
	}
	normalized := func(p piece) error {
		return t.preTokenizer(p, word)
	}
	raw := func(p piece) error {
		p, err := t.normalizer(p)
		if err != nil {
			return err
		}
		return t.added.normalized.split(p, emit, normalized)
	}
	return t.added.raw.split(newPiece(text), emit, raw)
}

func checkText(text string) error {
	if len(text) > math.MaxInt32 {
		return fmt.Errorf("the text has %d bytes, and the limit is %d", len(text), math.MaxInt32)
	}
	if utf8.ValidString(text) {
		return nil
	}
	at := 0
	for {
		r, size := utf8.DecodeRuneInString(text[at:])
		if r == utf8.RuneError && size == 1 {
			return fmt.Errorf("the text is not UTF-8: byte %d is %#x", at, text[at])
		}
		at += size
	}
}

// Size returns one more than the largest id. A model's vocabulary may be padded beyond it.
func (t *Tokenizer) Size() int { return len(t.tokens) }

// ID returns the id of a token, spelled as in tokenizer.json, and whether there is one.
func (t *Tokenizer) ID(token string) (int, bool) {
	id, ok := t.added.ids[token]
	if !ok {
		id, ok = t.model.vocab[token]
	}
	return int(id), ok
}

// IsSpecial reports whether an id stands for a control token, such as the end of a turn, and not for text.
func (t *Tokenizer) IsSpecial(id int) bool {
	if id < 0 || id >= t.Size() {
		return false
	}
	token, ok := t.added.byID[int32(id)]
	return ok && token.Special
}

// EndTokens returns the ids that end a text: first the tokenizer's own end token, then those
// that the model's generation settings add.
func (t *Tokenizer) EndTokens() []int { return slices.Clone(t.settings.ends) }
