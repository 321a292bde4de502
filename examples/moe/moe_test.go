package main

import (
	"errors"
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/ops/cuda"
)

func TestTheMixtureLearnsWhatOneExpertCannotAndStaysBalanced(t *testing.T) {
	for _, name := range []string{"cpu", "cuda"} {
		t.Run(name, func(t *testing.T) {
			mixture, err := run(config{device: name, experts: 8, topK: 2, steps: 300, balance: 0.05}, io.Discard)
			if errors.Is(err, cuda.ErrNoDevice) {
				t.Skip("skipping a GPU test:", err)
			}
			require.NoError(t, err)
			single, err := run(config{device: name, experts: 1, topK: 1, steps: 300}, io.Discard)
			require.NoError(t, err)
			require.Less(t, mixture.loss.Data(), single.loss.Data().(float32)/2)
			require.Greater(t, slices.Min(mixture.shares()), 0.05)
		})
	}
}
