package cuda

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCUBLASIsLookedForWhereInstallersPutIt(t *testing.T) {
	t.Setenv(cublasVariable, "")
	for _, c := range [][2]string{
		{"CUDA_HOME", "lib64/libcublas.so.12"},
		{"CUDA_PATH", "targets/x86_64-linux/lib/libcublas.so.13"},
		{"CONDA_PREFIX", "lib/libcublas.so.12"},
		{"VIRTUAL_ENV", "lib/python3.12/site-packages/nvidia/cublas/lib/libcublas.so.12"},
		{"VIRTUAL_ENV", "lib/python3.13/site-packages/nvidia/cu13/lib/libcublas.so.13"},
	} {
		prefix := t.TempDir()
		path := filepath.Join(prefix, c[1])
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, nil, 0o644))
		t.Setenv(c[0], prefix)
		require.Contains(t, cublasCandidates(), path)
	}
}

func TestMissingCUBLASSaysHowToGetIt(t *testing.T) {
	path := filepath.Join(t.TempDir(), "libcublas.so.12")
	t.Setenv(cublasVariable, path)
	require.Equal(t, []string{path}, cublasCandidates())
	_, err := openCUBLAS(0, cublasCandidates())
	require.ErrorContains(t, err, "pip install nvidia-cublas")
}
