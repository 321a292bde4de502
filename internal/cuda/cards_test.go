//go:build linux && (amd64 || arm64)

package cuda

import (
	"bytes"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/dynlib"
	"github.com/fusegrad/fusegrad/internal/dynlib/dynlibtest"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

func fakeVersion(t *testing.T, version int32) {
	dynlibtest.Replace(t, cuDriverGetVersion, func(to *int32) int { *to = version; return 0 })
}

func TestAnOldDriverIsToldByItsVersion(t *testing.T) {
	fakeVersion(t, 11040)
	err := startDriver(func(funcs ...*dynlib.Func) error {
		if slices.Contains(funcs, cuTensorMapEncode) { // new in 12.0
			return errors.New("undefined symbol")
		}
		return nil
	})
	require.EqualError(t, err, "the driver supports CUDA 11.4; want 12.0 (driver 525) or later")
}

func TestCUBLAS13IsPassedOverWhereItCannotServe(t *testing.T) {
	folder := t.TempDir()
	link := filepath.Join(folder, "libcublas.so")
	require.NoError(t, os.WriteFile(link+".13.1.0", nil, 0o644))
	require.NoError(t, os.Symlink(link+".13.1.0", link))
	t.Setenv(cublasLibrary.variable, link)
	for _, c := range []struct {
		card
		driver   int32
		obstacle string
	}{
		{v100, 13000, "a GPU of compute capability 7.0 needs cuBLAS 12"},
		{h100, 12080, "this driver needs cuBLAS 12"},
		{t4, 13000, ""},
	} {
		d, _ := openFake(t, c.card)
		fakeVersion(t, c.driver)
		_, err := d.findCUBLAS()
		require.ErrorContains(t, err, c.obstacle)
		require.Equal(t, c.obstacle == "", strings.Contains(err.Error(), link), "whether it was tried: %v", err)
	}
	require.Equal(t, []string{"libcublas.so.12"}, slices.DeleteFunc(slices.Clone(cublasLibrary.names), isCUBLAS13))
}

// attend runs both passes, and returns the sources of their kernels.
func (f *fakeDriver) attend(d *Device, stored kernel.Type, dim int) (forward, backward string) {
	f.t.Helper()
	b := kernel.Buffer{Type: stored, Len: 128 * dim, Device: 1 << 30}
	a := kernel.Attention{
		AttentionArgs: kernel.AttentionArgs{Batch: 1, Heads: 1, KeyHeads: 1, Queries: 128, Keys: 128, Dim: dim, Scale: 1, Q: b, K: b, V: b},
		Out:           b, Saved: b.As(stored.Compute()),
	}
	before := len(f.launched)
	require.NoError(f.t, d.Run("", a))
	forward, _, _ = strings.Cut(f.launched[before], ":")
	return forward, f.lastSource(d, kernel.AttentionGrad{Attention: a, DOut: b, DQ: b, DK: b, DV: b})
}

func (f *fakeDriver) lastSource(d *Device, c kernel.Call) string {
	f.t.Helper()
	require.NoError(f.t, d.Run("", c))
	source, _, _ := strings.Cut(f.launched[len(f.launched)-1], ":")
	return source
}

func TestAttentionFitsTheSharedMemoryOfEveryCard(t *testing.T) {
	for c, want := range map[card][3]string{
		v100:           {"attention", "attention", "attention"},
		t4:             {"attention", "attention", "attention"},
		a100:           {"flash80-64", "flash80-128", "attention"},
		rtx3090:        {"flash80-64", "flash80-128", "attention"},
		rtx5090:        {"flash80-64", "flash80-128", "attention"},
		h100:           {"pipeline-64", "pipeline-128", "flash90-256"},
		{8, 6, 99, 98}: {"flash80-64", "attention", "attention"}, // no such card: the widest kernel just misses
	} {
		d, f := openFake(t, c)
		for i, dim := range []int{64, 128, 256} {
			forward, backward := f.attend(d, kernel.Float16, dim)
			forward, backward = strings.Replace(forward, "forward", "", 1), strings.Replace(backward, "backward", "", 1)
			require.Equal(t, [2]string{want[i], want[i]}, [2]string{forward, backward}, "%v, heads of %d", c, dim)
		}
		f.attend(d, kernel.Float64, 256)
	}
}

func TestARefusedTMADescriptorFallsBackWithOneWarning(t *testing.T) {
	var log bytes.Buffer
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&log, nil)))
	d, f := openFake(t, h100)
	b := kernel.Buffer{Type: kernel.Float16, Len: 64 * 64, Device: 1 << 30}
	segments := kernel.Segments{Rows: 64, Weights: 1, Bounds: kernel.Buffer{Type: kernel.Int32, Len: 1, Device: 1 << 31}}
	products := []kernel.Call{
		kernel.SegmentMatMul{Segments: segments, K: 64, N: 64, X: b, W: b, Y: b},
		kernel.SegmentWeightGrad{Segments: segments, K: 64, N: 64, A: b, B: b, DW: b},
	}
	for _, c := range products {
		require.Equal(t, "sm90", f.lastSource(d, c))
	}
	require.Empty(t, log.String())

	f.on(cuTensorMapEncode, func() int { return statusInvalidValue })
	for _, c := range products {
		require.Equal(t, "sm80", f.lastSource(d, c))
	}
	for dim, want := range map[int]string{64: "flash80-64", 128: "flash80-128", 256: "attention"} {
		forward, backward := f.attend(d, kernel.Float16, dim)
		require.Equal(t, [2]string{want, want}, [2]string{forward, backward})
	}
	require.Equal(t, 1, strings.Count(log.String(), "refused a TMA descriptor"))
}
