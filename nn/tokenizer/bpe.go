package tokenizer

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"
)

// modelFile is the model of a tokenizer.json. Its lists are read once the type is known, since they differ by type.
type modelFile struct {
	Type         string          `json:"type"`
	Vocab        json.RawMessage `json:"vocab"`
	Merges       json.RawMessage `json:"merges"`
	Unknown      *string         `json:"unk_token"`
	FuseUnknown  bool            `json:"fuse_unk"`
	ByteFallback bool            `json:"byte_fallback"`
	IgnoreMerges bool            `json:"ignore_merges"`
	Dropout      float64         `json:"dropout"`
	Prefix       string          `json:"continuing_subword_prefix"`
	Suffix       string          `json:"end_of_word_suffix"`
}

// none stands where there is no id, or no symbol.
const none = -1

// bpe is a byte-pair encoding. It splits a word into characters, and joins neighbours in the order of its merges.
type bpe struct {
	vocab        map[string]int32
	merges       map[[2]int32]merge
	bytes        [256]int32 // the ids of <0x00> to <0xFF>, which spell a character that the vocabulary lacks
	unknown      int32
	fuseUnknown  bool // one unknown token stands for a run of characters
	ignoreMerges bool // a word that is in the vocabulary is one token
}

type merge struct{ rank, id int32 }

func newBPE(file modelFile) (*bpe, error) {
	switch {
	case file.Type != "BPE" && file.Type != "":
		return nil, unsupported("type %q", file.Type)
	case file.Vocab == nil || file.Merges == nil:
		return nil, errors.New("it needs a vocab and merges")
	case file.Dropout != 0:
		return nil, unsupported("dropout %v", file.Dropout)
	case file.Prefix != "":
		return nil, unsupported("continuing_subword_prefix %q", file.Prefix)
	case file.Suffix != "":
		return nil, unsupported("end_of_word_suffix %q", file.Suffix)
	}
	m := &bpe{unknown: none, fuseUnknown: file.FuseUnknown, ignoreMerges: file.IgnoreMerges}
	if err := json.Unmarshal(file.Vocab, &m.vocab); err != nil {
		return nil, fmt.Errorf("vocab: %w", err)
	}
	for token, id := range m.vocab {
		if id < 0 || id > maxID {
			return nil, fmt.Errorf("vocab: the id of %q is %d, outside [0, %d]", token, id, maxID)
		}
	}
	if err := m.readMerges(file.Merges); err != nil {
		return nil, fmt.Errorf("merges: %w", err)
	}
	if file.Unknown != nil {
		m.unknown = m.id(*file.Unknown)
	}
	for b := range m.bytes {
		m.bytes[b] = none
		if file.ByteFallback {
			m.bytes[b] = m.id(fmt.Sprintf("<0x%02X>", b))
		}
	}
	return m, nil
}

func (m *bpe) id(token string) int32 {
	if id, ok := m.vocab[token]; ok {
		return id
	}
	return none
}

// readMerges takes pairs, or strings with a space between the two tokens as older files have them.
func (m *bpe) readMerges(data json.RawMessage) error {
	var pairs [][]string
	if firstItem := bytes.TrimSpace(data[1:]); bytes.HasPrefix(firstItem, []byte(`"`)) {
		var lines []string
		if err := json.Unmarshal(data, &lines); err != nil {
			return err
		}
		for _, line := range lines {
			if !strings.HasPrefix(line, "#version") {
				pairs = append(pairs, strings.Split(line, " "))
			}
		}
	} else if err := json.Unmarshal(data, &pairs); err != nil {
		return err
	}
	m.merges = make(map[[2]int32]merge, len(pairs))
	for rank, pair := range pairs {
		if len(pair) != 2 {
			return fmt.Errorf("%q is not a pair", pair)
		}
		left, right, both := m.id(pair[0]), m.id(pair[1]), m.id(pair[0]+pair[1])
		if left == none || right == none || both == none {
			return fmt.Errorf("%q needs a token that is not in the vocab", pair)
		}
		m.merges[[2]int32{left, right}] = merge{int32(rank), both}
	}
	return nil
}

// A unit is a token of a word that is being merged. Units form a linked list.
type unit struct {
	id         int32 // none, once it has been merged into the one before
	from, to   int32
	prev, next int32
}

// mergeScratch is the memory that one word after another uses.
type mergeScratch struct {
	units []unit
	queue mergeQueue
}

// encode calls emit for each token of a word.
func (m *bpe) encode(word piece, scratch *mergeScratch, emit func(token)) {
	if m.ignoreMerges {
		if id := m.id(word.text); id != none {
			emit(word.token(id, 0, len(word.text)))
			return
		}
	}
	scratch.units = m.characters(word.text, scratch.units[:0])
	m.merge(scratch.units, &scratch.queue)
	for _, u := range scratch.units {
		if u.id != none {
			emit(word.token(u.id, int(u.from), int(u.to)))
		}
	}
}

// characters appends the units that a word starts as. With no unknown token, a character that has no id is dropped.
func (m *bpe) characters(word string, units []unit) []unit {
	add := func(id int32, from, to int) {
		n := int32(len(units))
		units = append(units, unit{id, int32(from), int32(to), n - 1, n + 1})
	}
	unknownEnd := none
	for from, r := range word {
		to := from + utf8.RuneLen(r)
		switch id := m.id(word[from:to]); {
		case id != none:
			add(id, from, to)
		case m.canSpell(word[from:to]):
			for at := from; at < to; at++ {
				add(m.bytes[word[at]], at, at+1)
			}
		case m.fuseUnknown && unknownEnd == from:
			units[len(units)-1].to, unknownEnd = int32(to), to
		case m.unknown != none:
			add(m.unknown, from, to)
			unknownEnd = to
		}
	}
	if len(units) > 0 {
		units[len(units)-1].next = none
	}
	return units
}

func (m *bpe) canSpell(character string) bool {
	for i := range len(character) {
		if m.bytes[character[i]] == none {
			return false
		}
	}
	return true
}

// merge joins neighbours, always the pair of the lowest rank, and of those the leftmost.
func (m *bpe) merge(units []unit, queue *mergeQueue) {
	mergeAt := func(left int32) (merge, bool) {
		if left == none || units[left].id == none || units[left].next == none {
			return merge{}, false
		}
		found, ok := m.merges[[2]int32{units[left].id, units[units[left].next].id}]
		return found, ok
	}
	offer := func(left int32) {
		if found, ok := mergeAt(left); ok {
			queue.push(found.rank, left)
		}
	}
	for left := range units {
		offer(int32(left))
	}
	for len(*queue) > 0 {
		rank, left := queue.pop()
		found, ok := mergeAt(left)
		if !ok || found.rank != rank { // one of the pair has been merged since
			continue
		}
		u, right := &units[left], &units[units[left].next]
		u.id, u.to, u.next = found.id, right.to, right.next
		right.id = none
		if u.next != none {
			units[u.next].prev = left
		}
		offer(u.prev)
		offer(left)
	}
}

// mergeQueue is a binary heap of a rank and a position in one number. container/heap would allocate for each.
type mergeQueue []int64

func (q *mergeQueue) push(rank, position int32) {
	heap := append(*q, int64(rank)<<32|int64(position))
	for i := len(heap) - 1; i > 0 && heap[i] < heap[(i-1)/2]; i = (i - 1) / 2 {
		heap[i], heap[(i-1)/2] = heap[(i-1)/2], heap[i]
	}
	*q = heap
}

func (q *mergeQueue) pop() (rank, position int32) {
	heap := *q
	top, last := heap[0], len(heap)-1
	heap[0] = heap[last]
	for i, child := 0, 1; child < last; i, child = child, 2*child+1 {
		if child+1 < last && heap[child+1] < heap[child] {
			child++
		}
		if heap[i] <= heap[child] {
			break
		}
		heap[i], heap[child] = heap[child], heap[i]
	}
	*q = heap[:last]
	return int32(top >> 32), int32(top)
}
