package corpus

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// unspaced reports whether r is of a script that puts no spaces between words.
func unspaced(r rune) bool {
	return r >= 0xe00 && (r >= 0x3000 && r <= 0x30ff || r >= 0xff00 && r <= 0xffef ||
		unicode.In(r, unicode.Han, unicode.Thai, unicode.Lao, unicode.Khmer, unicode.Myanmar, unicode.Tibetan))
}

// Words cuts text into lower-case words and marks of punctuation. In a script
// without spaces each character is a word.
func Words(text string) (words []string) {
	text = strings.ToLower(text)
	start, open := -1, false // open says that letters may join the word that began at start
	for i, r := range text + " " {
		letter := (unicode.IsLetter(r) || unicode.IsNumber(r)) && !unspaced(r)
		attaches := unicode.IsMark(r) || unicode.Is(unicode.Join_Control, r)
		if start >= 0 && (attaches || open && (letter || isApostrophe(r, text[min(i+utf8.RuneLen(r), len(text)):]))) {
			continue
		}
		if start >= 0 {
			words = append(words, text[start:i])
		}
		start, open = i, letter
		if unicode.IsSpace(r) || !unicode.IsGraphic(r) || r == '_' {
			start = -1
		}
	}
	return words
}

func isApostrophe(r rune, rest string) bool {
	next, _ := utf8.DecodeRuneInString(rest)
	return (r == '\'' || r == '’') && unicode.IsLetter(next)
}

// Join undoes [Words], apart from the case.
func Join(words []string) string {
	var text strings.Builder
	for i, word := range words {
		first, _ := utf8.DecodeRuneInString(word)
		if i > 0 && !unspaced(first) && !strings.ContainsRune(",.;:!?)]", first) {
			text.WriteByte(' ')
		}
		text.WriteString(word)
	}
	return text.String()
}

// Unknown is the id of every word that a vocabulary lacks.
const Unknown = 0

// Vocabulary numbers words.
type Vocabulary struct {
	Words []string
	ids   map[string]int
}

// NewVocabulary keeps the commonest words that occur twice or more, up to size with [Unknown].
func NewVocabulary(words []string, size int) Vocabulary {
	counts := map[string]int{}
	for _, w := range words {
		counts[w]++
	}
	maps.DeleteFunc(counts, func(_ string, n int) bool { return n < 2 })
	common := slices.SortedFunc(maps.Keys(counts), func(a, b string) int {
		return cmp.Or(cmp.Compare(counts[b], counts[a]), cmp.Compare(a, b))
	})
	return VocabularyOf(append([]string{"<unknown>"}, common[:min(len(common), size-1)]...))
}

// VocabularyOf numbers words as they are listed.
func VocabularyOf(words []string) Vocabulary {
	v := Vocabulary{Words: words, ids: map[string]int{}}
	for id, w := range v.Words {
		v.ids[w] = id
	}
	return v
}

// ID is the number of a word.
func (v Vocabulary) ID(word string) int { return v.ids[word] }

// DrawKnown draws from the probabilities of all words but the unknown one.
func DrawKnown(random *rand.Rand, p []float32) int {
	rest := random.Float32() * (1 - p[Unknown])
	for id := len(p) - 1; id > Unknown+1; id-- {
		rest -= p[id]
		if rest < 0 {
			return id
		}
	}
	return Unknown + 1
}
