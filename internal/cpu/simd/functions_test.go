//go:build unix

package simd

import (
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// drawAnySize gives special values, and numbers of every size.
func drawAnySize[T Float](r *rand.Rand, n int) []T {
	special := []float64{0, 0, 1, 0.5, 2, 88.7, 89, 100, 709.7, 710, 740, 1e-40, 1e-310, math.Inf(1), math.NaN()}
	values := make([]T, n)
	for i := range values {
		v, exponents := special[r.IntN(len(special))], []int{1, 7, 30, 150, 1075}[r.IntN(5)]
		if r.IntN(4) > 0 {
			v = math.Ldexp(r.Float64(), r.IntN(2*exponents+1)-exponents)
		}
		values[i] = T(math.Copysign(v, r.NormFloat64()))
	}
	return values
}

func withinFourUnits[T Float](want, got T) bool {
	w, g := float64(want), float64(got)
	switch {
	case math.IsNaN(w) || math.IsNaN(g):
		return math.IsNaN(w) && math.IsNaN(g)
	case w == g:
		return math.Signbit(w) == math.Signbit(g)
	}
	leastNormal := 0x1p-1022
	if epsilon[T]() > 0x1p-52 {
		leastNormal = 0x1p-126
	}
	return math.Abs(w-g) <= 4*epsilon[T]()*max(min(math.Abs(w), math.Abs(g)), leastNormal)
}

func TestEveryFunctionAtEveryLength(t *testing.T) {
	eachAccelerated(t, testFunctions[float32], testFunctions[float64])
}

func testFunctions[T Float](t *testing.T, set *Set[T]) {
	var regions [8]guarded
	for i := range regions {
		regions[i] = newGuarded(t, 16<<10)
	}
	portable := portableFunctions[T]()
	compareKernel(t, "Fill along rows", &regions, portable.Fill, set.Functions.Fill)
	for field, value := range reflect.ValueOf(set.Functions).Fields() {
		variants, ok := value.Interface().(Function[T])
		if !ok {
			continue
		}
		reference := reflect.ValueOf(portable).FieldByName(field.Name).Interface().(Function[T])[0]
		for scalars, variant := range variants {
			if variant != nil {
				compareFunction(t, field.Name, &regions, scalars, reference, variant)
			}
		}
	}
}

func compareFunction[T Float](t *testing.T, name string, regions *[8]guarded, scalars int, reference, variant func(*Tile[T])) {
	t.Helper()
	r := rand.New(rand.NewPCG(1, 2))
	for n := 1; n <= 150; n++ {
		var args, placed [3][]T
		p := placement{atEnd: n%3 > 0, gap: n % 3 / 2 * (n % 16)}
		for i := range args {
			args[i] = drawAnySize[T](r, n)
			placed[i] = place(regions[i], p, args[i])
			if scalars>>i&1 == 1 {
				args[i] = slices.Repeat(args[i][:1], n)
			}
		}
		want, got := make([]T, n), place(regions[3], p, make([]T, n))
		reference(&Tile[T]{X: args[0], Y: args[1], Z: args[2], Out: want, Rows: 1, Cols: n})
		variant(&Tile[T]{X: placed[0], Y: placed[1], Z: placed[2], A: placed[0], B: placed[1], C: placed[2], Out: got, Rows: 1, Cols: n})
		for i := range want {
			if !withinFourUnits(want[i], got[i]) {
				require.Failf(t, "wrong result", "%s(%v, %v, %v), with scalars %b, is %v; want %v", name, args[0][i], args[1][i], args[2][i], scalars, got[i], want[i])
			}
		}
	}
}
