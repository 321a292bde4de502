package corpus

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/unicode/norm"
)

func encoded(t *testing.T, enc encoding.Encoding, text string) []byte {
	t.Helper()
	data, err := enc.NewEncoder().Bytes([]byte(text))
	require.NoError(t, err)
	return data
}

func TestTextReadsTheSameHoweverItWasSaved(t *testing.T) {
	unicodeForms := []encoding.Encoding{
		unicode.UTF8, unicode.UTF8BOM,
		unicode.UTF16(unicode.LittleEndian, unicode.UseBOM), unicode.UTF16(unicode.BigEndian, unicode.UseBOM),
	}
	const french = "Le café est très chaud, dit-elle.\nIl y en a “pour tous”.\n"
	for _, text := range []string{french, "Свет идёт прямо.\nИ всё.\n", "一束光是直线传播的。\n是的。\n"} {
		for _, enc := range unicodeForms {
			for _, saved := range []string{text, strings.ReplaceAll(text, "\n", "\r\n"), strings.ReplaceAll(text, "\n", "\r"), norm.NFD.String(text)} {
				got, err := decode(encoded(t, enc, saved))
				require.NoError(t, err, "%v %q", enc, saved)
				require.Equal(t, text, got, enc)
			}
		}
	}
}

func TestWhatIsNotTextIsRefused(t *testing.T) {
	noise := make([]byte, 4096)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	for _, data := range [][]byte{
		noise, make([]byte, 100),
		encoded(t, charmap.Windows1251, "Свет идёт прямо."), encoded(t, charmap.Windows1252, "Le café est chaud."),
		encoded(t, unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM), "No mark."),
	} {
		_, err := decode(data)
		require.ErrorIs(t, err, errNotText)
	}
	for _, data := range []string{"", " \r\n", "\xef\xbb\xbf", "\xff\xfe"} {
		_, err := decode([]byte(data))
		require.EqualError(t, err, "is empty")
	}
}

func TestWordsInAnyScript(t *testing.T) {
	for text, want := range map[string]string{
		"It's _the_ 'Light', 42°.": "it's|the|'|light|'|,|42|°|.",
		"Свет идёт":                "свет|идёт",
		"प्रकाश की किरण":           "प्रकाश|की|किरण",
		"光は go 直線。":                "光|は|go|直|線|。",
		"ที่นี่":                   "ที่|นี่",
	} {
		require.Equal(t, want, strings.Join(Words(text), "|"))
	}
	require.Equal(t, "a, b.光線", Join([]string{"a", ",", "b", ".", "光", "線"}))
}

func TestVocabularyKeepsTheCommonestWords(t *testing.T) {
	v := NewVocabulary(strings.Fields("c c b b a a a once"), 3)
	require.Equal(t, []string{"<unknown>", "a", "b"}, v.Words)
	require.Equal(t, []int{1, Unknown, Unknown}, []int{v.ID("a"), v.ID("c"), v.ID("once")})
}
