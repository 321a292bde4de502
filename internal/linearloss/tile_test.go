package linearloss

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// casts is a back end that only notes its casts.
type casts []kernel.Cast

func (c *casts) Run(_ string, call kernel.Call) error {
	*c = append(*c, call.(kernel.Cast))
	return nil
}

// A GPU's threads run in no order, so a cast must write nothing that it or a later one reads.
func TestRoundingInPlaceOverwritesNoSum(t *testing.T) {
	const hidden = 3
	for _, classes := range []int{256, 261, 1026, 128256} {
		var steps casts
		h := headTile{r: &run{backend: &steps}, hidden: hidden, sums: gradientSums{inGradient: classesInGradient(classes)}}
		h.DW = kernel.Buffer{Type: kernel.BFloat16, Len: classes * hidden, Device: 256}
		h.roundInPlace()
		read, written := h.sumsInGradient(0, 1).Device, h.DW.Device
		for _, step := range steps {
			require.Equal(t, []uint64{read, written}, []uint64{step.Src.Device, step.Dst.Device})
			read, written = read+uint64(step.Src.Bytes()), written+uint64(step.Dst.Bytes())
			require.LessOrEqual(t, written, step.Src.Device)
		}
		require.Equal(t, h.DW.From(h.sums.inGradient*hidden).Device, written)
	}
}
