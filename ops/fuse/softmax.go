package fuse

import (
	"errors"
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/ops"
)

// along is a function of the lines of x.
type along struct {
	x    *node
	axis int
	// rereads is how many more times than once the pattern reads x.
	rereads int
}

func (a along) isLast() bool { return a.axis == a.x.Dims()-1 }

// expSum is Σ exp(shifted) along an axis, where shifted is x − max if max is set, and otherwise x.
type expSum struct {
	along
	exps, shifted, max *node
}

func asExpSum(n *node) (s expSum, ok bool) {
	s.exps, s.axis = reduction(n, "sumOp")
	s.shifted = unary(s.exps, "exp")
	if s.shifted == nil {
		return s, false
	}
	s.x = s.shifted
	if x, shift := binary(s.shifted, "-"); x != nil && sameShape(x, s.shifted) {
		top := perLine(shift, x, s.axis)
		if of, axis := reduction(top, "maxOp"); of == x && axis == s.axis {
			s.x, s.max, s.rereads = x, top, 1
		}
	}
	return s, true
}

// spreadOver finds what n gives each line of x, if match accepts that and names the same axis.
func spreadOver(n, x *node, match func(*node) (expSum, bool)) (expSum, bool) {
	s, ok := match(bare(unbroadcast(n)))
	return s, ok && sameShape(s.x, x) && perLine(n, x, s.axis) != nil
}

func asNative(n *node, log bool) (a along, ok bool) {
	if !is(n, "softmaxOp") || native.Bool(n, "isLog") != log {
		return a, false
	}
	a.x = operand(n, 0)
	a.axis, ok = native.SoftMaxAxis(n)
	return a, ok
}

// asSoftMax has an error for a near miss.
func asSoftMax(n *node) (_ along, ok bool, _ error) {
	if a, ok := asNative(n, false); ok {
		return a, true, nil
	}
	exps, divisor := binary(n, "÷")
	match := asExpSum
	for _, pair := range eitherWay(n, "⊙") {
		if isUnary(pair[0], "exp") && isUnary(bare(unbroadcast(pair[1])), "inv") {
			exps, divisor, match = pair[0], pair[1], func(n *node) (expSum, bool) { return asExpSum(operand(n, 0)) }
		}
	}
	if !isUnary(exps, "exp") {
		return along{}, false, nil
	}
	switch s, ok := spreadOver(divisor, exps, match); {
	case ok && s.exps == exps:
		return s.along, true, nil
	case s.exps == exps:
		return along{}, false, errors.New("the sum is not spread along the axis that it was taken on")
	case s.shifted != nil || !divisor.IsScalar() && is(divisor, "repeatOp"):
		return along{}, false, errors.New("the divisor is not just the sum of these exponentials")
	default:
		return along{}, false, nil
	}
}

func asLogOfExpSum(n *node) (expSum, bool) {
	if sum := unary(n, "ln"); sum != nil {
		return asExpSum(bare(sum))
	}
	return expSum{}, false
}

func asLogSoftMax(n *node) (along, bool) {
	if a, ok := asNative(n, true); ok {
		return a, true
	}
	if p := logOperand(n); p != nil {
		if own, ok := adapter.OpOf(p).(op.SoftMax); ok && !own.Min && !own.Log {
			return along{x: operand(p, 0), axis: own.Axis}, true
		}
		a, ok, _ := asSoftMax(p)
		return a, ok
	}
	z, logSum := binary(n, "-")
	if z == nil {
		return along{}, false
	}
	if s, ok := spreadOver(logSum, z, asLogOfExpSum); ok && s.shifted == z {
		s.rereads = 1
		return s.along, true
	}
	s, ok := spreadOver(logSum, z, asLogSumExp)
	s.rereads++
	return s.along, ok && s.x == z
}

func asLogSumExp(n *node) (expSum, bool) {
	if s, ok := asLogOfExpSum(n); ok {
		return s, s.max == nil
	}
	for _, pair := range eitherWay(n, "+") {
		if s, ok := asLogOfExpSum(pair[0]); ok && s.max != nil && s.max == bare(pair[1]) && sameShape(pair[0], pair[1]) {
			return s, true
		}
	}
	// gorgonia.LogSumExp, which builds only for a vector, adds the maximum inside the logarithm.
	if sum, top := binary(unary(n, "ln"), "+"); sum != nil {
		s, ok := asExpSum(sum)
		return s, ok && s.max == top && s.x.Dims() == 1
	}
	return expSum{}, false
}

func softMax(r *rewriter, n *node) (*node, error) {
	a, ok, err := asSoftMax(n)
	if !ok {
		return nil, err
	}
	return ops.SoftMax(r.get(a.x), a.axis)
}

func softMin(r *rewriter, n *node) (*node, error) {
	if a, ok, _ := asSoftMax(n); ok && isUnary(a.x, "neg") {
		return ops.SoftMin(r.get(operand(a.x, 0)), a.axis)
	}
	return nil, nil
}

func logSoftMax(r *rewriter, n *node) (*node, error) {
	if a, ok := asLogSoftMax(n); ok {
		return ops.LogSoftMax(r.get(a.x), a.axis)
	}
	return logOfProbabilities(r, n)
}

func logSumExp(r *rewriter, n *node) (*node, error) {
	if s, ok := asLogSumExp(n); ok {
		return ops.LogSumExp(r.get(s.x), s.axis)
	}
	return nil, nil
}

func softMaxStats(r *rewriter, n *node) (*node, error) {
	if s, ok := asExpSum(n); ok && s.max != nil {
		_, sum, err := ops.SoftMaxStats(r.get(s.x), s.axis)
		return sum, err
	}
	if !r.paired[n] {
		return nil, nil
	}
	x, axis := reduction(n, "maxOp")
	top, _, err := ops.SoftMaxStats(r.get(x), axis)
	return top, err
}

// scores are what a softmax is taken of: factor·of + mask.
type scores struct {
	scaled
	mask *node // or nil
}

func asScores(x *node) scores {
	outer := unscaled(x, keepsRows)
	if outer.factor != 1 {
		return scores{scaled: outer}
	}
	// Gradients reach both terms, so which is called the mask decides only the speed.
	best, bestRank := scores{scaled: outer}, 0
	for _, pair := range eitherWay(outer.of, "+") {
		s, rank := unscaled(pair[0], keepsRows), 0
		for i, holds := range []bool{len(native.Children(bare(unbroadcast(pair[1])))) == 0, s.factor != 1, is(s.of, "linAlgBinOp")} {
			if holds {
				rank += 1 << i
			}
		}
		s.path = append(outer.path[:len(outer.path):len(outer.path)], s.path...)
		if rank > bestRank && sameShape(pair[0], outer.of) && sameShape(pair[1], outer.of) {
			best, bestRank = scores{s, pair[1]}, rank
		}
	}
	return best
}

// options mask the rewritten scores, which have some shape.
func (s scores) options(r *rewriter, shape []int) ([]ops.MaskOption, error) {
	if s.mask == nil {
		return nil, nil
	}
	var mask *node
	var err error
	if own := s.mask.Shape(); len(own) <= len(shape) && slices.Equal(own, shape[len(shape)-len(own):]) {
		mask = r.get(unbroadcast(s.mask))
	} else { // it was added under another shape
		mask, err = reshaped(r.get(s.mask), shape)
	}
	return []ops.MaskOption{ops.WithScoreBias(mask)}, err // a mask cannot be told from a learnt bias
}

func scaledSoftMax(r *rewriter, n *node) (*node, error) {
	a, ok, _ := asSoftMax(n)
	if !ok {
		return nil, nil
	}
	s := asScores(a.x)
	switch {
	case s.factor == 1 && s.mask == nil:
		return nil, variableScale(s.of)
	case !a.isLast():
		return nil, fmt.Errorf("the softmax is along axis %d, and not the last", a.axis)
	}
	opts, err := s.options(r, s.of.Shape())
	if err != nil {
		return nil, err
	}
	return ops.ScaledSoftMax(r.get(s.of), s.factor, opts...)
}

func variableScale(n *node) error {
	if a, b := binary(n, "⊙"); a != nil && (a.IsScalar() || b.IsScalar()) {
		return errScale
	}
	if _, b := binary(n, "÷"); b != nil && b.IsScalar() {
		return errScale
	}
	return nil
}

var errScale = errors.New("the scale is not an ordinary constant; make it with gorgonia.NewConstant")
