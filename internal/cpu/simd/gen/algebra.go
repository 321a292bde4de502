package main

import "math"

type predicate int

const (
	equal predicate = iota
	notEqual
	above
)

// algebra is what a formula is written in. V stands for several vectors side by side.
// sqrt, mulAdd, mulFrom, toExponent and exp2 may overwrite their first operand, and choose its last.
type algebra[V any] interface {
	precision() element
	in(field string) V    // one of the tile's inputs X, Y and Z
	param(field string) V // one of the per-line parameters A, B and C
	k() V
	number(v float64) V

	add(x, y V) V
	sub(x, y V) V
	mul(x, y V) V
	div(x, y V) V
	and(x, y V) V
	or(x, y V) V
	xor(x, y V) V
	max(x, y V) V // NaN where y is
	sqrt(x V) V
	mulAdd(x, y, z V) V  // x·y + z
	mulFrom(x, y, z V) V // z − x·y
	toExponent(x V) V    // shifts the low bits there
	// where gives v where x and y satisfy the predicate, and 0 elsewhere.
	where(p predicate, x, y, v V) V
	choose(p predicate, x, y, then, otherwise V) V
	polynomial(x V, coefficients []float64) V
	// exp2 is 2^(x·k), for x·k ≤ bias. Subnormal results would be slow, and are 0. NaN stays NaN.
	exp2(x, k V, coefficients []float64) V
}

// split parts u ≤ bias into 2^round(u) and the rest, in [−½, ½]. Below the
// smallest normal number the power is exactly 0. NaN stays in the rest.
func split[V any](b algebra[V], u V) (power, rest V) {
	e := b.precision()
	// Adding magic rounds to an integer and leaves the biased exponent in the low bits.
	magic := b.number(math.Ldexp(1.5, e.mantissa) + float64(e.bias))
	u = b.max(b.number(-float64(e.bias)), u)
	rounded := b.add(u, magic)
	rest = b.sub(u, b.sub(rounded, magic))
	return b.toExponent(rounded), rest
}

// exp2BySplit is exp2 for instruction sets that have nothing better.
func exp2BySplit[V any](b algebra[V], x, k V, coefficients []float64) V {
	power, f := split(b, b.mul(x, k))
	return b.mul(b.mulAdd(b.polynomial(f, coefficients), f, b.number(1)), power)
}

// exp2m1 is 2^u − 1, accurate near 0.
func exp2m1[V any](b algebra[V], u V) V {
	power, f := split(b, u)
	q := b.mul(b.polynomial(f, b.precision().exp2m1), f)
	return b.mulAdd(q, power, b.sub(power, b.number(1)))
}
