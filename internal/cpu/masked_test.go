package cpu

import (
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// A result that is too large for the cache is written by other microkernels, hidden places included.
func TestAStreamedMaskedSoftMaxIsThatOfItsParts(t *testing.T) {
	const streamingWorkers = 9
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(streamingWorkers))
	for _, bounds := range []kernel.Bounds{{Causal: kernel.Causal{Queries: 128}}, {Causal: kernel.Causal{Queries: 2048}}} {
		side, o := bounds.Queries, operands{random: rand.New(rand.NewPCG(1, 2))}
		rows := kernel.CeilDiv(streamBytes/4, side*side) * side
		x, dy := o.floats(kernel.Float32, rows*side), o.floats(kernel.Float32, rows*side)
		run := func(rows int) []float32 {
			lines, n := kernel.Lines{Outer: rows, Length: side, Inner: 1}, rows*side
			both := kernel.NewHost(kernel.Float32, 2*n)
			y, dx := both.Slice(0, n), both.From(n)
			require.NoError(t, Backend{}.Run("", kernel.Sequence{
				kernel.Fill{Dst: both, Value: math.NaN()},
				kernel.MaskedSoftMax{Lines: lines, Masks: kernel.Masks{Bounds: bounds}, Scale: 1, X: x.From(x.Len - n), Y: y},
				kernel.MaskedSoftMaxGrad{Lines: lines, Bounds: bounds, Scale: 1, Y: y, DY: dy.From(x.Len - n), DX: dx},
			}))
			return slices.Concat(kernel.Elements[float32](y)[n-side*side:], kernel.Elements[float32](dx)[n-side*side:])
		}
		require.True(t, slices.Equal(run(side), run(rows)), "rows of %d", side)
	}
}
