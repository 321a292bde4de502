package linearloss

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func TestTheDefaultLimitFollowsTheDevice(t *testing.T) {
	for _, c := range []struct {
		onGPU         bool
		given, wanted int
	}{{false, 0, 32 << 20}, {true, 0, 512 << 20}, {true, 32 << 20, 32 << 20}} {
		s := Sizes{Rows: 16384, Heads: []HeadSizes{{Hidden: 768, Weights: kernel.BFloat16}}, Classes: 50257, Type: kernel.BFloat16, Limit: c.given}
		require.NoError(t, s.Check())
		s = s.on(c.onGPU)
		for _, w := range s.plan(traversal{loss: true, dx: 1, dw: 1}, s.Rows, false) {
			used := s.bytes(w, s.Rows, false)
			require.LessOrEqual(t, used, c.wanted, c)
			require.Greater(t, used, c.wanted/4, c)
		}
	}
}

func TestLargeHeadsTakeOneTraversalOnAGPU(t *testing.T) {
	half := HeadSizes{Hidden: 2048, Weights: kernel.BFloat16}
	for rows, heads := range map[int][]HeadSizes{2048: {{Hidden: 4096, Weights: kernel.Float32}}, 1024: {half, half}} {
		s := Sizes{Rows: 8192, Heads: heads, Classes: 128256, Type: kernel.BFloat16}.on(true)
		want := traversal{rows: rows, classes: s.Classes, loss: true, dx: 1, dw: 1}
		require.Equal(t, []traversal{want}, s.plan(traversal{loss: true, dx: 1, dw: 1}, s.Rows, false))
	}
}
