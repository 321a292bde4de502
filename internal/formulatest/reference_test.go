package formulatest

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func input(i int) kernel.Term        { return kernel.Term{Kind: kernel.InputTerm, Func: i} }
func constant(v float64) kernel.Term { return kernel.Term{Kind: kernel.ConstantTerm, Value: v} }

func unary(f kernel.UnaryFunc, x int) kernel.Term {
	return kernel.Term{Kind: kernel.UnaryTerm, Func: int(f), Args: [3]int{x}}
}

func binary(f kernel.BinaryFunc, x, y int) kernel.Term {
	return kernel.Term{Kind: kernel.BinaryTerm, Func: int(f), Args: [3]int{x, y}}
}

func activation(f kernel.Activation, args ...int) kernel.Term {
	t := kernel.Term{Kind: kernel.ActivationTerm, Func: int(f)}
	copy(t.Args[:], args)
	return t
}

// function is a term with its meaning in float64.
type function struct {
	name  string
	term  kernel.Term
	exact bool // it is correctly rounded
	value func(x, y, z float64) float64
}

func truth(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}

// On amd64, math.Exp overflows early, and math.Log and math.Pow take no subnormal number.
func exp(x float64) float64 {
	if x > 700 {
		return math.Exp(x/2) * math.Exp(x/2)
	}
	return math.Exp(x)
}

func log(x float64) float64 {
	if x < 0x1p-1000 {
		return math.Log(x*0x1p100) - 100*math.Ln2
	}
	return math.Log(x)
}

func pow(x, y float64) float64 {
	if x > 0 && x < 0x1p-1022 {
		return exp(y * log(x))
	}
	return math.Pow(x, y)
}

func sigmoid(x float64) float64 {
	if x < 0 {
		return exp(x) / (1 + exp(x))
	}
	return 1 / (1 + exp(-x))
}

func normal(x float64) float64 { return math.Erfc(-x/math.Sqrt2) / 2 }

// times is a product in which a tail of 0 outweighs an infinity.
func times(x, tail float64) float64 {
	if tail == 0 {
		return 0
	}
	return x * tail
}

func functions() []function {
	one := func(name string, f kernel.UnaryFunc, exact bool, value func(x float64) float64) function {
		return function{name, unary(f, 0), exact, func(x, _, _ float64) float64 { return value(x) }}
	}
	two := func(name string, f kernel.BinaryFunc, value func(x, y float64) float64) function {
		return function{name, binary(f, 0, 0), f != kernel.Pow, func(x, y, _ float64) float64 { return value(x, y) }}
	}
	return []function{
		one("Abs", kernel.Abs, true, math.Abs),
		one("Sign", kernel.Sign, true, func(x float64) float64 { return 1 - 2*truth(math.Signbit(x)) }),
		one("Ceil", kernel.Ceil, true, math.Ceil),
		one("Floor", kernel.Floor, true, math.Floor),
		one("Sin", kernel.Sin, false, math.Sin),
		one("Cos", kernel.Cos, false, math.Cos),
		one("Exp", kernel.Exp, false, exp),
		one("Log", kernel.Log, false, log),
		one("Log2", kernel.Log2, false, func(x float64) float64 { return log(x) / math.Ln2 }),
		one("Neg", kernel.Neg, true, func(x float64) float64 { return -x }),
		one("Square", kernel.Square, true, func(x float64) float64 { return x * x }),
		one("Sqrt", kernel.Sqrt, true, math.Sqrt),
		one("Inverse", kernel.Inverse, true, func(x float64) float64 { return 1 / x }),
		one("InverseSqrt", kernel.InverseSqrt, false, func(x float64) float64 { return 1 / math.Sqrt(x) }),
		one("Cube", kernel.Cube, false, func(x float64) float64 { return x * x * x }),
		one("Tanh", kernel.Tanh, false, math.Tanh),
		one("Sigmoid", kernel.Sigmoid, false, sigmoid),
		one("Log1p", kernel.Log1p, false, math.Log1p),
		one("Expm1", kernel.Expm1, false, math.Expm1),
		one("Softplus", kernel.Softplus, false, func(x float64) float64 {
			if x > 50 {
				return x
			}
			return math.Log1p(exp(x))
		}),
		two("Add", kernel.Add, func(x, y float64) float64 { return x + y }),
		two("Sub", kernel.Sub, func(x, y float64) float64 { return x - y }),
		two("Mul", kernel.Mul, func(x, y float64) float64 { return x * y }),
		two("Div", kernel.Div, func(x, y float64) float64 { return x / y }),
		two("Pow", kernel.Pow, pow),
		two("Less", kernel.Less, func(x, y float64) float64 { return truth(x < y) }),
		two("Greater", kernel.Greater, func(x, y float64) float64 { return truth(x > y) }),
		two("LessEqual", kernel.LessEqual, func(x, y float64) float64 { return truth(x <= y) }),
		two("GreaterEqual", kernel.GreaterEqual, func(x, y float64) float64 { return truth(x >= y) }),
		two("Equal", kernel.Equal, func(x, y float64) float64 { return truth(x == y) }),
		two("NotEqual", kernel.NotEqual, func(x, y float64) float64 { return truth(x != y) }),
		two("Maximum", kernel.Maximum, func(x, y float64) float64 { return max(x, y) }),
		two("Minimum", kernel.Minimum, func(x, y float64) float64 { return min(x, y) }),
		{"Select", kernel.Term{Kind: kernel.SelectTerm}, true, func(x, y, z float64) float64 {
			if x != 0 {
				return y
			}
			return z
		}},
		{"GELU", activation(kernel.GELU), false, func(x, _, _ float64) float64 { return times(x, normal(x)) }},
		{"GELUGrad", activation(kernel.GELUGrad), false, func(x, y, _ float64) float64 {
			return y * (normal(x) + times(x, exp(-x*x/2))/math.Sqrt(2*math.Pi))
		}},
		{"SwiGLU", activation(kernel.SwiGLU), false, func(x, y, _ float64) float64 { return y * times(x, sigmoid(x)) }},
		{"SwiGLUGrad", activation(kernel.SwiGLUGrad), false, func(x, y, z float64) float64 {
			return y * z * (sigmoid(x) + times(x, sigmoid(x)*sigmoid(-x)))
		}},
	}
}

// same takes all NaNs as one, and the two zeros as two.
func same(a, b float64) bool {
	return math.Float64bits(a) == math.Float64bits(b) || math.IsNaN(a) && math.IsNaN(b)
}

// ulp is the distance between the numbers of type t near v.
func ulp(t kernel.Type, v float64) float64 {
	format := map[kernel.Type][2]int{
		kernel.Float32: {24, -149}, kernel.Float64: {53, -1074}, kernel.Float16: {11, -24}, kernel.BFloat16: {8, -133},
	}[t]
	if v == 0 {
		return math.Ldexp(1, format[1])
	}
	_, exponent := math.Frexp(v)
	return math.Ldexp(1, max(exponent-format[0], format[1]))
}
