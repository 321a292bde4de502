package generate

import (
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/internal/tokenizertest"
	"github.com/fusegrad/fusegrad/nn/tokenizer"
)

func TestTextIsTheTokensInWholeCharacters(t *testing.T) {
	folder := t.TempDir()
	tokenizertest.Write(t, folder)
	model := modelOf(t, strings.Replace(modeltest.Config("qwen2"), `"vocab_size": 96`, `"vocab_size": 259`, 1))
	words := must(tokenizer.Load(t.Context(), folder))
	g := newGenerator(t, model, WithTokenizer(words))
	text := func(r Request) (whole string, tokens []int, last Piece) {
		for piece, err := range g.Text(t.Context(), r) {
			require.NoError(t, err)
			require.True(t, utf8.ValidString(piece.Text))
			require.Empty(t, last.Reason)
			whole, last = whole+piece.Text, piece
			if piece.Reason == "" {
				require.Negative(t, piece.LogProb)
				tokens = append(tokens, piece.Token)
			}
		}
		require.Equal(t, -1, last.Token)
		return whole, tokens, last
	}
	for seed := range 8 {
		r := sampled(seed, 4, 60)
		r.Temperature = 10
		whole, tokens, last := text(r)
		require.Equal(t, must(collect(t, g, r)), tokens)
		require.Equal(t, must(words.Decode(tokens)), whole)
		require.Equal(t, Length, last.Reason)

		characters := []rune(whole)
		r.Stop = []string{string(characters[len(characters)-2:]) + "never", string(characters[20:23])}
		before, _, _ := strings.Cut(whole, r.Stop[1])
		cut, _, last := text(r)
		require.Equal(t, []any{before, StopString}, []any{cut, last.Reason})
		r.Stop = r.Stop[:1]
		cut, _, _ = text(r)
		require.Equal(t, whole, cut, "what was held back comes at the end")

		r.StopTokens = []int{tokens[9]}
		_, fewer, last := text(r)
		require.Equal(t, []any{slices.Index(tokens, tokens[9]), EndToken}, []any{len(fewer), last.Reason})
	}
	for range g.Text(t.Context(), sampled(1, 4, 60)) {
		break // the runtime fails if the iterator goes on
	}
	for message, pieces := range map[string]func(func(Piece, error) bool){
		`generate.Text: its Stop[0] is ""`:             g.Text(t.Context(), Request{Prompt: []int{1}, Stop: []string{""}}),
		"generate.Text: the generator has no tokenize": newGenerator(t, model).Text(t.Context(), sampled(1, 1, 1)),
	} {
		var last error
		for _, err := range pieces {
			last = err
		}
		require.ErrorContains(t, last, message)
	}
}

func TestStopStringsAreFoundAcrossPieces(t *testing.T) {
	for _, c := range []struct{ stops, pieces, want string }{
		{"END", "a E|N|D b", "a ||!"},
		{"aab", "a|a|a|b", "||a|!"},
		{"END", "EN|Tire", "|ENTire"},
		{"cd,bcde", "abcdef", "a!"},
		{"é!", "è|é|?", "è||é?"},
	} {
		filter, got := stopFilter{stops: strings.Split(c.stops, ",")}, []string(nil)
		for piece := range strings.SplitSeq(c.pieces, "|") {
			sure, stopped := filter.pass(piece)
			got = append(got, sure+map[bool]string{true: "!"}[stopped])
		}
		require.Equal(t, c.want, strings.Join(got, "|"))
	}
}
