package main

import (
	"math"
	"slices"
	"strings"
)

type reduction int

const (
	noReduction reduction = iota
	sum
	wideSum // along a row, in float64
	maximum
	minimum
)

// lineKernel is one formula; simd.Set documents each. The loops around it are
// generated for every layout, type and instruction set.
type lineKernel[V any] struct {
	name       string
	fields     string // the slices of the tile that it uses, besides Acc; and K, to hold that in a register
	reduce     reduction
	prefetches int // how many of Next and NextToo
	streams    bool
	fits       int      // the vectors at a time that fill AVX2's registers, or 0 if a bundle leaves room for the parameters; for a reduction, a power of two
	halves     []string // each is the fields that one variant takes in a half type
	formula    func(b algebra[V]) V
}

func (k lineKernel[V]) uses(field string) bool {
	return strings.Contains(" "+k.fields+" ", " "+field+" ")
}

// used lists those of some fields that k uses.
func (k lineKernel[V]) used(fields ...string) []string {
	return slices.DeleteFunc(fields, func(field string) bool { return !k.uses(field) && (field != "Acc" || k.reduce == noReduction) })
}

func (r reduction) neutral() float64 {
	return map[reduction]float64{maximum: math.Inf(-1), minimum: math.Inf(1)}[r]
}

func plain[V any](b algebra[V]) V   { return b.in("X") }
func shifted[V any](b algebra[V]) V { return b.sub(b.in("X"), b.param("A")) }
func affine[V any](b algebra[V]) V  { return b.mulAdd(shifted(b), b.param("B"), b.param("C")) }
func exp[V any](b algebra[V]) V     { return b.exp2(shifted(b), b.k(), b.precision().exp2) }

func lineKernels[V any]() []lineKernel[V] {
	return []lineKernel[V]{
		{name: "Max", fields: "X", reduce: maximum, prefetches: 1, halves: []string{"X"}, formula: plain[V]},
		{name: "Min", fields: "X", reduce: minimum, prefetches: 1, halves: []string{"X"}, formula: plain[V]},
		{name: "Sum", fields: "X A", reduce: wideSum, prefetches: 1, halves: []string{"X"}, formula: shifted[V]},
		{name: "Dot", fields: "X Y", reduce: sum, prefetches: 2, halves: []string{"X Y"}, formula: func(b algebra[V]) V {
			return b.mul(b.in("X"), b.in("Y"))
		}},
		{name: "WeightedSum", fields: "X Y A", reduce: sum, prefetches: 2, halves: []string{"X Y"}, formula: func(b algebra[V]) V {
			return b.where(notEqual, b.in("Y"), b.number(0), b.mul(shifted(b), b.in("Y")))
		}},
		{name: "CountEqual", fields: "X A", reduce: sum, formula: func(b algebra[V]) V {
			return b.where(equal, b.in("X"), b.param("A"), b.number(1))
		}},
		{name: "ExpSum", fields: "X A", fits: 4, reduce: sum, prefetches: 1, halves: []string{"X"}, formula: exp[V]},
		{name: "ExpStore", fields: "X Out A", fits: 4, reduce: sum, prefetches: 1, halves: []string{"X"}, formula: exp[V]},
		{name: "ExpAffine", fields: "X Out A B C", fits: 4, prefetches: 2, streams: true, halves: []string{"X Out"}, formula: func(b algebra[V]) V {
			return b.mulAdd(exp(b), b.param("B"), b.param("C"))
		}},
		{name: "ExpAndTies", fields: "X Out A B C", fits: 4, formula: func(b algebra[V]) V {
			e := exp(b)
			return b.mulAdd(e, b.param("B"), b.where(equal, b.in("X"), b.param("A"), b.param("C")))
		}},
		{name: "Affine", fields: "X Out A B C", prefetches: 1, streams: true, halves: []string{"Out", "X Out"}, formula: affine[V]},
		{name: "Product", fields: "X Y Out A K", prefetches: 2, streams: true, halves: []string{"X Y Out"}, formula: func(b algebra[V]) V {
			return b.mul(b.mul(shifted(b), b.in("Y")), b.k())
		}},
		{name: "KeptProduct", fields: "X Y Out A K", prefetches: 2, streams: true, halves: []string{"X Y Out"}, formula: func(b algebra[V]) V {
			return b.where(notEqual, b.in("Y"), b.number(0), b.mul(b.mul(shifted(b), b.in("Y")), b.k()))
		}},
		{name: "Hide", fields: "X Y Out A C", formula: func(b algebra[V]) V {
			return b.choose(above, b.in("Y"), b.param("A"), b.param("C"), b.in("X"))
		}},
		{name: "MinusExp", fields: "X Y Out A", fits: 4, prefetches: 2, streams: true, halves: []string{"X Y Out"}, formula: func(b algebra[V]) V {
			// The difference may cancel, so this takes the longer polynomial.
			p := b.exp2(b.in("Y"), b.number(math.Log2E), b.precision().exp2m1)
			return b.mul(b.mulFrom(p, b.param("A"), b.in("X")), b.k())
		}},
		{name: "Axpby", fields: "X Y Out A B", formula: func(b algebra[V]) V {
			return b.mulAdd(b.in("X"), b.param("A"), b.mul(b.in("Y"), b.param("B")))
		}},
		{name: "AxpbySquared", fields: "X Y Out A B", formula: func(b algebra[V]) V {
			return b.mulAdd(b.in("X"), b.param("A"), b.mul(b.mul(b.in("Y"), b.param("B")), b.in("Y")))
		}},
		{name: "AdamStep", fields: "X Y Z Out A B C K", prefetches: 2, formula: func(b algebra[V]) V {
			direction := b.div(b.in("Y"), b.mulAdd(b.sqrt(b.in("Z")), b.param("C"), b.k()))
			return b.mulFrom(direction, b.param("B"), b.mul(b.in("X"), b.param("A")))
		}},
		{name: "Tanh", fields: "X Out", fits: 4, formula: func(b algebra[V]) V {
			// With e = exp(−2|v|) − 1, tanh|v| is −e/(2 + e), which cancels nowhere.
			sign := func() V { return b.number(math.Copysign(0, -1)) }
			e := exp2m1(b, b.or(b.mul(b.in("X"), b.k()), sign()))
			magnitude := b.div(b.sub(b.number(0), e), b.add(e, b.number(2)))
			return b.or(magnitude, b.and(b.xor(b.in("X"), b.k()), sign()))
		}},
		{name: "TanhGrad", fields: "X Y Out", formula: func(b algebra[V]) V {
			return b.mul(b.mulFrom(b.in("Y"), b.in("Y"), b.number(1)), b.in("X"))
		}},
		{name: "SquareSum", fields: "X A", reduce: sum, prefetches: 1, formula: func(b algebra[V]) V {
			d := shifted(b)
			return b.mul(d, d)
		}},
		{name: "MulAdd", fields: "X Y Z Out", prefetches: 1, formula: func(b algebra[V]) V { return b.mulAdd(b.in("X"), b.in("Y"), b.in("Z")) }},
		{name: "Combine", fields: "X Y Out A B C", prefetches: 2, streams: true, halves: []string{"Out"}, formula: func(b algebra[V]) V {
			return b.mulAdd(b.in("X"), b.param("A"), b.mulAdd(b.in("Y"), b.param("B"), b.param("C")))
		}},
		{name: "Gap", fields: "X Y Z Out A B", fits: 2, formula: gap[V]},
		{name: "GapSum", fields: "X Y Z A B", reduce: sum, fits: 2, formula: gap[V]},
		{name: "MixtureLog", fields: "X Y Out A B", reduce: sum, fits: 2, formula: mixtureLog[V]},
		{name: "ShortSum", fields: "X A", reduce: sum, prefetches: 1, formula: shifted[V]},
		{name: "Normalize", fields: "X Y Z Out A B C", prefetches: 1, formula: func(b algebra[V]) V {
			return b.mulAdd(affine(b), b.in("Y"), b.in("Z"))
		}},
		{name: "NormalizedDot", fields: "X Y Z A B C", reduce: sum, prefetches: 1, formula: func(b algebra[V]) V {
			return b.mul(affine(b), b.mul(b.in("Y"), b.in("Z")))
		}},
		{name: "NormalizeGrad", fields: "X Y Z Out A B C K", prefetches: 1, formula: func(b algebra[V]) V {
			return b.mul(b.sub(b.mul(b.in("Y"), b.in("Z")), affine(b)), b.k())
		}},
		{name: "SumFrom", fields: "X A B", reduce: sum, prefetches: 1, fits: 2, formula: func(b algebra[V]) V {
			z := shifted(b)
			return b.choose(above, b.param("B"), z, b.number(0), z)
		}},
		{name: "CountFrom", fields: "X A B", reduce: sum, fits: 2, formula: func(b algebra[V]) V {
			return b.sub(b.number(1), b.where(above, b.param("B"), shifted(b), b.number(1)))
		}},
		{name: "Excess", fields: "X Out A B", prefetches: 1, formula: func(b algebra[V]) V {
			return b.max(b.number(0), b.sub(shifted(b), b.param("B")))
		}},
		{name: "Kept", fields: "X Y Out A", prefetches: 2, fits: 2, formula: kept[V]},
		{name: "KeptSum", fields: "X Y A", reduce: sum, prefetches: 2, fits: 2, formula: kept[V]},
		{name: "GELU", fields: "X Out", fits: 3, prefetches: 2, halves: []string{"X Out"}, formula: func(b algebra[V]) V {
			n := clamped(b, negativeMagnitude(b))
			ratio, e := normalTail(b, n)
			return b.mulAdd(b.mul(ratio, e), n, positivePart(b))
		}},
		{name: "GELUGrad", fields: "X Y Out", fits: 3, prefetches: 2, halves: []string{"X Y Out"}, formula: func(b algebra[V]) V {
			n := clamped(b, negativeMagnitude(b))
			ratio, e := normalTail(b, n)
			slope := b.mul(b.mulAdd(n, b.number(1/math.Sqrt(2*math.Pi)), ratio), e)
			return b.mul(reflected(b, slope), b.in("Y"))
		}},
		{name: "SwiGLU", fields: "X Y Out", fits: 3, prefetches: 2, halves: []string{"X Y Out"}, formula: func(b algebra[V]) V {
			n, _, smaller := logistic(b)
			return b.mul(b.mulAdd(smaller, n, positivePart(b)), b.in("Y"))
		}},
		{name: "SwiGLUGrad", fields: "X Y Z Out", fits: 3, prefetches: 2, formula: func(b algebra[V]) V {
			n, larger, smaller := logistic(b)
			slope := b.mul(b.mulAdd(larger, n, b.number(1)), smaller)
			return b.mul(b.mul(reflected(b, slope), b.in("Y")), b.in("Z"))
		}},
	}
}

func gap[V any](b algebra[V]) V {
	difference := b.sub(shifted(b), b.sub(b.in("Y"), b.param("B")))
	return b.where(notEqual, b.in("Z"), b.number(0), b.mul(difference, b.in("Z")))
}

func kept[V any](b algebra[V]) V {
	return b.where(notEqual, b.in("Y"), b.number(0), b.mulAdd(b.in("Y"), b.number(0), shifted(b)))
}

// mixtureLog keeps both sides of the ratio above 0, so that its logarithm is finite.
func mixtureLog[V any](b algebra[V]) V {
	least := math.Ldexp(1, 3-b.precision().bias)
	own := func() V { return b.mul(b.in("X"), b.param("A")) }
	mixture := b.max(b.number(least), b.mulAdd(own(), b.k(), b.mul(b.in("Y"), b.param("B"))))
	ratio := b.div(b.max(b.number(least), own()), mixture)
	exponent, rest := calculator[V]{functionAlgebra: b.(functionAlgebra[V])}.logParts(ratio)
	return b.mul(b.mulAdd(exponent, b.number(math.Ln2), rest), own())
}

// An activation f is x times a distribution function that is symmetric about 0. So it is computed
// at n = −|x|, where nothing cancels: f(x) = f(n) + max(x, 0), and above 0, f′(x) = 1 − f′(n).

func negativeMagnitude[V any](b algebra[V]) V { return b.or(b.in("X"), b.number(math.Copysign(0, -1))) }

func positivePart[V any](b algebra[V]) V { return b.max(b.number(0), b.in("X")) }

// clamped stops n where the tails have long been 0, so that no infinity multiplies them.
func clamped[V any](b algebra[V], n V) V { return b.max(b.number(-1024), n) }

// reflected turns the slope at −|x| into that at x.
func reflected[V any](b algebra[V], slope V) V {
	return b.choose(above, b.in("X"), b.number(0), b.sub(b.number(1), slope), slope)
}

// normalTail gives Φ(n), for n ≤ 0, as the product of a ratio and e = exp(−n²/2).
func normalTail[V any](b algebra[V], n V) (ratio, e V) {
	t := b.div(b.number(4), b.sub(b.number(4), n))
	ratio = b.mul(b.polynomial(b.sub(t, b.number(0.5)), b.precision().normalTail), t)
	return ratio, b.exp2(b.mul(n, n), b.number(-math.Log2E/2), b.precision().exp2)
}

// logistic gives n = −|x|, clamped, with σ(−n) and σ(n).
func logistic[V any](b algebra[V]) (n, larger, smaller V) {
	exponent := negativeMagnitude(b)
	n = clamped(b, exponent)
	e := b.exp2(exponent, b.number(math.Log2E), b.precision().exp2) // which may overwrite it, so not n
	larger = b.div(b.number(1), b.add(e, b.number(1)))
	return n, larger, b.mul(larger, e)
}
