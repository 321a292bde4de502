package cuda

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func TestMixedProductsAreRefused(t *testing.T) {
	wide, narrow := kernel.Buffer{Type: kernel.Float32, Len: 1}, kernel.Buffer{Type: kernel.BFloat16, Len: 1}
	for _, c := range []kernel.Call{
		kernel.SegmentMatMul{X: wide, W: narrow, Y: wide},
		kernel.SegmentWeightGrad{A: wide, B: wide, DW: narrow},
	} {
		require.ErrorIs(t, new(Device).Run("", c), errors.ErrUnsupported, "%+v", c)
	}
}
