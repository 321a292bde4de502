//go:build unix

package tensorfile

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

var note = map[string]string{"key": "value"}

func TestAWriteFollowsLinksToAFileThatIsNotThereYet(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.MkdirAll("disk/runs", 0o755))
	links := map[string]string{"runs": "disk/runs", "latest": "runs/next", "disk/runs/next": "../target", "loop": "loop", "lost": "missing/target"}
	for link, target := range links {
		require.NoError(t, os.Symlink(target, link))
	}
	for range 2 {
		require.NoError(t, Write("latest", nil, note))
		metadata, err := ReadMetadata("disk/target")
		require.NoError(t, err)
		require.Equal(t, note, metadata)
	}
	require.EqualError(t, Write("loop", nil, note), "its links form a loop")
	require.ErrorIs(t, Write("lost", nil, note), os.ErrNotExist)
	for link, want := range links {
		target, err := os.Readlink(link)
		require.NoError(t, err)
		require.Equal(t, want, target)
	}
}

func TestAWriteKeepsTheOwnerAndTheMode(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, nil, 0o600))
	require.NoError(t, os.Chmod(path, 0o660))
	if err := os.Chown(path, 1234, 5678); err != nil {
		t.Skip("skipping a test that needs root:", err)
	}
	require.NoError(t, Write(path, nil, note))
	var stat syscall.Stat_t
	require.NoError(t, syscall.Stat(path, &stat))
	require.Equal(t, []int{1234, 5678, 0o660}, []int{int(stat.Uid), int(stat.Gid), int(stat.Mode & 0o777)})
}

func TestAPipeCanBeRead(t *testing.T) {
	t.Chdir(t.TempDir())
	b := kernel.NewHost(kernel.Float32, 1)
	b.SetFloat(0, 7)
	require.NoError(t, Write("file", map[string]Tensor{"a": {Buffer: b}}, nil))
	data, err := os.ReadFile("file")
	require.NoError(t, err)
	require.NoError(t, syscall.Mkfifo("pipe", 0o600))
	written := make(chan error, 1)
	go func() { written <- os.WriteFile("pipe", data, 0) }()
	require.NoError(t, Read("pipe", func(f *File) (err error) {
		b, err = f.Tensor("a", kernel.Float64, nil)
		return err
	}))
	require.NoError(t, <-written)
	require.Equal(t, []float64{7}, kernel.Elements[float64](b))
}
