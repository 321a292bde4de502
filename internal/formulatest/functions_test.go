package formulatest

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func specialValues() []float64 {
	values := []float64{math.NaN()}
	for _, v := range []float64{
		0, 5e-324, 1e-310, 0x1p-1022, 1e-45, 1e-40, 0x1p-126, 1e-20, 6e-8, 0.3, 0.5, 1 - 0x1p-24, 1, 1 + 0x1p-23, 1.5, 2, 2.5, 3, 17, 40,
		87.5, 88.7, 89, 100, 103.5, 104.5, 709.7, 710, 740, 746, 65504, 0x1p23 - 0.5, 0x1p23 + 1, 0x1p52 - 0.5, 0x1p52 + 1,
		math.MaxFloat32, math.MaxFloat64, math.Inf(1),
	} {
		values = append(values, v, -v)
	}
	return values
}

// argumentsFor gives every pair of special values, and random ones of every size.
func argumentsFor(f function, stored kernel.Type) [][]float64 {
	r := rand.New(rand.NewPCG(1, 2))
	var x, y, z []float64
	others := specialValues()
	if f.term.Arity() == 1 || f.term.Kind == kernel.ActivationTerm {
		others = []float64{-0.75}
	}
	for _, a := range specialValues() {
		for _, b := range others {
			x, y, z = append(x, a), append(y, b), append(z, r.Float64())
		}
	}
	for _, exponents := range []int{1, 4, 10, 30, 150, 1075} {
		for range 500 {
			x = append(x, math.Ldexp(r.NormFloat64(), r.IntN(2*exponents+1)-exponents))
			y, z = append(y, 4*r.Float64()-2), append(z, r.Float64())
		}
	}
	return [][]float64{rounded(stored, x), rounded(stored, y), rounded(stored, z)}
}

// tolerance is four units in the last place, of the result unless the function says otherwise.
func tolerance(f function, stored kernel.Type, x, y, want float64) float64 {
	allowed := 4 * ulp(stored.Compute(), want)
	switch {
	case f.exact:
		return 0
	case f.term.Kind == kernel.ActivationTerm:
		// Their negative tails are good only against 1, and their slopes cross 0.
		allowed = 4 * ulp(stored.Compute(), max(math.Abs(want), 1))
		if stored.IsHalf() {
			allowed += 1e-5
		}
	case stored == kernel.Float64 && (f.name == "Sin" || f.name == "Cos"): // as package math has them
		allowed = 4 * ulp(stored, 1)
	case stored == kernel.Float64 && f.name == "Pow": // which package math takes as exp(y·log x), and by squaring
		allowed *= 1 + min(math.Abs(y)+math.Abs(log(math.Abs(x))), 1e4)
	}
	if stored.IsHalf() {
		allowed += ulp(stored, want)
	}
	return allowed
}

func TestEachFunctionOverItsWholeRange(t *testing.T) {
	onEach(t, func(b backend) {
		for _, f := range functions() {
			for _, stored := range floatTypes {
				checkFunction(b, f, stored)
			}
		}
	})
}

func checkFunction(b backend, f function, stored kernel.Type) {
	args := argumentsFor(f, stored)
	got := b.apply(stored, f.term, args[:f.term.Arity()]...)
	want := make([]float64, len(got))
	for i := range want {
		want[i] = f.value(args[0][i], args[1][i], args[2][i])
	}
	for i, want := range rounded(stored, rounded(stored.Compute(), want)) {
		x, y := args[0][i], args[1][i]
		switch {
		case same(got[i], want):
		case f.name == "Sign" && math.IsNaN(x): // conversions need not keep its sign
		case x == 0 && want == 0 && f.term.Kind != kernel.ActivationTerm, f.exact, math.IsInf(want, 0),
			!(math.Abs(got[i]-want) <= tolerance(f, stored, x, y, want)):
			b.Errorf("%s(%v, %v, %v) in %v is %v; want %v", f.name, x, y, args[2][i], stored, got[i], want)
			return
		}
	}
}

func TestRoundingToAHalfType(t *testing.T) {
	onEach(t, func(b backend) {
		ties := []float64{1 + 0x1p-11, 1 + 0x3p-11, 1 + 0x1p-8, 1 + 0x3p-8, 65519, 65520, 0x1p-25, 0x3p-25}
		x := rounded(kernel.Float32, append(ties, argumentsFor(function{}, kernel.Float32)[0]...))
		for _, half := range []kernel.Type{kernel.Float16, kernel.BFloat16} {
			got := b.apply(kernel.Float32, kernel.Term{Kind: kernel.RoundTerm, Func: int(half)}, x)
			for i, want := range rounded(half, x) {
				if !same(got[i], want) {
					b.Fatalf("%v rounds to %v in %v; want %v", x[i], got[i], half, want)
				}
			}
		}
	})
}
