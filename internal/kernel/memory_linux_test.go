package kernel

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCgroupLimit(t *testing.T) {
	root := t.TempDir()
	for file, text := range map[string]string{
		"job/memory.max": "4096\n", "job/step/memory.max": "max\n", "memory/old/memory.limit_in_bytes": "512\n",
	} {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, file)), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(root, file), []byte(text), 0o600))
	}
	require.EqualValues(t, 4096, cgroupLimit(root, "0::/job/step\n"))
	require.EqualValues(t, 512, cgroupLimit(root, "3:cpu:/job\n2:memory:/old\n"))
	require.EqualValues(t, uint64(maxBytes), cgroupLimit(root, "0::/\n"))
}

func TestAllocHostRefusesWhatCannotFit(t *testing.T) {
	for _, shape := range [][]int{{1 << 22, 1 << 22}, {1 << 16, 1 << 16, 1 << 16, 1 << 16}} {
		_, err := AllocHost(Float32, shape...)
		require.ErrorIs(t, err, ErrTooLarge)
	}
	b, err := AllocHost(Float32, 8, 1<<20)
	require.NoError(t, err)
	require.Equal(t, 8<<20, b.Len)
}
