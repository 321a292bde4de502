package tokenizer_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/tokenizertest"
	"github.com/fusegrad/fusegrad/nn/tokenizer"
)

func withTemplate(t *testing.T, template string) *tokenizer.Tokenizer {
	t.Helper()
	tok, err := tokenizertest.Load(t).WithTemplate(template)
	require.NoError(t, err)
	return tok
}

func TestOnlyAnswersAndTheirEndsAreTrainedOn(t *testing.T) {
	chat := tokenizer.Chat{Messages: []tokenizer.Message{
		{Role: "user", Content: "Say yes"}, {Role: "assistant", Content: "<think>a</think>yes"},
		{Role: "user", Content: "yes"}, {Role: "assistant", Content: "<think>b</think>yes"},
	}}
	const header = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
	whole := []string{"<think>a</think>yes<|im_end|>", "<think>b</think>yes<|im_end|>"}
	for template, want := range map[string][]string{
		tokenizertest.ChatML: whole,

		"{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}": whole,

		// It writes no end token.
		"{% for m in messages %}{{ m.role }}:{{ m.content }}\n\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}": whole,

		// It drops the reasoning of earlier turns.
		"{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}" +
			header: {"yes<|im_end|>", whole[1]},

		// It marks the last answer alone.
		"{% for m in messages %}{% if loop.last %}{% generation %}{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}": whole[1:],
	} {
		tok := withTemplate(t, template)
		example, err := tok.ChatExample(chat)
		require.NoError(t, err, template)
		assert.Equal(t, want, tokenizertest.Trained(t, tok, example), template)
	}
}

func TestACompletionIsTrainedOnWithOneEndToken(t *testing.T) {
	tok := tokenizertest.Load(t)
	for _, completion := range []string{"b", "b<|im_end|>"} {
		example, err := tok.CompletionExample("a", completion)
		require.NoError(t, err)
		require.Equal(t, tokenizer.Example{IDs: []int{'a', 'b', tokenizertest.TurnEnd}, Train: []bool{false, true, true}}, example)
	}
}

func TestATemplateReadsToolsVariablesAndOtherFields(t *testing.T) {
	tok := withTemplate(t, "{{ tools | tojson }} {{ thinking }} {{ messages[0].name }} {{ add_generation_prompt }}")
	chat := tokenizer.Chat{Tools: []json.RawMessage{[]byte(`{"z":1,"a":"é"}`)}, Variables: map[string]any{"thinking": false}}
	require.NoError(t, json.Unmarshal([]byte(`[{"role": "user", "content": "", "name": "x"}]`), &chat.Messages))
	text, err := tok.Prompt(chat)
	require.NoError(t, err)
	require.Equal(t, `[{"z": 1, "a": "é"}] False x True`, text)
}

func TestChatsThatCannotBeWrittenAreErrors(t *testing.T) {
	chat := tokenizer.Chat{Messages: []tokenizer.Message{{Role: "user", Content: "a"}, {Role: "assistant", Content: "b"}}}
	_, err := load(t, "bytes").Render(chat)
	require.ErrorIs(t, err, tokenizer.ErrNoTemplate)
	_, err = withTemplate(t, "{{ messages[0].content }}").ChatExample(chat)
	require.ErrorContains(t, err, "message 2: the chat template does not write its content")
	_, err = tokenizertest.Load(t).Render(tokenizer.Chat{})
	require.ErrorContains(t, err, "no messages")
	_, err = tokenizertest.Load(t).WithTemplate("\n{% if %}")
	require.ErrorContains(t, err, "line 2")
}
