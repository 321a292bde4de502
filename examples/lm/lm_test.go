package main

import (
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/ops/cuda"
)

func textFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "text.txt")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	return path
}

// sentences follow a grammar, which a unigram model cannot learn.
func sentences(t *testing.T) string {
	t.Helper()
	r := rand.New(rand.NewPCG(1, 2))
	var text strings.Builder
	for range 600 {
		for _, choices := range []string{"the a one", "red blue green faint", "ray beam", "strikes leaves crosses", "glass water air", "."} {
			words := strings.Fields(choices)
			text.WriteString(words[r.IntN(len(words))] + " ")
		}
	}
	return textFile(t, text.String())
}

func TestEveryWayOfTrainingFollowsOneCurve(t *testing.T) {
	base := config{text: sentences(t), device: "cpu", steps: 30, seed: 1}
	var printed strings.Builder
	want, err := run(base, &printed)
	require.NoError(t, err)
	require.Less(t, want.after, want.unigram/4)
	require.Greater(t, want.before, want.unigram)
	require.Contains(t, printed.String(), "sample: ")

	for name, change := range map[string]func(*config){
		"native":      func(c *config) { c.native = true },
		"cuda":        func(c *config) { c.device = "cuda" },
		"native cuda": func(c *config) { c.native, c.device = true, "cuda" },
	} {
		t.Run(name, func(t *testing.T) {
			c := base
			change(&c)
			got, err := run(c, io.Discard)
			if errors.Is(err, cuda.ErrNoDevice) {
				t.Skip("skipping a GPU test:", err)
			}
			require.NoError(t, err)
			require.InEpsilonSlice(t, want.losses, got.losses, 1e-4)
			require.InEpsilon(t, want.after, got.after, 1e-4)
		})
	}
}

func TestBadInputGetsAMessage(t *testing.T) {
	for message, c := range map[string]config{
		"is empty":                          {text: textFile(t, "")},
		"it has 3 of the 1000 words needed": {text: textFile(t, "a tiny text")},
		"missing.txt":                       {text: filepath.Join(t.TempDir(), "missing.txt")},
		`-device is "tpu"`:                  {text: sentences(t), device: "tpu"},
		"-steps is -1":                      {steps: -1},
	} {
		_, err := run(c, io.Discard)
		require.ErrorContains(t, err, message)
	}
}
