package ops_test

import (
	"math"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// A running error analysis: a formula is evaluated on a case's own data, and each step adds to the
// errors of its operands the most that its own rounding can. So a result that is small because its terms
// cancel is allowed the error of those terms, and one that is small by nature is allowed next to none.

// inexact is a true value v, from which a kernel's is at most err away.
type inexact struct{ v, err float64 }

func exactly(v float64) inexact { return inexact{v: v} }

func (x inexact) negated() inexact { return inexact{-x.v, x.err} }

// isZero reports whether a kernel has exactly 0 too, as at a hidden place.
func (x inexact) isZero() bool { return x == inexact{} }

func inexacts(n int, f func(i int) inexact) []inexact {
	values := make([]inexact, n)
	for i := range values {
		values[i] = f(i)
	}
	return values
}

func allExactly(values []float64) []inexact {
	return inexacts(len(values), func(i int) inexact { return exactly(values[i]) })
}

func errorsOf(values []inexact) []float64 {
	errs := make([]float64, len(values))
	for i, x := range values {
		errs[i] = x.err
	}
	return errs
}

// referenceUnit is the relative error of one rounding in a float64 reference.
const referenceUnit = 0x1p-53

// arithmetic is that of the kernels for one type of tensor.
type arithmetic struct {
	dt    tensor.Dtype
	unit  float64 // the relative error of one rounding
	tiny  float64 // the smallest normal number, below which a result may become 0
	onGPU bool
}

// inFloat64 counts each rounding twice, because the reference is no more accurate than the kernel.
var inFloat64 = arithmetic{dt: tensor.Float64, unit: 2 * referenceUnit, tiny: 0x1p-1022}

func arithmeticOf(dt tensor.Dtype, b backend) arithmetic {
	a := arithmetic{dt: dt, unit: 0x1p-24, tiny: 0x1p-126}
	if dt == tensor.Float64 {
		a = inFloat64
	}
	a.onGPU = usesGPU(b)
	return a
}

// round allows x so many more roundings.
func (a arithmetic) round(x inexact, times float64) inexact {
	if !math.IsInf(x.v, 0) {
		x.err += times * a.unit * (math.Abs(x.v) + x.err)
	}
	return x
}

func (a arithmetic) add(x, y inexact) inexact { return a.round(inexact{x.v + y.v, x.err + y.err}, 1) }

func (a arithmetic) sub(x, y inexact) inexact { return a.add(x, y.negated()) }

func (a arithmetic) mul(x, y inexact) inexact {
	if x.isZero() || y.isZero() {
		return inexact{}
	}
	return a.round(inexact{x.v * y.v, math.Abs(x.v)*y.err + math.Abs(y.v)*x.err + x.err*y.err + a.tiny}, 1)
}

// scaled is x times a constant, which is itself rounded.
func (a arithmetic) scaled(x inexact, factor float64) inexact {
	return a.mul(x, a.round(exactly(factor), 1))
}

// over is x times the reciprocal of a positive y.
func (a arithmetic) over(x, y inexact) inexact {
	return a.mul(x, a.round(inexact{1 / y.v, y.err / (y.v * (y.v - y.err))}, 1))
}

func (a arithmetic) sqrt(x inexact) inexact {
	return a.round(inexact{math.Sqrt(x.v), x.err / (2 * math.Sqrt(x.v-x.err))}, 1)
}

// exp is a power of 2: log₂e and the product with it are rounded, and the power is
// good to two units in the last place, which is four roundings.
func (a arithmetic) exp(x inexact) inexact {
	if x.v == -inf {
		return inexact{}
	}
	x = a.round(x, 2)
	return a.round(inexact{math.Exp(x.v), -math.Exp(x.v+x.err)*math.Expm1(-x.err) + a.tiny}, 4)
}

// log is good to one unit in the last place.
func (a arithmetic) log(x inexact) inexact {
	return a.round(inexact{math.Log(x.v), x.err / (x.v - x.err)}, 2)
}

// summands are the terms of a sum.
type summands struct {
	positive, negative, err float64
	count                   int
}

func (s *summands) include(x inexact) {
	if x.isZero() {
		return
	}
	s.count++
	s.err += x.err
	if x.v > 0 {
		s.positive += x.v
	} else {
		s.negative -= x.v
	}
}

// total holds for any order of summation, so for any width of vector and for a GPU's trees. Of n terms
// there are n − 1 partial sums to round, and none exceeds the total of the terms of one sign.
func (a arithmetic) total(s summands) inexact {
	largestPartial := max(s.positive, s.negative) + s.err
	return inexact{s.positive - s.negative, s.err + float64(max(s.count-1, 0))*a.unit*largestPartial}
}

func (a arithmetic) sum(n int, term func(i int) inexact) inexact {
	var s summands
	for i := range n {
		s.include(term(i))
	}
	return a.total(s)
}

func (a arithmetic) dot(x, y []inexact) inexact {
	return a.sum(len(x), func(i int) inexact { return a.mul(x[i], y[i]) })
}

// stored is x after a stay in a tensor. Rounding keeps order, so the worst is at an end of x's range.
func (a arithmetic) stored(x inexact) inexact {
	if !isHalf(a.dt) || math.IsInf(x.v, 0) {
		return x
	}
	nearest := func(v float64) float64 { return math.RoundToEven(v/ulp(a.dt, v)) * ulp(a.dt, v) }
	return inexact{x.v, max(x.err, nearest(x.v+x.err)-x.v, x.v-nearest(x.v-x.err))}
}

// onTensorCores is x as the operand of a product that a GPU takes in a half type. It may be rounded while
// it still has another scale, so it loses up to half the widest relative gap, and half the smallest gap.
func (a arithmetic) onTensorCores(x inexact) inexact {
	if a.onGPU && isHalf(a.dt) && !x.isZero() {
		x.err += (ulp(a.dt, 1)*(math.Abs(x.v)+x.err) + ulp(a.dt, 0)) / 2
	}
	return x
}

// bounded is one result of an op, with the true values and the most that each may be off before it is stored.
type bounded struct {
	got          gorgonia.Value
	want, bounds []float64
}

// worst finds the element whose error takes the largest share of its bound.
func (r bounded) worst() (at int, share float64) {
	for i, got := range floats(r.got) {
		if s := shareOfBound(r.got.Dtype(), got, r.want[i], r.bounds[i]); s > share {
			at, share = i, s
		}
	}
	return at, share
}

// shareOfBound is above 1 if no number within the bound of want is stored as got.
func shareOfBound(dt tensor.Dtype, got, want, bound float64) float64 {
	if got == want || math.IsNaN(got) && math.IsNaN(want) {
		return 0
	}
	off := math.Abs(got - want)
	if isHalf(dt) && math.IsInf(got, 0) && rounded(dt, []float64{want + math.Copysign(bound, want)})[0] == got {
		return 0 // the true value is beyond the type
	}
	if isHalf(dt) {
		off -= ulp(dt, got) / 2
	}
	switch {
	case off <= 0:
		return 0
	case off < inf && bound < inf:
		return off / bound
	default: // NaN or an infinity on one side alone, or in the bound
		return inf
	}
}
