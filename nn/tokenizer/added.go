package tokenizer

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"
)

// An addedToken is matched in the text as a whole, before the model sees it.
type addedToken struct {
	Content    string `json:"content"`
	SingleWord bool   `json:"single_word"` // not inside a word
	LeftStrip  bool   `json:"lstrip"`      // it takes the white space before it
	RightStrip bool   `json:"rstrip"`      // and after it
	Normalized bool   `json:"normalized"`  // it is matched after the normalizer
	Special    bool   `json:"special"`

	id      int32
	matched string // Content, normalized if the token is
}

type addedTokens struct {
	raw, normalized trie
	ids             map[string]int32
	byID            map[int32]*addedToken
}

// newAddedTokens numbers the tokens as Python's library does, which takes no notice of the ids in the file:
// a token keeps its id in the vocabulary, or gets the next one after it.
func newAddedTokens(tokens []*addedToken, vocab map[string]int32, normalize normalizer) (*addedTokens, error) {
	added := &addedTokens{ids: map[string]int32{}, byID: map[int32]*addedToken{}}
	next := int32(len(vocab))
	for i, token := range tokens {
		if token == nil || token.Content == "" {
			continue
		}
		if len(token.Content) > maxStringBytes {
			return nil, fmt.Errorf("token %d has %d bytes, and the limit is %d", i, len(token.Content), maxStringBytes)
		}
		id, known := added.ids[token.Content]
		if !known {
			id, known = vocab[token.Content]
		}
		if !known {
			id = next
		}
		if id > maxID {
			return nil, fmt.Errorf("%q would have id %d, and the limit is %d", token.Content, id, maxID)
		}
		next = max(next, id+1)
		token.id, token.matched = id, token.Content
		added.ids[token.Content], added.byID[id] = id, token
		if !token.Normalized {
			added.raw.add(token)
			continue
		}
		p, err := normalize(newPiece(token.Content))
		if err != nil {
			return nil, err
		}
		token.matched = p.text
		added.normalized.add(token)
	}
	return added, nil
}

// A trie finds added tokens. Its nodes are numbers, and 0 is the root.
type trie struct {
	starts [256]bool
	edges  map[edge]int32
	tokens map[int32]*addedToken
}

type edge struct {
	node int32
	next byte
}

func (t *trie) add(token *addedToken) {
	if token.matched == "" {
		return
	}
	if t.edges == nil {
		t.edges, t.tokens = map[edge]int32{}, map[int32]*addedToken{}
	}
	t.starts[token.matched[0]] = true
	node := int32(0)
	for _, b := range []byte(token.matched) {
		child, ok := t.edges[edge{node, b}]
		if !ok {
			child = int32(len(t.edges) + 1)
			t.edges[edge{node, b}] = child
		}
		node = child
	}
	t.tokens[node] = token
}

// longest returns the longest token that text starts with, or nil.
func (t *trie) longest(text string) (token *addedToken) {
	if !t.starts[text[0]] {
		return nil
	}
	node := int32(0)
	for i := range len(text) {
		if node = t.edges[edge{node, text[i]}]; node == 0 {
			break
		}
		if found := t.tokens[node]; found != nil {
			token = found
		}
	}
	return token
}

// split passes the added tokens of a piece to emit, and the text between them to between.
func (t *trie) split(p piece, emit func(token), between func(piece) error) error {
	done := 0
	for at := 0; at < len(p.text); {
		token := t.longest(p.text[at:])
		if token == nil {
			at++
			continue
		}
		match := span{at, at + len(token.matched)}
		at = match.to
		if token.SingleWord && touchesWord(p.text, match) {
			continue
		}
		from := max(match.from, done)
		if token.LeftStrip {
			from = done + len(strings.TrimRightFunc(p.text[done:from], unicode.IsSpace))
		}
		if done < from {
			if err := between(p.slice(done, from)); err != nil {
				return err
			}
		}
		emit(p.token(token.id, match.from, match.to))
		if token.RightStrip {
			done = len(p.text) - len(strings.TrimLeftFunc(p.text[max(match.to, done):], unicode.IsSpace))
		} else {
			done = match.to
		}
	}
	if done == len(p.text) {
		return nil
	}
	return between(p.slice(done, len(p.text)))
}

func touchesWord(text string, match span) bool {
	before, _ := utf8.DecodeLastRuneInString(text[:match.from])
	after, _ := utf8.DecodeRuneInString(text[match.to:])
	return isWordCharacter(before) || isWordCharacter(after)
}
