package cpu

import (
	"math"
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

func TestReduceMaxIsGosMax(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(3))
	random, inf, minusZero := rand.New(rand.NewPCG(1, 2)), math.Inf(1), math.Copysign(0, -1)
	// A line is one value, with two others in random places.
	kinds := [][3]float64{
		{-2, -1, -3}, {1, math.NaN(), 2}, {-inf, -inf, -inf}, {-inf, math.NaN(), -inf},
		{1, inf, -inf}, {minusZero, 0, -1}, {minusZero, -1, minusZero}, {-1, minusZero, 0},
	}
	for _, lines := range []kernel.Lines{
		{Outer: 9, Length: 1, Inner: 1}, {Outer: 200, Length: 5, Inner: 1}, {Outer: 40, Length: 77, Inner: 1},
		{Outer: 2, Length: 37, Inner: 70}, {Outer: 4, Length: splitLength + 3, Inner: 1},
	} {
		for turn, typ := range []kernel.Type{kernel.Float32, kernel.Float64, kernel.Float16, kernel.BFloat16} {
			x, want := kernel.NewHost(typ, lines.Size()), make([]float64, lines.Count())
			for line := range want {
				kind, at := kinds[(line+4*turn)%len(kinds)], [2]int{random.IntN(lines.Length), random.IntN(lines.Length)}
				want[line] = -inf
				for j := range lines.Length {
					v := kind[0]
					switch j {
					case at[0]:
						v = kind[1]
					case at[1]:
						v = kind[2]
					}
					x.SetFloat((line/lines.Inner*lines.Length+j)*lines.Inner+line%lines.Inner, v)
					want[line] = max(want[line], v)
				}
			}
			for _, isa := range simd.Available() {
				y, restore := kernel.NewHost(typ, len(want)), Force(isa)
				err := Backend{}.Run("", kernel.Reduce{Lines: lines, Max: true, X: x, Y: y})
				restore()
				require.NoError(t, err)
				for line, w := range want {
					got := y.Float(line)
					same := math.Float64bits(got) == math.Float64bits(w) || math.IsNaN(got) && math.IsNaN(w)
					require.True(t, same, "%s, %v, %+v: line %d has %v; want %v", isa.Name, typ, lines, line, got, w)
				}
			}
		}
	}
}
