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

// A forced plan takes the general passes where the chosen one takes those of a plain group.
func TestPlainGroupsGiveTheBitsOfGeneralPasses(t *testing.T) {
	const rows = 150
	for _, length := range []int{9, 50, 128, 1000, chunk} {
		for _, scale := range []float64{0.7, -2} {
			o := operands{random: rand.New(rand.NewPCG(1, 2))}
			x := o.floats(kernel.Float32, rows*length)
			x.SetFloat(70*length+3, math.NaN())
			fill(kernel.Elements[float32](x)[20*length:][:length], float32(lowest(scale)))
			run := func(unmasked, masked kernel.Plan) []float32 {
				y := kernel.NewHost(kernel.Float32, 2*x.Len)
				lines := func(p kernel.Plan) kernel.Lines {
					return kernel.Lines{Outer: rows, Length: length, Inner: 1, Planning: kernel.Planning{Force: p}}
				}
				causal := kernel.Masks{Bounds: kernel.Bounds{Causal: kernel.Causal{Queries: rows / 2, Diagonal: -2}}}
				require.NoError(t, Backend{}.Run("", kernel.Sequence{
					kernel.Fill{Dst: y, Value: 7},
					kernel.SoftMax{Lines: lines(unmasked), Scale: scale, X: x, Y: y.Slice(0, x.Len)},
					kernel.MaskedSoftMax{Lines: lines(masked), Masks: causal, Scale: scale, X: x, Y: y.From(x.Len)},
				}))
				return kernel.Elements[float32](y)
			}
			require.Zero(t, slices.Compare(run(kernel.Auto, kernel.Auto), run(kernel.OnePass, kernel.ThreePass)), "rows of %d, scale %v", length, scale)
		}
	}
}
