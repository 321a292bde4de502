package main

import (
	"math"
	"slices"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// functionAlgebra is what the elementwise functions are written in.
type functionAlgebra[V any] interface {
	algebra[V]
	min(x, y V) V       // NaN where y is
	fromExponent(x V) V // shifts the exponent to the low bits
}

func (b *bundle) min(x, y value) value { return b.binary(pick(b.assembler, b.VMINPS, b.VMINPD), x, y) }

func (b *bundle) fromExponent(x value) value {
	return b.each(func(i int) reg.Register {
		v := b.vector()
		pick(b.assembler, b.VPSRLD, b.VPSRLQ)(operand.Imm(uint64(b.elem.mantissa)), x(i), v)
		return v
	})
}

// By the bytes of an element:
var shiftFromExponent = map[int]opcode{4: {0x6f290400, "ushr v%d.4s, v%d.4s, #23"}, 8: {0x6f4c0400, "ushr v%d.2d, v%d.2d, #52"}}

func (l *armLine) min(x, y vectors) vectors       { return l.apply(fmin, x, y) }
func (l *armLine) fromExponent(x vectors) vectors { return l.apply(shiftFromExponent[l.elem.bytes], x) }

// calculator builds the elementary functions. Unlike the exp2 of the row kernels, they hold over the whole range.
type calculator[V any] struct {
	functionAlgebra[V]
	scalars []string // the arguments that are scalars, which no operation may overwrite
}

func (c calculator[V]) argument(name string) V {
	if slices.Contains(c.scalars, name) {
		return c.param(scalarField[name])
	}
	return c.in(name)
}

func (c calculator[V]) x() V { return c.argument("X") }
func (c calculator[V]) y() V { return c.argument("Y") }
func (c calculator[V]) z() V { return c.argument("Z") }

func (c calculator[V]) signBit() V          { return c.number(math.Copysign(0, -1)) }
func (c calculator[V]) signOf(v V) V        { return c.and(v, c.signBit()) }
func (c calculator[V]) neg(v V) V           { return c.xor(v, c.signBit()) }
func (c calculator[V]) abs(v V) V           { return c.neg(c.or(v, c.signBit())) }
func (c calculator[V]) holds(p predicate) V { return c.where(p, c.x(), c.y(), c.number(1)) }

// copyOf is for an operation that overwrites a value which is still needed.
func (c calculator[V]) copyOf(v V) V { return c.or(v, v) }

// integers is the power of two from which every number is an integer.
func (c calculator[V]) integers() float64 { return math.Ldexp(1, c.precision().mantissa) }

func (c calculator[V]) floor(v V) V {
	shift := c.where(above, c.number(c.integers()), c.abs(v), c.number(c.integers()))
	nearest := c.or(c.sub(c.add(c.abs(v), shift), shift), c.signOf(v))
	return c.sub(nearest, c.where(above, nearest, v, c.number(1)))
}

// belowOverflow stops v just after exp(v) has overflowed.
func (c calculator[V]) belowOverflow(v V) V {
	return c.min(c.number((float64(c.precision().bias)+1.25)*math.Ln2), v)
}

// expParts gives exp(v) as 2^n·(1 + rest). Log₂e is taken in two parts, so that a large v costs no digits.
func (c calculator[V]) expParts(v V) (n, rest V) {
	high, low := math.Log2E, math.Log2E-0x1.71547652b82fep0
	if c.precision().bytes == 4 {
		high, low = 0x1.715476p0, math.Log2E-0x1.715476p0
	}
	magic := c.number(1.5 * c.integers())
	n = c.sub(c.add(c.mul(v, c.number(high)), magic), magic)
	f := c.mulAdd(c.copyOf(v), c.number(high), c.neg(n))
	f = c.mulAdd(c.copyOf(v), c.number(low), f)
	return n, c.mul(c.polynomial(f, c.precision().exp2m1), f)
}

// powerMagic, added to a number, rounds it to an integer and leaves the biased exponent in the low bits.
func (c calculator[V]) powerMagic() float64 { return 1.5*c.integers() + float64(c.precision().bias) }

// exp takes a v that is belowOverflow. It applies 2^n in two halves, each of which is a normal number.
func (c calculator[V]) exp(v V) V {
	e := c.precision()
	lowest := -float64(e.bias+e.mantissa+1) * math.Ln2
	v = c.max(c.number(lowest), v)
	n, rest := c.expParts(v)
	magic := c.number(c.powerMagic())
	first := c.mulAdd(c.copyOf(n), c.number(0.5), magic)
	second := c.add(c.sub(n, c.sub(first, magic)), magic)
	// Multiplying by 0 is faster than underflowing to it.
	first = c.where(above, v, c.number(lowest), c.toExponent(first))
	return c.mul(c.mulAdd(rest, first, first), c.toExponent(second))
}

// expm1 computes half of the result first, since 2^n may overflow where the result does not.
func (c calculator[V]) expm1() V {
	lowest := -float64(c.precision().mantissa+3) * math.Ln2
	n, rest := c.expParts(c.max(c.number(lowest), c.belowOverflow(c.x())))
	power := c.toExponent(c.add(n, c.number(c.powerMagic()-1)))
	half := c.mulAdd(rest, power, c.sub(power, c.number(0.5)))
	result := c.add(half, half)
	return c.choose(above, c.number(0.5/c.integers()), c.abs(c.x()), c.x(), result)
}

// log1pSeries is log(1 + f), for 1/(1 + most) ≤ 1 + f ≤ 1 + most. With s = f/(2 + f), that is
// 2·atanh s = f − s·(f − 2s²/3 − 2s⁴/5 − …).
func (c calculator[V]) log1pSeries(f V, most float64) V {
	var coefficients []float64
	for k := 2.0; math.Pow(most/(2+most), k)/(k+1) > 0.125/c.integers(); k += 2 {
		coefficients = append(coefficients, 2/(k+1))
	}
	s := c.div(f, c.add(f, c.number(2)))
	square := c.mul(s, s)
	return c.mulFrom(c.mulFrom(c.polynomial(square, coefficients), square, f), s, f)
}

// logParts gives the logarithm of a finite v > 0 as exponent·ln 2 + rest.
func (c calculator[V]) logParts(v V) (exponent, rest V) {
	e := c.precision()
	leastNormal := math.Ldexp(1, 1-e.bias)
	boost := c.where(above, c.number(leastNormal), v, c.number(float64(e.mantissa)))
	v = c.mul(v, c.toExponent(c.add(boost, c.number(c.powerMagic()))))
	exponent = c.or(c.fromExponent(v), c.number(c.integers()))
	exponent = c.sub(c.sub(exponent, c.number(c.integers()+float64(e.bias))), boost)

	mantissaBits := leastNormal - leastNormal/c.integers()
	mantissa := c.or(c.and(v, c.number(mantissaBits)), c.number(1))
	halved := c.where(above, mantissa, c.number(math.Sqrt2), c.number(1))
	exponent = c.add(exponent, halved)
	factor := c.mulFrom(halved, c.number(0.5), c.number(1))
	return exponent, c.log1pSeries(c.mulAdd(mantissa, factor, c.number(-1)), math.Sqrt2-1)
}

// logLimits corrects the logarithm of v where v is not finite and above 0.
func (c calculator[V]) logLimits(v, log V) V {
	log = c.choose(above, c.number(math.Inf(1)), v, log, c.copyOf(v))
	log = c.choose(equal, v, c.number(0), c.number(math.Inf(-1)), log)
	return c.or(log, c.where(above, c.number(0), v, c.number(math.NaN())))
}

// log1p is the logarithm of 1 + x as that is rounded, plus the first-order effect of the rounding.
func (c calculator[V]) log1p() V {
	exponent, rest := c.logParts(c.add(c.x(), c.number(1)))
	sum := c.add(c.x(), c.number(1))
	lost := c.div(c.sub(c.x(), c.sub(sum, c.number(1))), sum)
	log := c.logLimits(sum, c.mulAdd(exponent, c.number(math.Ln2), c.add(rest, lost)))
	return c.or(log, c.signOf(c.x()))
}
