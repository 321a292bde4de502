package tokenizer_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/fusegrad/fusegrad/internal/tokenizertest"
	"github.com/fusegrad/fusegrad/nn/tokenizer"
)

// load opens "pieces", which is in the style of Llama 2, or "bytes", in that of Qwen.
func load(tb testing.TB, name string) *tokenizer.Tokenizer {
	tb.Helper()
	tok, err := tokenizer.Load(tb.Context(), filepath.Join("testdata", name))
	require.NoError(tb, err)
	return tok
}

func source(tb testing.TB, name string) string {
	tb.Helper()
	data, err := os.ReadFile(filepath.Join("testdata", name, "tokenizer.json"))
	require.NoError(tb, err)
	return string(data)
}

func loadFiles(t *testing.T, files map[string]string) (*tokenizer.Tokenizer, error) {
	t.Helper()
	folder := t.TempDir()
	for name, text := range files {
		require.NoError(t, os.WriteFile(filepath.Join(folder, name), []byte(text), 0o600))
	}
	return tokenizer.Load(t.Context(), folder)
}

func TestIDsAndTextsAreThoseThatPythonGave(t *testing.T) {
	for _, c := range []struct {
		file, text string
		ids        []int
		decoded    string
	}{
		{"pieces", "", []int{1}, "<s>"},
		{"pieces", "ab abc", []int{1, 11, 11, 8}, "<s> ab abc"},
		{"pieces", "  a", []int{1, 13, 10}, "<s>   a"},
		{"pieces", "\u00e9", []int{1, 5, 3, 4}, "<s> é"},
		{"pieces", "a\u4e2d\u4e2db", []int{1, 10, 0, 7}, "<s> a<unk>b"},
		{"pieces", "a</s>a", []int{1, 10, 2, 10}, "<s> a</s> a"},
		{"pieces", "caaaaa", []int{1, 5, 8, 15, 6}, "<s> caaaaa"},
		{"bytes", "", []int{}, ""},
		{"bytes", "ab ab's", []int{10, 11, 13}, "ab ab's"},
		{"bytes", "a   ab", []int{2, 12, 11}, "a   ab"},
		{"bytes", "11111", []int{14, 6, 14}, "11111"},
		{"bytes", "e\u0301", []int{15}, "é"},
		{"bytes", "a<|end|> \nb", []int{2, 16, 3}, "a<|end|>b"},
	} {
		tok := load(t, c.file)
		ids, err := tok.Encode(c.text)
		require.NoError(t, err)
		assert.Equal(t, c.ids, append([]int{}, ids...), "%s: %q", c.file, c.text)
		text, err := tok.Decode(c.ids)
		require.NoError(t, err)
		assert.Equal(t, c.decoded, text, "%s: %v", c.file, c.ids)
	}
}

func TestAStreamGivesWholeCharacters(t *testing.T) {
	for name, c := range map[string]struct {
		prompt, ids []int
		pieces      []string
	}{
		"pieces": {[]int{1, 10}, []int{11, 3, 4, 3}, []string{" ab", "", "é", ""}},
		"bytes":  {nil, []int{11, 7, 8, 7}, []string{" ab", "", "é", ""}},
	} {
		stream := load(t, name).NewStream(c.prompt)
		for i, id := range c.ids {
			piece, err := stream.Next(id)
			require.NoError(t, err)
			require.Equal(t, c.pieces[i], piece, name)
		}
		require.Equal(t, "\ufffd", stream.Flush(), name)
	}
}

func TestBadTextsAndIDsAreErrors(t *testing.T) {
	tok := load(t, "bytes")
	_, err := tok.Encode("ab\xe9")
	require.ErrorContains(t, err, "tokenizer.Encode: the text is not UTF-8: byte 2 is 0xe9")
	_, err = tok.Decode([]int{1, -100})
	require.ErrorContains(t, err, "id -100 at position 1")
}

func TestFilesSavedOnWindowsReadTheSame(t *testing.T) {
	text := strings.ReplaceAll(source(t, "pieces"), "\n", "\r\n")
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	require.NoError(t, err)
	for _, saved := range []string{"\ufeff" + text, wide} {
		tok, err := loadFiles(t, map[string]string{"tokenizer.json": saved})
		require.NoError(t, err)
		ids, err := tok.EncodeBare("ab ab")
		require.NoError(t, err)
		require.Equal(t, []int{11, 11}, ids)
	}
}

func TestWhatAFileLacksOrWeLackIsNamed(t *testing.T) {
	nested := strings.Repeat(`{"type": "Sequence", "normalizers": [`, 40) + strings.Repeat("]}", 40)
	for _, c := range []struct {
		old, new, want string
		unsupported    bool
	}{
		{`"BPE"`, `"Unigram"`, `model: type "Unigram"`, true},
		{`"BPE"`, `"BPE", "dropout": 0.1`, "dropout 0.1", true},
		{`"NFC"`, `"Lowercase"`, `normalizer: type "Lowercase"`, true},
		{`{"type": "NFC"}`, nested, "more than 32", false},
		{`"e": 9`, `"e": 2000000000`, `the id of "e" is 2000000000`, false},
		{`["a", "b"]`, `["a", "z"]`, "not in the vocab", false},
		{`{1,3}`, `(`, "pre_tokenizer", false},
	} {
		_, err := loadFiles(t, map[string]string{"tokenizer.json": strings.Replace(source(t, "bytes"), c.old, c.new, 1)})
		assert.ErrorContains(t, err, c.want)
		assert.Equal(t, c.unsupported, errors.Is(err, errors.ErrUnsupported), c.want)
	}
	_, err := loadFiles(t, map[string]string{"tokenizer.model": ""})
	require.ErrorContains(t, err, "only an older format")
}

func TestEndTokensComeFromTheFilesBeside(t *testing.T) {
	tok, err := loadFiles(t, map[string]string{
		"tokenizer.json":         source(t, "pieces"),
		"tokenizer_config.json":  `{"eos_token": {"content": "</s>"}, "add_bos_token": true}`,
		"generation_config.json": `{"eos_token_id": [8, 2]}`,
	})
	require.NoError(t, err)
	require.Equal(t, []int{2, 8}, tok.EndTokens())
}

func FuzzEncodeThenDecode(f *testing.F) {
	f.Add("Où <|im_end|>\r\n 👩‍👩‍👧\x00<|im_")
	tok := tokenizertest.Load(f)
	f.Fuzz(func(t *testing.T, text string) {
		ids, err := tok.Encode(text)
		require.Equal(t, utf8.ValidString(text), err == nil)
		if err == nil {
			back, err := tok.Decode(ids)
			require.NoError(t, err)
			require.Equal(t, text, back)
		}
	})
}

func FuzzLoad(f *testing.F) {
	f.Add(source(f, "pieces"), "ab é</s> c")
	f.Add(source(f, "bytes"), "ab's  11<|end|> e\u0301")
	f.Fuzz(func(t *testing.T, file, text string) {
		tok, err := loadFiles(t, map[string]string{"tokenizer.json": file})
		if err != nil {
			return
		}
		ids, _ := tok.Encode(text)
		for _, id := range ids {
			require.Less(t, id, tok.Size())
		}
		_, err = tok.Decode(ids)
		require.NoError(t, err)
	})
}

// A word with no spaces is the worst case of merging.
func BenchmarkEncodeOneWord(b *testing.B) {
	tok := load(b, "pieces")
	for name, size := range map[string]int{"100kB": 1e5, "1MB": 1e6} {
		b.Run(name, func(b *testing.B) {
			text := strings.Repeat("aaaab", size/5)
			b.SetBytes(int64(size))
			for b.Loop() {
				_, err := tok.Encode(text)
				require.NoError(b, err)
			}
		})
	}
}
