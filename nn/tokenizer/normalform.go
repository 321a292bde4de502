package tokenizer

import (
	"cmp"
	"slices"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
	"golang.org/x/text/unicode/rangetable"
)

// normalForm is NFC or NFKC as Python's library computes it. Package norm alone would differ twice:
// it breaks a run of more than 30 marks with U+034F, and it knows characters from after Unicode 9.
type normalForm struct{ whole, decomposed norm.Form }

var unicode9 = rangetable.Assigned("9.0.0")

// A character has a combining class, which is 0 for all but marks.
type character struct {
	r      rune
	origin int32
	class  uint8
}

func (f normalForm) apply(p piece) (piece, error) {
	if f.whole.QuickSpanString(p.text) == len(p.text) {
		return p, nil
	}
	characters := f.decompose(p)
	sortMarks(characters)
	out := newPieceBuilder(len(p.text))
	for _, c := range compose(characters) {
		out.write(string(c.r), c.origin)
	}
	return out.piece(), nil
}

func (f normalForm) decompose(p piece) (characters []character) {
	for i, r := range p.text {
		if r < utf8.RuneSelf || !unicode.Is(unicode9, r) {
			characters = append(characters, character{r: r, origin: p.origin[i]})
			continue
		}
		parts := f.decomposed.String(string(r))
		for j, part := range parts {
			characters = append(characters, character{part, p.origin[i], norm.NFD.PropertiesString(parts[j:]).CCC()})
		}
	}
	return characters
}

// sortMarks orders each run of marks by class.
func sortMarks(characters []character) {
	for from := 0; from < len(characters); {
		to := from
		for to < len(characters) && characters[to].class != 0 {
			to++
		}
		slices.SortStableFunc(characters[from:to], func(a, b character) int { return cmp.Compare(a.class, b.class) })
		from = to + 1
	}
}

// compose joins each character to the last one of class 0, where Unicode has one for both and none between blocks it.
func compose(characters []character) []character {
	out := characters[:0]
	base := -1
	for _, c := range characters {
		last := len(out) - 1
		if base >= 0 && (base == last || out[last].class < c.class) {
			if both, ok := composite(out[base].r, c.r); ok {
				out[base].r = both
				continue
			}
		}
		if c.class == 0 {
			base = len(out)
		}
		out = append(out, c)
	}
	return out
}

func composite(a, b rune) (rune, bool) {
	if b < utf8.RuneSelf || !unicode.Is(unicode9, a) || !unicode.Is(unicode9, b) {
		return 0, false
	}
	both := norm.NFC.String(string([]rune{a, b}))
	r, size := utf8.DecodeRuneInString(both)
	return r, size == len(both)
}
