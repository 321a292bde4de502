package fuse

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/ops"
)

// The rules for native ops that are silently wrong.

func reshape(r *rewriter, n *node) (*node, error) {
	if isAlias(n) {
		return ops.Reshape(r.get(operand(n, 0)), n.Shape())
	}
	// Gorgonia combines a vector with a column or a row, but the value may then not have the node's shape.
	differs := func(x *node) bool { return !x.IsScalar() && !sameShape(x, n) }
	if !is(n, "elemBinOp") || !slices.ContainsFunc(native.Children(n), differs) {
		return nil, nil
	}
	combine, operands := ownOp(n), r.operands(n)
	if isWrongOnLisp(n) {
		combine = mending(combine, nil)
	}
	a, aErr := reshaped(operands[0], n.Shape())
	b, bErr := reshaped(operands[1], n.Shape())
	if err := cmp.Or(aErr, bErr); err != nil {
		return nil, err
	}
	return gorgonia.ApplyOp(combine, a, b)
}

// inverseSqrt has the gradient −y³/2. The native one is −1/(2y³).
func inverseSqrt(r *rewriter, n *node) (*node, error) {
	if !isUnary(n, "invSqrt") || hasOwnGradient(n) {
		return nil, nil
	}
	return r.mend(n, func(_, y, upstream *node) (*node, error) {
		cube, err := gorgonia.Cube(y)
		if err != nil {
			return nil, err
		}
		return scaledResult(-0.5, gorgonia.HadamardProd, cube, upstream)
	})
}

// scaledResult is factor times f(a, b), for a gradient.
func scaledResult(factor float64, f func(a, b *node) (*node, error), a, b *node) (*node, error) {
	y, err := f(a, b)
	if err != nil {
		return nil, err
	}
	return times(factor, y)
}

// log2 keeps the native value, which is exact at powers of 2. The native gradient has ln 2 on the wrong side.
func log2(r *rewriter, n *node) (*node, error) {
	if !isUnary(n, "log2") || hasOwnGradient(n) {
		return nil, nil
	}
	return r.mend(n, func(x, _, upstream *node) (*node, error) {
		return scaledResult(math.Log2E, gorgonia.HadamardDiv, upstream, x)
	})
}

// pow hides its base from gorgonia.Grad, which takes the Log of it. Log turns 1 ± x into
// Log1p, and destroys the node of 1 ± x though others read it.
func pow(r *rewriter, n *node) (*node, error) {
	if !losesItsBase(n) {
		return nil, nil
	}
	base, err := times(1, r.get(operand(n, 0)))
	if err != nil {
		return nil, err
	}
	return gorgonia.ApplyOp(mending(native.Op(n), nil), base, r.get(operand(n, 1)))
}

func losesItsBase(n *node) bool {
	base, _ := binary(n, "^")
	if base == nil || isMended(base) {
		return false
	}
	isOne := func(n *node) bool {
		v, ok := constant(n)
		return ok && v == 1 && native.IsConstant(n)
	}
	minuend, _ := binary(base, "-")
	return isOne(minuend) || slices.ContainsFunc(eitherWay(base, "+"), func(terms [2]*node) bool { return isOne(terms[0]) })
}

// dropout has the right gradient, and never shares its input's memory.
func dropout(r *rewriter, n *node) (*node, error) {
	if !is(n, "dropoutOp") {
		return nil, nil
	}
	rate := native.Float(n, "probability")
	if !(rate >= 0 && rate < 1) || !isFloat(n) {
		return nil, fmt.Errorf("it drops %v of a %v node; want less than 1 of a floating-point one", rate, n.Dtype())
	}
	return adapter.ApplyOp(op.NativeDropout{Node: n}, r.get(operand(n, 0)))
}
