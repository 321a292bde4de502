package jinja

import (
	"math"
	"slices"
	"strings"
)

// holds computes a comparison.
func (r *run) holds(a Value, sign string, b Value) bool {
	switch sign {
	case "==", "!=":
		return r.equal(a, b) == (sign == "==")
	case "in", "not in":
		return r.contains(b, a) == (sign == "in")
	case "<", ">=":
		return (r.compare(a, b) < 0) == (sign == "<")
	}
	return (r.compare(a, b) > 0) == (sign == ">")
}

func (r *run) contains(container, item Value) bool {
	switch container := container.(type) {
	case string:
		r.weigh(container)
		return strings.Contains(container, as[string](item))
	case *Dict:
		_, ok := container.Get(r.weigh(item))
		return ok
	}
	return slices.ContainsFunc(r.iterate(container), func(v Value) bool { return r.equal(v, item) })
}

// operate computes a binary operator that is no comparison.
func (r *run) operate(a Value, sign string, b Value) Value {
	r.spend(1)
	x, aIsNumber := number(a)
	y, bIsNumber := number(b)
	switch {
	case sign == "~" || (sign == "+" && is[string](a) && is[string](b)):
		left, right := r.text(a), r.text(b)
		r.reserve(len(left)+len(right), 1)
		return left + right
	case aIsNumber && bIsNumber:
		return arithmetic(x, sign, y, !is[float64](a) && !is[float64](b))
	case sign == "+" && is[List](a) && is[List](b):
		return List(slices.Concat(r.iterate(a), r.iterate(b)))
	case sign == "+" && is[tuple](a) && is[tuple](b):
		return tuple(slices.Concat(r.iterate(a), r.iterate(b)))
	case sign == "*" && is[int](a):
		return r.repeat(b, max(0, a.(int)))
	case sign == "*" && is[int](b):
		return r.repeat(a, max(0, b.(int)))
	case sign == "%" && is[tuple](b):
		return r.interpolate(as[string](a), b.(tuple))
	case sign == "%" && is[string](a):
		return r.interpolate(a.(string), []Value{b})
	}
	fail("cannot compute %s %s %s", typeName(a), sign, typeName(b))
	return nil
}

// maxExact bounds the integers of arithmetic, which is done in float64.
const maxExact = 1 << 53

func arithmetic(x float64, sign string, y float64, integers bool) Value {
	if y == 0 && (sign == "/" || sign == "//" || sign == "%") {
		fail("division by zero")
	}
	remainder := math.Mod(x, y)
	if remainder != 0 && (remainder < 0) != (y < 0) { // Python's has the sign of the divisor
		remainder += y
	}
	var z float64
	switch sign {
	case "+":
		z = x + y
	case "-":
		z = x - y
	case "*":
		z = x * y
	case "/":
		return x / y
	case "//":
		z = math.Round((x - remainder) / y)
	case "%":
		z = remainder
	case "**":
		z, integers = math.Pow(x, y), integers && y >= 0
	}
	if !integers {
		return z
	}
	if max(math.Abs(x), math.Abs(y), math.Abs(z)) >= maxExact {
		fail("integers of more than 53 bits are not supported")
	}
	return int(z)
}

func (r *run) repeat(v Value, count int) Value {
	if list, ok := v.(List); ok {
		r.reserve(count, len(list)*bytesPerStep)
		return slices.Repeat(list, count)
	}
	text := as[string](v)
	r.reserve(count, len(text))
	return strings.Repeat(text, count)
}

// interpolate is Python's % on a string, for the plain forms %s, %d, %r and %%.
func (r *run) interpolate(format string, values []Value) string {
	return r.capture(func() {
		for {
			before, after, found := strings.Cut(format, "%")
			r.write(before)
			if !found {
				break
			}
			switch verb := after[:min(1, len(after))]; {
			case verb == "%":
				r.write("%")
			case len(values) == 0:
				fail("a format has too few values")
			case verb == "s" || (verb == "d" && is[int](values[0])):
				r.write(r.text(values[0]))
				values = values[1:]
			case verb == "r":
				r.represent(values[0])
				values = values[1:]
			default:
				fail("the format %%%.5s of %s is not supported", after, typeName(values[0]))
			}
			format = after[1:]
		}
		if len(values) > 0 {
			fail("a format has too many values")
		}
	})
}
