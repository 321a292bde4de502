package tensorfile

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func FuzzParse(f *testing.F) {
	path := filepath.Join(f.TempDir(), "seed")
	require.NoError(f, Write(path, map[string]Tensor{
		"a": {kernel.NewHost(kernel.Float16, 6), []int{2, 3}}, "b": {Buffer: kernel.NewHost(kernel.Int64, 1)},
	}, map[string]string{"key": "value"}))
	seed, err := os.ReadFile(path)
	require.NoError(f, err)
	for size := range len(seed) + 1 {
		f.Add(seed[:size])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		file, err := Parse(data)
		if len(data) <= len(seed) && string(data) == string(seed[:len(data)]) {
			require.Equal(t, len(data) == len(seed), err == nil, "only the whole file opens")
		}
		if err != nil {
			return
		}
		if a, err := file.Tensor("a", kernel.Float32, []int{2, 3}); err == nil {
			require.Equal(t, 24, a.Bytes())
		}
		if b, err := file.Tensor("b", kernel.Int64, nil); err == nil {
			require.Equal(t, 8, b.Bytes())
		}
	})
}
