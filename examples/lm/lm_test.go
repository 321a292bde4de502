package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/mpi"
	"github.com/fusegrad/fusegrad/internal/mpitest"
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
	base := config{text: sentences(t), device: "cpu", dtype: "f32", steps: 30, seed: 1}
	var printed strings.Builder
	want, err := run(base, &printed)
	require.NoError(t, err)
	require.Less(t, want.after, want.unigram/4)
	require.Greater(t, want.before, want.unigram)
	require.Contains(t, printed.String(), "sample: ")

	for name, change := range map[string]func(*config){
		"native":      func(c *config) { c.native = true },
		"cuda":        func(c *config) { c.device = "cuda" },
		"bf16":        func(c *config) { c.dtype = "bf16" },
		"f16":         func(c *config) { c.dtype = "f16" },
		"bf16 cuda":   func(c *config) { c.dtype, c.device = "bf16", "cuda" },
		"f16 cuda":    func(c *config) { c.dtype, c.device = "f16", "cuda" },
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
			tolerance := map[bool]float64{true: 1e-4, false: 0.02}[c.dtype == "f32"]
			require.InEpsilonSlice(t, want.losses, got.losses, tolerance)
			require.InEpsilon(t, want.after, got.after, tolerance)
		})
	}
}

func TestRanksFollowTheCurveOfOneProcess(t *testing.T) {
	const wantVariable = "FUSEGRAD_TEST_LOSSES"
	c := config{text: sentences(t), device: "cpu", dtype: "f32", steps: 30, seed: 1}
	if cuda.Count() > 0 {
		c.device = "cuda"
	}
	o, err := run(c, io.Discard)
	require.NoError(t, err)
	losses := slices.Concat(o.losses, []float64{o.after})
	if mpi.Launched() {
		var want []float64
		require.NoError(t, json.Unmarshal([]byte(os.Getenv(wantVariable)), &want))
		require.InEpsilonSlice(t, want, losses, 1e-4)
		return
	}
	want, err := json.Marshal(losses)
	require.NoError(t, err)
	for _, ranks := range []int{3, 4} {
		output, err := mpitest.Launch(t, ranks, time.Minute, []string{wantVariable + "=" + string(want)})
		require.NoError(t, err, output)
		require.Equal(t, ranks, strings.Count(output, "PASS"), output)
	}
}

func TestBadInputGetsAMessage(t *testing.T) {
	for message, c := range map[string]config{
		"is empty":                          {text: textFile(t, "")},
		"it has 3 of the 1000 words needed": {text: textFile(t, "a tiny text")},
		"missing.txt":                       {text: filepath.Join(t.TempDir(), "missing.txt")},
		`-device is "tpu"`:                  {text: sentences(t), device: "tpu"},
		`-dtype is "f8"`:                    {dtype: "f8"},
		"-native cannot go with":            {dtype: "f16", native: true},
		"-steps is -1":                      {steps: -1},
	} {
		c.dtype = cmp.Or(c.dtype, "f32")
		_, err := run(c, io.Discard)
		require.ErrorContains(t, err, message)
	}
}
