package fuse

import (
	"math"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/op"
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
	p := logOperand(n)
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
		switch {
		case hasLog(factors[1]):
			second, err = r.logOf(factors[1])
		case isOurLog(n):
			second, err = ops.Log(r.get(factors[1]))
		default:
			second, err = gorgonia.ApplyOp(mending(native.Op(n), nil), r.get(factors[1]))
		}
		if err != nil {
			return nil, err
		}
		return ops.Add(first, second)
	}
	return nil, nil
}

func isOurLog(n *node) bool { return n != nil && adapter.OpOf(n) == op.Log{} }

// logOperand returns what n is the natural logarithm of, by Gorgonia's op or by ours.
func logOperand(n *node) *node {
	if isOurLog(n) {
		return operand(n, 0)
	}
	return unary(n, "ln")
}

// hasLog reports whether n is a softmax with a logarithm of its own, or only moves the elements of one.
func hasLog(n *node) bool {
	if n == nil {
		return false
	}
	if adapter.IsSoftMax(n) {
		return adapter.LogOf(n) != nil
	}
	if op.Selects(adapter.OpOf(n)) || isAlias(n) || is(n, "transposeOp") || is(n, "sliceOp") && (size(n) > 1 || n.IsScalar()) {
		return hasLog(operand(n, 0))
	}
	_, ok, _ := asSoftMax(n)
	return ok
}

// logOf is the logarithm of a node that hasLog.
func (r *rewriter) logOf(n *node) (*node, error) {
	if log := adapter.LogOf(n); log != nil {
		return adapter.ApplyOp(log, r.operands(n)...)
	}
	if a, ok, _ := asSoftMax(n); ok {
		return ops.LogSoftMax(r.get(a.x), a.axis)
	}
	logs, err := r.logOf(operand(n, 0))
	if err != nil {
		return nil, err
	}
	if selection := adapter.OpOf(n); selection != nil {
		operands := gorgonia.Nodes{logs}
		for _, indices := range native.Children(n)[1:] {
			operands = append(operands, r.get(indices))
		}
		return adapter.ApplyAs(adapter.NameOf(n), selection, operands...)
	}
	if isAlias(n) {
		return reshaped(logs, n.Shape())
	}
	return gorgonia.ApplyOp(ownOp(n), logs)
}
