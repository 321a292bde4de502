package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// function is one field of simd.Functions.
type function[V any] struct {
	name    string
	arity   int
	scalars []string // each lists the arguments that one more variant takes as scalars
	fits    int      // as in lineKernel
	formula func(c calculator[V]) V
}

func functions[V any]() []function[V] {
	type calc = calculator[V]
	second, either := []string{"Y"}, []string{"X", "Y"}
	return []function[V]{
		{name: "Abs", arity: 1, formula: func(c calc) V { return c.abs(c.x()) }},
		{name: "Sign", arity: 1, formula: func(c calc) V { return c.or(c.signOf(c.x()), c.number(1)) }},
		{name: "Ceil", arity: 1, fits: 2, formula: func(c calc) V { return c.neg(c.floor(c.neg(c.x()))) }},
		{name: "Floor", arity: 1, fits: 2, formula: func(c calc) V { return c.floor(c.x()) }},
		{name: "Neg", arity: 1, formula: func(c calc) V { return c.neg(c.x()) }},
		{name: "Square", arity: 1, formula: func(c calc) V { return c.mul(c.x(), c.x()) }},
		{name: "Cube", arity: 1, formula: func(c calc) V { return c.mul(c.mul(c.x(), c.x()), c.x()) }},
		{name: "Sqrt", arity: 1, formula: func(c calc) V { return c.sqrt(c.x()) }},
		{name: "Inverse", arity: 1, formula: func(c calc) V { return c.div(c.number(1), c.x()) }},
		{name: "InverseSqrt", arity: 1, formula: func(c calc) V { return c.div(c.number(1), c.sqrt(c.x())) }},
		{name: "Exp", arity: 1, fits: 2, formula: func(c calc) V { return c.exp(c.belowOverflow(c.x())) }},
		{name: "Expm1", arity: 1, fits: 2, formula: calc.expm1},
		{name: "Log", arity: 1, fits: 2, formula: func(c calc) V {
			exponent, rest := c.logParts(c.x())
			return c.logLimits(c.x(), c.mulAdd(exponent, c.number(math.Ln2), rest))
		}},
		{name: "Log2", arity: 1, fits: 2, formula: func(c calc) V {
			exponent, rest := c.logParts(c.x())
			return c.logLimits(c.x(), c.mulAdd(rest, c.number(math.Log2E), exponent))
		}},
		{name: "Log1p", arity: 1, fits: 2, formula: calc.log1p},
		{name: "Sigmoid", arity: 1, fits: 2, formula: func(c calc) V {
			e := c.exp(c.or(c.x(), c.signBit()))
			sum := c.add(e, c.number(1))
			return c.div(c.choose(above, c.x(), c.number(0), c.number(1), e), sum)
		}},
		{name: "Softplus", arity: 1, fits: 2, formula: func(c calc) V {
			rest := c.log1pSeries(c.exp(c.or(c.x(), c.signBit())), 1)
			return c.add(rest, c.max(c.number(0), c.x()))
		}},

		{name: "Sub", arity: 2, scalars: either, formula: func(c calc) V { return c.sub(c.x(), c.y()) }},
		{name: "Div", arity: 2, scalars: either, formula: func(c calc) V { return c.div(c.x(), c.y()) }},
		{name: "Greater", arity: 2, scalars: either, formula: func(c calc) V { return c.holds(above) }},
		{name: "GreaterEqual", arity: 2, scalars: either, formula: func(c calc) V { return c.or(c.holds(above), c.holds(equal)) }},
		{name: "Add", arity: 2, scalars: second, formula: func(c calc) V { return c.add(c.x(), c.y()) }},
		{name: "Mul", arity: 2, scalars: second, formula: func(c calc) V { return c.mul(c.x(), c.y()) }},
		{name: "Equal", arity: 2, scalars: second, formula: func(c calc) V { return c.holds(equal) }},
		{name: "NotEqual", arity: 2, scalars: second, formula: func(c calc) V { return c.holds(notEqual) }},
		// Given NaN or two zeros, x86 returns its second operand. So both orders are taken, and their bits merged.
		{name: "Maximum", arity: 2, scalars: second, fits: 2, formula: func(c calc) V {
			one, other := c.max(c.x(), c.y()), c.max(c.y(), c.x())
			return c.xor(c.or(one, other), c.signOf(c.xor(one, other)))
		}},
		{name: "Minimum", arity: 2, scalars: second, formula: func(c calc) V { return c.or(c.min(c.x(), c.y()), c.min(c.y(), c.x())) }},

		{name: "Select", arity: 3, scalars: []string{"Y", "Z", "Y Z"}, formula: func(c calc) V {
			return c.or(c.where(notEqual, c.x(), c.number(0), c.y()), c.where(equal, c.x(), c.number(0), c.z()))
		}},
	}
}

// scalarField is the field of a tile that holds an argument when it is a scalar.
var scalarField = map[string]string{"X": "A", "Y": "B", "Z": "C"}

// kernel is the variant of f that takes some arguments as scalars.
func (f function[V]) kernel(scalars []string) lineKernel[V] {
	fields := []string{"X", "Y", "Z"}[:f.arity]
	for _, name := range scalars {
		fields[slices.Index(fields, name)] = scalarField[name]
	}
	return lineKernel[V]{
		fields: strings.Join(fields, " ") + " Out", prefetches: 2, fits: f.fits,
		formula: func(b algebra[V]) V { return f.formula(calculator[V]{b.(functionAlgebra[V]), scalars}) },
	}
}

// functions writes the routines of simd.Functions, and returns its literal.
func (c catalogue[V]) functions() string {
	routine := func(name string, k lineKernel[V]) string {
		return c.routine("Function"+name, "Tile[T]", func() { c.line(k, alongRows, halfFields{}) })
	}
	var fields strings.Builder
	for _, f := range functions[V]() {
		variants := []string{"0: " + routine(f.name, f.kernel(nil))}
		for _, list := range f.scalars {
			names := strings.Fields(list)
			variants = append(variants, "Scalar"+strings.Join(names, "|Scalar")+": "+routine(f.name+"Scalar"+strings.Join(names, ""), f.kernel(names)))
		}
		fmt.Fprintf(&fields, "%s: Function[%s]{%s},\n", f.name, c.elem.name, strings.Join(variants, ", "))
	}
	fill := routine("Fill", lineKernel[V]{fields: "A Out", formula: func(b algebra[V]) V { return b.param("A") }})
	return fmt.Sprintf("withGoLoops(Functions[%s]{\n%sFill: %s,\n})", c.elem.name, &fields, fill)
}
