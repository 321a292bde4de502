package main

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/nn/finetune"
	"github.com/fusegrad/fusegrad/ops/cuda"
)

// wholeCharacters is a terminal that refuses a write with part of a character.
type wholeCharacters struct{ text []byte }

func (w *wholeCharacters) Write(text []byte) (int, error) {
	if !utf8.Valid(text) {
		return 0, io.ErrShortWrite
	}
	w.text = append(w.text, text...)
	return len(text), nil
}

func command(t *testing.T, input string, args ...string) (text, notes string, err error) {
	t.Helper()
	if cuda.Count() > 0 {
		args = append([]string{"-device", "cuda"}, args...)
	}
	o, err := parse(args, io.Discard)
	if err != nil {
		return "", "", err
	}
	var out wholeCharacters
	var log strings.Builder
	err = run(t.Context(), o, strings.NewReader(input), &out, &log)
	return string(out.text), log.String(), err
}

func TestAChatAnswersAsItsAdapterWasTaught(t *testing.T) {
	model, adapter, data := modeltest.ChatFolder(t, "qwen2"), t.TempDir(), filepath.Join(t.TempDir(), "chats.jsonl")
	question := strings.Repeat("why ", 20)
	require.NoError(t, os.WriteFile(data, []byte(`{"messages": [{"role": "user", "content": "`+question+`"}, {"role": "assistant", "content": "é中"}]}`), 0o600))
	_, err := finetune.Run(t.Context(), finetune.Config{Model: model, Out: adapter, Data: data, Steps: 40, Recipe: finetune.Recipe{LearningRate: 0.01}})
	require.NoError(t, err)

	text, notes, err := command(t, question+"\r\n\r\nand?\r\n", "-model", model, "-adapter", adapter, "-chat", "-tokens", "9")
	require.NoError(t, err)
	require.True(t, strings.HasPrefix(text, "é中\n"), text)
	require.Regexp(t, `(?s) 0 of them cached.*tokens a second; ended by: end token.* [1-9]\d+ of them cached`, notes)
}

func TestSamplingStartsFromTheModelsSettings(t *testing.T) {
	model := modeltest.ChatFolder(t, "llama")
	complete := func(flags ...string) string {
		text, _, err := command(t, "", append(flags, "-model", model, "-prompt", "Once", "-tokens", "40", "-seed", "1")...)
		require.NoError(t, err)
		require.True(t, strings.HasPrefix(text, "Once"), text)
		return text
	}
	greedy, sampled := complete(), complete("-temperature", "2", "-top-k", "30")
	require.NotEqual(t, greedy, sampled)
	require.NoError(t, os.WriteFile(filepath.Join(model, "generation_config.json"), []byte(`{"do_sample": true, "temperature": 2, "top_k": 30}`), 0o600))
	require.Equal(t, sampled, complete())
	require.Equal(t, greedy, complete("-temperature", "0"))
}

func TestBadFlagsGetAMessage(t *testing.T) {
	model := modeltest.ChatFolder(t, "llama")
	for flags, want := range map[string]string{
		"":                       "give a -prompt",
		"hello":                  "give a prompt as",
		"-prompt a -system b":    "-system needs -chat",
		"-prompt a -top-p 2":     "TopP",
		"-prompt abc -context 2": "context",
	} {
		_, _, err := command(t, "", append([]string{"-model", model}, strings.Fields(flags)...)...)
		assert.ErrorContains(t, err, want)
	}
}
