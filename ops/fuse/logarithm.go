package fuse

import (
	"math"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/ops"
)

// logOfProbabilities serves where a logarithm is not taken straight of a plain softmax.
// It too must come from the scores, since a probability underflows long before its logarithm does.
func logOfProbabilities(r *rewriter, n *node) (*node, error) {
	if p := unary(n, "log2"); hasLog(p) {
		logs, err := r.logOf(p)
		if err != nil {
			return nil, err
		}
		return times(math.Log2E, logs)
	}
	p := unary(n, "ln")
	if hasLog(p) {
		return r.logOf(p)
	}
	// As Gorgonia does for its own softmax, log(p·y) becomes log p + log y.
	for _, factors := range eitherWay(p, "⊙") {
		if !hasLog(factors[0]) || !sameShape(factors[0], factors[1]) {
			continue
		}
		first, err := r.logOf(factors[0])
		if err != nil {
			return nil, err
		}
		var second *node
		if hasLog(factors[1]) {
			second, err = r.logOf(factors[1])
		} else {
			second, err = gorgonia.ApplyOp(mending(native.Op(n), nil), r.get(factors[1]))
		}
		if err != nil {
			return nil, err
		}
		return ops.Add(first, second)
	}
	return nil, nil
}

func isReshape(n *node) bool { return isAlias(n) || adapter.NameOf(n) == "ops.Reshape" }

// hasLog reports whether n is a softmax with a logarithm of its own, or only moves the elements of one.
func hasLog(n *node) bool {
	if n == nil {
		return false
	}
	if own := adapter.SoftMaxOf(n); own != nil {
		return own.Log != nil
	}
	if isReshape(n) || is(n, "transposeOp") || is(n, "sliceOp") && (size(n) > 1 || n.IsScalar()) {
		return hasLog(operand(n, 0))
	}
	_, ok, _ := asSoftMax(n)
	return ok
}

// logOf is the logarithm of a node that hasLog.
func (r *rewriter) logOf(n *node) (*node, error) {
	if own := adapter.SoftMaxOf(n); own != nil {
		return adapter.Apply(*own.Log, r.operands(n)...)
	}
	if a, ok, _ := asSoftMax(n); ok {
		return ops.LogSoftMax(r.get(a.x), a.axis)
	}
	logs, err := r.logOf(operand(n, 0))
	if err != nil {
		return nil, err
	}
	if isReshape(n) {
		return reshaped(logs, n.Shape())
	}
	return gorgonia.ApplyOp(ownOp(n), logs)
}
