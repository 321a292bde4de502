package ops_test

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAProgramLinksOnlyWhatItUses(t *testing.T) {
	if _, err := exec.LookPath("go"); err != nil {
		t.Skip("skipping a test that needs the go command")
	}
	imports := func(packages ...string) string {
		list, err := exec.CommandContext(t.Context(), "go", append([]string{"list", "-deps"}, packages...)...).Output()
		require.NoError(t, err)
		return string(list)
	}
	everything, ofOps := imports("../examples/finetune"), imports(".")
	for _, name := range []string{"net/http\n", "/regexp2", "/mmap-go", "/progressbar", "/purego", "/internal/mpi\n", "/internal/cuda\n"} {
		require.Contains(t, everything, name)
		require.NotContains(t, ofOps, name)
	}
	require.NotContains(t, imports("../nn/..."), "/internal/cuda\n", "the GPU's kernels come only with ops/cuda")
}
