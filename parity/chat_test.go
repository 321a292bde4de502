package parity

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/tokenizertest"
	"github.com/fusegrad/fusegrad/nn/tokenizer"
)

// endsOfTurn names templates that have no generation marks.
var endsOfTurn = map[string]string{
	"smollm2": "<|im_end|>", "qwen2_5": "<|im_end|>", "qwen3": "<|im_end|>", "llama3": "<|eot_id|>", "llama3_2": "<|eot_id|>",
	"gemma3": "<end_of_turn>", "phi3": "<|end|>", "mistral": "</s>", "mistral_v2": "</s>",
}

func TestChatTemplatesRenderAsInTransformers(t *testing.T) {
	conversations, err := os.ReadFile("testdata/chats.json")
	require.NoError(t, err)
	var chats []tokenizer.Chat
	require.NoError(t, json.Unmarshal(conversations, &chats))
	type result struct {
		Folder            string
		Rendered, Prompts []*string // nil where the template refuses
		Masks             [][]bool  // of transformers, for the families' templates that have generation marks
	}
	request := map[string]any{"Folder": t.TempDir(), "Chats": json.RawMessage(conversations)}
	results := askPython[map[string]result](t, "chat.py", request)
	require.Contains(t, results, "qwen3")
	for name, want := range results {
		tok, err := tokenizer.Load(t.Context(), want.Folder)
		require.NoError(t, err, name)
		check := func(i int, want *string, render func(tokenizer.Chat) (string, error)) {
			got, err := render(chats[i])
			if want == nil {
				assert.Error(t, err, "%s, chat %d", name, i)
			} else if assert.NoError(t, err, "%s, chat %d", name, i) {
				assert.Equal(t, *want, got, "%s, chat %d", name, i)
			}
		}
		for i := range chats {
			check(i, want.Rendered[i], tok.Render)
			check(i, want.Prompts[i], tok.Prompt)
		}
		for i, mask := range want.Masks {
			if mask != nil {
				example, err := tok.ChatExample(chats[i])
				require.NoError(t, err, "%s, chat %d", name, i)
				assert.Equal(t, mask, example.Train, "%s, chat %d", name, i)
			}
		}
		if end, ok := endsOfTurn[name]; ok {
			example, err := tok.ChatExample(chats[2])
			require.NoError(t, err, name)
			answers := tokenizertest.Trained(t, tok, example)
			require.Len(t, answers, 3, name)
			assert.Equal(t, "In Japan."+end, strings.TrimSpace(answers[1]), name)
		}
	}
}

func TestTheInterpretersOwnCasesAreTrueOfJinja(t *testing.T) {
	data, err := os.ReadFile("../internal/jinja/testdata/cases.json")
	require.NoError(t, err)
	var file struct{ Cases [][2]string }
	require.NoError(t, json.Unmarshal(data, &file))
	outputs := askPython[[]string](t, "jinja.py", json.RawMessage(data))
	require.Len(t, outputs, len(file.Cases))
	for i, pair := range file.Cases {
		assert.Equal(t, outputs[i], pair[1], pair[0])
	}
}
