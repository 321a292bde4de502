package finetune

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/fusegrad/fusegrad/internal/tokenizertest"
)

func newEncoder(tb testing.TB) *encoder {
	return &encoder{tokenizer: tokenizertest.Load(tb), vocabulary: tokenizertest.Size}
}

// read returns the text of each example of a file, with brackets around what is trained on.
func read(t *testing.T, e *encoder, name, text string) (texts []string, err error) {
	t.Helper()
	f, err := parseDataFile(name, []byte(text))
	if err != nil {
		return nil, err
	}
	examples, err := e.file(t.Context(), f)
	for _, x := range examples {
		var ids []int
		for i, id := range x.ids {
			if x.train[i] && (i == 0 || !x.train[i-1]) {
				ids = append(ids, '[')
			}
			ids = append(ids, int(id))
			if x.train[i] && (i+1 == len(x.ids) || !x.train[i+1]) {
				ids = append(ids, ']')
			}
		}
		text, err := e.tokenizer.Decode(ids)
		require.NoError(t, err)
		texts = append(texts, strings.NewReplacer("<|im_start|>", "^", "<|im_end|>", "$", "\n", " ").Replace(text))
	}
	return texts, err
}

const (
	user   = `{"role": "user", "content": "q"}`
	answer = `{"role": "assistant", "content": "a"}`
)

var records = map[string]string{
	`{"messages": [` + user + `,` + answer + `,` + user + `,` + answer + `], "id": 1}`:                             "^user q$ ^assistant [a$] ^user q$ ^assistant [a$] ",
	`{"messages": [` + user + `, {"role": "assistant", "content": "x", "weight": 0},` + user + `,` + answer + `]}`: "^user q$ ^assistant x$ ^user q$ ^assistant [a$] ",
	`{"prompt": [` + user + `,` + answer + `,` + user + `], "completion": [` + answer + `]}`:                       "^user q$ ^assistant a$ ^user q$ ^assistant [a$] ",
	`{"messages": [` + user + `, {"role": "assistant", "content": [{"type": "text", "text": "a"}]}]}`:              "^user q$ ^assistant [a$] ",
	`{"prompt": "q", "completion": "a", "messages": null}`:                                                         "q[a$]",
	`{"text": "é"}`: "[é$]",
}

func TestEachKindOfRecord(t *testing.T) {
	e := newEncoder(t)
	for record, want := range records {
		got, err := read(t, e, "data.jsonl", record)
		require.NoError(t, err, record)
		assert.Equal(t, []string{want}, got, record)
	}
}

func TestToolCallsReachTheTemplateAsObjects(t *testing.T) {
	e := newEncoder(t)
	var err error
	e.tokenizer, err = e.tokenizer.WithTemplate("{{ tools[0].name }} {{ mood }} {% for m in messages %}{{ m.role }}:{{ m.content }}" +
		"{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments.x }}{% endfor %}<|im_end|>{% endfor %}{{ 'assistant:' if add_generation_prompt }}")
	require.NoError(t, err)
	e.variables = map[string]any{"mood": "calm"}
	got, err := read(t, e, "data.jsonl", `{"tools": "[{\"name\": \"f\"}]", "chat_template_kwargs": {"mood": "glad"}, "messages": [`+user+
		`, {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": "{\"x\": 1}"}}]}]}`)
	require.NoError(t, err)
	require.Equal(t, []string{"f glad user:q$assistant:[f1$]"}, got)
}

func TestFilesAsPeopleSaveThemReadTheSame(t *testing.T) {
	const first, second = `{"text": "é\n"}`, `{"prompt": "q", "completion": "a"}`
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(first + "\r\n" + second + "\r\n")
	require.NoError(t, err)
	e := newEncoder(t)
	for _, text := range []string{
		first + "\n" + second,
		"\ufeff" + first + "\r\n\r\n  \r\n" + second + "\r\n\r\n",
		first + "\r" + second + "\r",
		wide,
		"[" + first + "," + second + "]",
		"[\n  " + strings.ReplaceAll(first, ": ", ":\n") + ",\n  " + second + "\n]\n",
	} {
		for _, name := range []string{"data.jsonl", "DATA.JSON", "data.txt"} {
			got, err := read(t, e, name, text)
			require.NoError(t, err, "%q", text)
			assert.Equal(t, []string{"[é $]", "q[a$]"}, got, "%q", text)
		}
	}
	got, err := read(t, e, "book.txt", "\ufeff[1] {a}\r\n\r\nb\r\n")
	require.NoError(t, err)
	require.Equal(t, []string{"[[1] {a}  b$]"}, got)
}

func TestABadRecordGivesItsLineAndCause(t *testing.T) {
	const good = `{"text": "a"}` + "\n\n"
	e := newEncoder(t)
	for text, want := range map[string]string{
		good + `{"text": "a"` + "\n" + good:                          "line 3: the record is not valid JSON",
		good + `{"instruction": "a", "output": "b"}`:                 `line 3: a record needs "messages", "prompt" and "completion", or "text", and this has ["instruction" "output"]`,
		good + `{"text": 4}`:                                         `line 3: "text" must be a string, and is 4`,
		good + `"a"`:                                                 "line 3: a record must be a JSON object",
		good + "{\"text\": \"caf\xe9\"}":                             "line 3 is not text in UTF-8",
		good + `{"messages": [` + user + `]}`:                        `line 3: "messages" has no answer`,
		good + `{"messages": [{"role": "gpt", "content": "a"}]}`:     `line 3: messages, item 1: "role" is "gpt"`,
		good + `{"messages": [` + user + `, {"role": "assistant"}]}`: `item 2: it has no "content"`,
		`[{"text": "a"}, {}]`:                                        "line 1, record 2",
		`[{"text": "a"}`:                                             "line 1",
		"[" + user + "]\n[" + user + "]":                             "line 2: more follows the array",
		`{"text": ` + strings.Repeat("[", 20000):                     "depth",
		"\n":                                                         "it is empty",
	} {
		_, err := read(t, e, "data.jsonl", text)
		assert.ErrorContains(t, err, want, "%.80s", text)
	}
	_, err := read(t, e, "data.CSV", "a,b")
	require.ErrorContains(t, err, "convert it to JSON Lines")
}

func FuzzRecords(f *testing.F) {
	for record := range records {
		f.Add(record)
	}
	e := newEncoder(f)
	f.Fuzz(func(t *testing.T, text string) {
		file, err := parseDataFile("data", []byte(text))
		if err != nil {
			return
		}
		examples, _ := e.file(t.Context(), file)
		for _, x := range fit(examples, 32, &Report{}) {
			require.LessOrEqual(t, x.positions(), 32)
			require.Positive(t, row{x}.targets())
		}
	})
}

// numbered trains on its tokens from some place on.
func numbered(first, length, trainFrom int) (x example) {
	for i := range length {
		x.ids, x.train = append(x.ids, int32(first+i)), append(x.train, i >= trainFrom)
	}
	return x
}

func TestLongExamplesAreCounted(t *testing.T) {
	text := numbered(0, 10, 0)
	text.isText = true
	var counts Report
	fitted := fit([]example{numbered(0, 5, 1), numbered(0, 6, 4), numbered(0, 9, 5), text}, 4, &counts)
	require.Equal(t, Report{Examples: 4, Cut: 1, Dropped: 1, Split: 1}, counts)
	require.Equal(t, 4+1+9, row(fitted).targets())
}

func TestPackingKeepsEveryTargetAndFillsTheRows(t *testing.T) {
	const length, apart = 100, 1000
	random := rand.New(rand.NewPCG(1, 2))
	var examples []example
	var want, got []int
	for i := range 500 {
		x := numbered(i*apart, 3+random.IntN(length-1), 2)
		examples = append(examples, x)
		for _, id := range x.ids[2:] {
			want = append(want, int(id))
		}
	}
	rows := pack(examples, length)
	require.Greater(t, float64(row(examples).positions()), 0.95*float64(len(rows)*length))
	ids, targets, documents := make([]int, length), make([]int, length), make([]int, length)
	for _, r := range rows {
		r.write(ids, targets, documents)
		for i, target := range targets {
			if target == ignored {
				continue
			}
			require.Equal(t, ids[i]+1, target)
			require.Equal(t, int(r[documents[i]].ids[0])/apart, target/apart)
			got = append(got, target)
		}
	}
	slices.Sort(got)
	require.Equal(t, want, got)
}
