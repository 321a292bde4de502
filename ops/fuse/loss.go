package fuse

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/option"
	"github.com/fusegrad/fusegrad/ops"
)

// loss is factor times the cross-entropy of some logits, summed over the rows or not.
type loss struct {
	along
	targets   *node
	factor    float64
	reduction ops.Reduction
	logs      []*node // the log-probabilities, and what is made of them on the way to the product
}

// asLoss takes in the signs and the user's denominator, so that the loss's upstream gradient can be a constant.
// A near miss is an error only at its innermost sum, so that it is reported once.
func asLoss(n *node) (l loss, ok bool, err error) {
	s, sums := unscaled(n, keepsOrder), 0
	var last *node
	for l.factor = -s.factor; is(s.of, "sumOp") && sums < 4; sums, l.factor = sums+1, l.factor*s.factor {
		last, s = s.of, unscaled(operand(s.of, 0), keepsOrder)
	}
	for _, pair := range eitherWay(s.of, "⊙") {
		logs := unscaled(pair[0], keepsRows)
		l.along, ok = asLogSoftMax(logs.of)
		if ok && sums > 0 && sameShape(pair[0], pair[1]) {
			l.targets, l.factor, l.logs = pair[1], l.factor*logs.factor, logs.path
			err = l.settle(n, last, sums)
			if err == nil || last == n {
				return l, err == nil, err
			}
			return l, false, nil
		}
		if _, plain, _ := asSoftMax(logs.of); plain && last == n {
			err = errors.New("the targets multiply the probabilities, and not their logarithms")
		}
	}
	for _, pair := range eitherWay(s.of, "+") {
		if _, ok := asLogSoftMax(pair[0]); ok && last == n {
			err = errors.New("the log-probabilities are added to something, and not multiplied by targets")
		}
	}
	return l, false, err
}

// settle finds the reduction of a loss n, whose innermost sum is last.
func (l *loss) settle(n, last *node, sums int) error {
	summed, axis := reduction(last, "sumOp")
	switch {
	case !l.isLast():
		return fmt.Errorf("the softmax is along axis %d, and not the last", l.axis)
	case size(n) == 1:
		l.reduction = ops.ReduceSum
	case sums == 1 && summed != nil && keepsRows(summed, l.x) && axis == summed.Dims()-1:
		l.reduction = ops.ReduceNone
	default:
		return fmt.Errorf("the sum is along the axes %v, and not the classes", native.Ints(last, "along"))
	}
	return nil
}

func (l loss) options(more ...ops.LossOption) []ops.LossOption {
	return append(more, ops.WithReduction(l.reduction), func(o *option.Loss) error {
		o.Rewritten, o.Factor = true, l.factor
		return nil
	})
}

func crossEntropy(r *rewriter, n *node) (*node, error) {
	l, ok, err := asLoss(n)
	if !ok {
		return nil, err
	}
	logits, opts := r.get(l.x), l.options()
	// The op checks for itself that no other node needs the memory, but it cannot know of the user.
	if !logits.IsVar() && r.sharedInput("", l.along, []*node{l.x}) == nil {
		opts = append(opts, ops.WithInPlaceBackward())
	}
	targets, err := reshaped(r.get(l.targets), l.x.Shape())
	if err != nil {
		return nil, err
	}
	return ops.CrossEntropy(logits, targets, opts...)
}

func linearCrossEntropy(r *rewriter, n *node) (*node, error) {
	l, ok, _ := asLoss(n)
	if !ok {
		return nil, nil
	}
	p, ok := asProduct(l.x)
	switch {
	case !ok:
		return nil, nil
	case p.Batch > 1 || p.TransA || p.N != l.x.Shape()[l.axis] || p.a.Dims() != 2 || p.b.Dims() != 2:
		return nil, errors.New("the logits are not x·W or x·Wᵀ of two matrices")
	}
	if err := cmp.Or(r.shared("the log-probabilities", l.logs...), r.sharedInput("the logits", l.along, p.path)); err != nil {
		return nil, err
	}
	opts := l.options(func(o *option.Loss) error { o.ColumnWeights = !p.TransB; return nil })
	if p.bias != nil {
		opts = append(opts, ops.WithBias(r.get(p.bias)))
	}
	targets, err := reshaped(r.get(l.targets), l.x.Shape())
	if err != nil {
		return nil, err
	}
	return ops.LinearCrossEntropy(r.get(p.a), r.get(p.b), targets, opts...)
}
