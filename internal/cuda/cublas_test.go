package cuda

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCUBLASIsLookedForWhereInstallersPutIt(t *testing.T) {
	t.Setenv(cublasLibrary.variable, "")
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
		require.Contains(t, cublasLibrary.candidates(), path)
	}
}

func TestMissingCUBLASSaysHowToGetIt(t *testing.T) {
	path := filepath.Join(t.TempDir(), "libcublas.so.12")
	t.Setenv(cublasLibrary.variable, path)
	require.Equal(t, []string{path}, cublasLibrary.candidates())
	_, err := openCUBLAS(0, cublasLibrary.candidates())
	require.ErrorContains(t, err, "pip install nvidia-cublas")
}
