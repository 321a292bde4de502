package simd

import "math"

// Function sets Out to a function of X, Y and Z, over one row. Its index says which arguments are
// scalars, which are in A, B and C instead. Index 0 is never nil, and all give the same bits.
type Function[T Float] [ScalarZ << 1]func(*Tile[T])

// The bits of an index into a Function.
const (
	ScalarX = 1 << iota
	ScalarY
	ScalarZ
)

// Functions are the terms of elementwise formulas, as in kernel.UnaryFunc and kernel.BinaryFunc. They
// hold over the whole range, subnormal numbers included. Those in assembly prefetch Next and NextToo.
type Functions[T Float] struct {
	Abs, Sign, Ceil, Floor, Neg, Square, Cube Function[T]
	Sqrt, Inverse, InverseSqrt                Function[T]
	Exp, Expm1, Log, Log2, Log1p              Function[T]
	Sigmoid, Softplus                         Function[T]

	Sub, Div, Greater, GreaterEqual Function[T]
	// These commute, so only Y may be a scalar.
	Add, Mul, Equal, NotEqual, Maximum, Minimum Function[T]

	Select Function[T] // y where x ≠ 0, and z elsewhere

	Sin, Cos, Pow Function[T] // Go loops in every instruction set

	Fill func(*Tile[T]) // out = a, in any number of rows
}

func withGoLoops[T Float](f Functions[T]) Functions[T] {
	f.Sin, f.Cos, f.Pow = unaryLoop[T](math.Sin), unaryLoop[T](math.Cos), binaryLoop[T](pow)
	return f
}

func portableFunctions[T Float]() Functions[T] {
	unary, binary := unaryLoop[T], binaryLoop[T]
	return withGoLoops(Functions[T]{
		Abs:         unary(math.Abs),
		Sign:        unary(func(x float64) float64 { return math.Copysign(1, x) }),
		Ceil:        unary(math.Ceil),
		Floor:       unary(math.Floor),
		Neg:         unary(func(x float64) float64 { return -x }),
		Square:      unary(func(x float64) float64 { return x * x }),
		Cube:        unary(func(x float64) float64 { return x * x * x }),
		Sqrt:        unary(math.Sqrt),
		Inverse:     unary(func(x float64) float64 { return 1 / x }),
		InverseSqrt: unary(func(x float64) float64 { return 1 / math.Sqrt(x) }),
		Exp:         unary(exp),
		Expm1:       unary(math.Expm1),
		Log:         unary(func(x float64) float64 { e, rest := logParts(x); return e*math.Ln2 + rest }),
		Log2:        unary(func(x float64) float64 { e, rest := logParts(x); return e + rest*math.Log2E }),
		Log1p:       unary(math.Log1p),
		Sigmoid:     unary(func(x float64) float64 { return math.Exp(min(x, 0)) / (1 + math.Exp(-math.Abs(x))) }),
		Softplus:    unary(func(x float64) float64 { return max(x, 0) + math.Log1p(math.Exp(-math.Abs(x))) }),

		Sub:          binary(func(x, y float64) float64 { return x - y }),
		Div:          binary(func(x, y float64) float64 { return x / y }),
		Greater:      binary(func(x, y float64) float64 { return indicator(x > y, 1) }),
		GreaterEqual: binary(func(x, y float64) float64 { return indicator(x >= y, 1) }),
		Add:          binary(add),
		Mul:          binary(func(x, y float64) float64 { return x * y }),
		Equal:        binary(func(x, y float64) float64 { return indicator(x == y, 1) }),
		NotEqual:     binary(func(x, y float64) float64 { return indicator(x != y, 1) }),
		Maximum:      binary(func(x, y float64) float64 { return max(x, y) }),
		Minimum:      binary(func(x, y float64) float64 { return min(x, y) }),

		Select: Function[T]{selectLoop[T]},
		Fill:   fillLoop[T],
	})
}

// exp is math.Exp, except that on amd64 that overflows too soon.
func exp(x float64) float64 {
	if x > 709 {
		return math.Exp(x-1) * math.E
	}
	return math.Exp(x)
}

// pow is math.Pow, except that on amd64 that takes no subnormal base.
func pow(x, y float64) float64 {
	if x != 0 && math.Abs(x) < 0x1p-1022 {
		return math.Pow(x*0x1p64, y) * math.Exp2(-64*y)
	}
	return math.Pow(x, y)
}

// logParts gives log x as exponent·ln 2 + rest, which do not cancel. math.Log2 loses digits just
// above 1, and on amd64 math.Log takes no subnormal number.
func logParts(x float64) (exponent, rest float64) {
	mantissa, e := math.Frexp(x)
	if mantissa < math.Sqrt2/2 {
		mantissa, e = 2*mantissa, e-1
	}
	return float64(e), math.Log(mantissa)
}

func unaryLoop[T Float](f func(x float64) float64) Function[T] {
	return Function[T]{func(t *Tile[T]) {
		for i, x := range t.X[:t.Cols] {
			t.Out[i] = T(f(float64(x)))
		}
	}}
}

func binaryLoop[T Float](f func(x, y float64) float64) Function[T] {
	return Function[T]{func(t *Tile[T]) {
		for i, x := range t.X[:t.Cols] {
			t.Out[i] = T(f(float64(x), float64(t.Y[i])))
		}
	}}
}

func selectLoop[T Float](t *Tile[T]) {
	for i, x := range t.X[:t.Cols] {
		if x != 0 {
			t.Out[i] = t.Y[i]
		} else {
			t.Out[i] = t.Z[i]
		}
	}
}

func fillLoop[T Float](t *Tile[T]) {
	for r, a := range t.A[:t.Rows] {
		row := t.Out[r*t.Stride:][:t.Cols]
		for i := range row {
			row[i] = a
		}
	}
}
