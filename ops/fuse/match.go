package fuse

import (
	"math"
	"slices"
	"strings"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// The pieces that patterns are made of. Each takes a nil node for one that does not match.

func operand(n *node, i int) *node { return native.Children(n)[i] }

func is(n *node, kind string) bool { return n != nil && native.Kind(n) == kind }

func isUnary(n *node, name string) bool { return is(n, "elemUnaryOp") && n.Op().String() == name }

// unary returns the operand of a function such as exp, ln or neg.
func unary(n *node, name string) *node {
	if !isUnary(n, name) {
		return nil
	}
	return operand(n, 0)
}

// binary returns the operands of +, -, ⊙ or ÷.
func binary(n *node, symbol string) (a, b *node) {
	if !is(n, "elemBinOp") || !strings.HasPrefix(n.Op().String(), symbol+" ") {
		return nil, nil
	}
	return operand(n, 0), operand(n, 1)
}

// eitherWay lists the operands of + or ⊙ in both orders.
func eitherWay(n *node, symbol string) [][2]*node {
	if a, b := binary(n, symbol); a != nil {
		return [][2]*node{{a, b}, {b, a}}
	}
	return nil
}

func isAlias(n *node) bool {
	return is(n, "reshapeOp") || is(n, "concatOp") && len(native.Children(n)) == 1
}

// hasValue reports whether n is no statement, such as a Read.
func hasValue(n *node) bool { return n.Type() != nil }

func sameShape(a, b *node) bool { return slices.Equal(a.Shape(), b.Shape()) }

func size(n *node) int { return kernel.Product(n.Shape()) }

func isFloat(n *node) bool {
	t := value.TypeOf(n.Dtype())
	return t.IsFloat() && !t.IsHalf()
}

// constant evaluates a scalar that no run can change.
func constant(n *node) (float64, bool) { return constantWithin(n, 8) }

func constantWithin(n *node, depth int) (v float64, ok bool) {
	switch {
	case n == nil || depth == 0 || !n.IsScalar() || !isFloat(n):
		return 0, false
	case native.IsConstant(n):
		b, err := value.SpecOf(n).Fetch(n.Value())
		return b.Float(0), err == nil
	case native.ReadsShapeOnly(n) && !operand(n, 0).IsScalar():
		return float64(operand(n, 0).Shape()[native.Int(n, "axis")]), true
	case is(n, "elemUnaryOp"):
		a, ok := constantWithin(operand(n, 0), depth-1)
		v, known := map[string]float64{"neg": -a, "sqrt": math.Sqrt(a), "inv": 1 / a, "invSqrt": 1 / math.Sqrt(a)}[n.Op().String()]
		return v, ok && known
	case is(n, "elemBinOp"):
		a, ok := constantWithin(operand(n, 0), depth-1)
		if !ok {
			return 0, false
		}
		b, ok := constantWithin(operand(n, 1), depth-1)
		v, known := map[string]float64{"⊙": a * b, "÷": a / b}[strings.Fields(n.Op().String())[0]]
		return v, ok && known
	default:
		return 0, false
	}
}

// scaled is a node seen as a constant times another.
type scaled struct {
	of     *node
	factor float64
	path   []*node // from the node down to of, both included
}

// longestPath keeps matching linear in a graph that is one long chain.
const longestPath = 16

// unscaled looks through negation and constant factors, and through the reshapes that keeps accepts.
func unscaled(n *node, keeps func(from, to *node) bool) scaled {
	s := scaled{n, 1, []*node{n}}
	for len(s.path) < longestPath {
		next, factor := unary(s.of, "neg"), -1.0
		if is(s.of, "reshapeOp") && keeps(operand(s.of, 0), s.of) {
			next, factor = operand(s.of, 0), 1
		}
		for _, pair := range eitherWay(s.of, "⊙") {
			if c, ok := constant(pair[1]); ok {
				next, factor = pair[0], c
			}
		}
		if a, b := binary(s.of, "÷"); a != nil {
			if c, ok := constant(b); ok {
				next, factor = a, 1/c
			}
		}
		if magnitude := math.Abs(s.factor * factor); next == nil || !(magnitude > 1e-20 && magnitude < 1e20) {
			break
		}
		s = scaled{next, s.factor * factor, append(s.path, next)}
	}
	return s
}

func keepsOrder(_, _ *node) bool { return true }

func keepsRows(from, to *node) bool {
	return from.Dims() > 0 && to.Dims() > 0 && from.Shape()[from.Dims()-1] == to.Shape()[to.Dims()-1]
}

// bare looks through reshapes, and the factors of 1 that make them safe.
func bare(n *node) *node {
	if s := unscaled(n, keepsOrder); s.factor == 1 {
		return s.of
	}
	return n
}

// reduction returns the operand of a sumOp or a maxOp, and the one axis that it reduces.
func reduction(n *node, kind string) (x *node, axis int) {
	if !is(n, kind) {
		return nil, 0
	}
	x, along := operand(n, 0), native.Ints(n, "along")
	if len(along) == 0 || slices.Min(along) < 0 || slices.Max(along) >= x.Dims() {
		return nil, 0
	}
	long := slices.DeleteFunc(slices.Clone(along), func(axis int) bool { return x.Shape()[axis] == 1 })
	if len(long) > 1 {
		return nil, 0
	}
	return x, append(long, slices.Max(along))[0]
}

// unbroadcast returns what n repeats: a node of n's rank, with size 1 where it is repeated.
func unbroadcast(n *node) *node {
	for is(n, "repeatOp") && operand(n, 0).Dims() == n.Dims() && operand(n, 0).Shape()[native.Int(n, "along")] == 1 {
		n = operand(n, 0)
	}
	return n
}

// perLine returns what n gives each line of x along an axis, if it is one number for each line.
func perLine(n, x *node, axis int) *node {
	source, want := unbroadcast(n), x.Shape()
	want[axis] = 1
	if slices.Equal(source.Shape(), want) || source.IsScalar() && kernel.Product(want) == 1 {
		return bare(source)
	}
	return nil
}
