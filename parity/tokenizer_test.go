package parity

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/nn/tokenizer"
)

// fragments are joined at random into texts.
var fragments = []string{
	"the", " the", "The", " quick", "HTTPServer", "other", "it's", "I'LL", "'ſ", "'d", "e", "ee", "a_b", "x",
	" ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000", "\u0085", "\u001c", "\u200b", "\ufeff", "\x00", "▁", "▁▁",
	"7", "2024", "3.14159", "١٢٣", "²", "Ⅷ", ".", "...", "!?", "/", "://", "{\"", "$", "<", "<0x41>", "\ufffd",
	"é", "e\u0301", "\u0323\u0307", "\u0307\u0323", "Å", "ﬁ", "ẛ", "\u0344", "क़", "\u1ac1", "\U00011935\U00011930", strings.Repeat("\u0301\u0316", 20),
	"Привет", "中", "中文分词", "こんにちは", "한국어", "\u1112\u1161\u11ab", "مرحبا", "नमस्ते", "ไทย", "\U0002EBF0",
	"😀", "👩‍👩‍👧", "🇫🇷", "❤️", "<s>", "</s>", "<unk>", "<|end|>", "<think>", "<|endoftext|>", "<|im_end|>", "<|im_",
}

func randomTexts(random *rand.Rand, count int) []string {
	texts := make([]string, count)
	for i := range texts {
		for range random.IntN(12) {
			texts[i] += fragments[random.IntN(len(fragments))]
		}
	}
	return texts
}

// everyCharacter puts each character of the planes in use where its class decides how the text is split.
func everyCharacter() (texts []string) {
	for first := rune(0); first < 0x34000; first += 256 {
		var text strings.Builder
		for r := first; r < first+256; r++ {
			if !unicode.Is(unicode.Cs, r) {
				text.WriteString(" " + string(r) + "'s" + string(r) + "\u0323")
			}
		}
		texts = append(texts, text.String())
	}
	return texts
}

func TestTokenizersGiveTheIDsAndTextsOfPython(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	request := struct {
		Folder               string
		Real                 map[string]string
		Corpus, Texts, Sweep []string
		Swept                []string
		IDs                  [][]int
	}{
		Folder: t.TempDir(), Real: map[string]string{},
		Corpus: randomTexts(random, 500), Texts: append(randomTexts(random, 2000), fragments...),
		Sweep: everyCharacter(), Swept: []string{"smollm2", "qwen", "tekken"},
	}
	for name, folder := range realModels(t) {
		request.Real["real "+name] = folder
	}
	for range 500 { // most of these spell no valid UTF-8, and some are beyond the vocabulary
		request.IDs = append(request.IDs, []int{random.IntN(950), random.IntN(260), random.IntN(260), random.IntN(260), random.IntN(950)})
	}
	type result struct {
		Folder  string
		IDs     [][]int
		Decoded []string
	}
	texts := slices.Concat(request.Texts, request.Sweep)
	for name, want := range askPython[map[string]result](t, "tokenizer.py", request) {
		t.Run(name, func(t *testing.T) {
			tok, err := tokenizer.Load(t.Context(), want.Folder)
			require.NoError(t, err)
			for i, ids := range want.IDs {
				got, err := tok.Encode(texts[i])
				require.NoError(t, err)
				require.True(t, slices.Equal(ids, got), "%+.200q:\nwant %.200s\ngot  %.200s", texts[i], fmt.Sprint(ids), fmt.Sprint(got))
			}
			for i, ids := range slices.Concat(request.IDs, want.IDs[:len(request.Texts)]) {
				got, err := tok.Decode(ids)
				require.NoError(t, err)
				require.Equal(t, want.Decoded[i], got, "%v", ids)
			}
		})
	}
}
