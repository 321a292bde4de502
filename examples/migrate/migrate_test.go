package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestBothWaysLearnAlike(t *testing.T) {
	var out strings.Builder
	picture := filepath.Join(t.TempDir(), "graphs.svg")
	losses, err := run(&out, 50, picture)
	require.NoError(t, err)
	require.Less(t, losses[0], float32(5), "guessing gives 6.2")
	require.InEpsilon(t, losses[0], losses[1], 1e-4)
	require.Contains(t, out.String(), "fused: LinearCrossEntropy")

	got, err := os.ReadFile(picture)
	require.NoError(t, err)
	want, err := os.ReadFile("../../docs/migrate.svg")
	require.NoError(t, err)
	require.Equal(t, string(want), string(got), "run go run ./examples/migrate -picture docs/migrate.svg")
}
