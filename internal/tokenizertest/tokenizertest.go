// Package tokenizertest writes a small tokenizer for tests that have no real model.
package tokenizertest

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"
	"unicode"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/nn/tokenizer"
)

// Each byte is its own id, and these follow.
const (
	EndOfText = 256 + iota // <|endoftext|>
	TurnStart              // <|im_start|>
	TurnEnd                // <|im_end|>, the end token
	Size
)

// ChatML is the tokenizer's chat template.
const ChatML = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}" +
	"{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

// Write puts tokenizer.json and tokenizer_config.json in a folder.
func Write(t testing.TB, folder string) {
	t.Helper()
	type object = map[string]any
	vocab := map[string]int{}
	unprintable := rune(0x100)
	for b := range rune(256) {
		if b == ' ' || !unicode.IsPrint(b) {
			vocab[string(unprintable)] = int(b)
			unprintable++
		} else {
			vocab[string(b)] = int(b)
		}
	}
	byteLevel := object{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}
	var added []object
	for i, content := range []string{"<|endoftext|>", "<|im_start|>", "<|im_end|>"} {
		added = append(added, object{"id": EndOfText + i, "content": content, "special": true,
			"single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
	}
	files := map[string]object{
		"tokenizer.json": {
			"version":       "1.0",
			"added_tokens":  added,
			"model":         object{"type": "BPE", "vocab": vocab, "merges": []string{}},
			"pre_tokenizer": byteLevel,
			"decoder":       byteLevel,
		},
		"tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": ChatML},
	}
	for name, file := range files {
		data, err := json.Marshal(file)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(filepath.Join(folder, name), data, 0o600))
	}
}

// Load returns the tokenizer that Write writes.
func Load(t testing.TB) *tokenizer.Tokenizer {
	t.Helper()
	folder := t.TempDir()
	Write(t, folder)
	tok, err := tokenizer.Load(t.Context(), folder)
	require.NoError(t, err)
	return tok
}

// Trained returns the text of each run of tokens that an example trains on.
func Trained(t testing.TB, tok *tokenizer.Tokenizer, example tokenizer.Example) (texts []string) {
	t.Helper()
	var run []int
	for i, id := range example.IDs {
		if !example.Train[i] {
			continue
		}
		run = append(run, id)
		if i+1 == len(example.IDs) || !example.Train[i+1] {
			text, err := tok.Decode(run)
			require.NoError(t, err)
			texts, run = append(texts, text), nil
		}
	}
	return texts
}
