package fuse

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/ops"
)

func attention(r *rewriter, n *node) (*node, error) {
	mix, ok := asProduct(n)
	if !ok || mix.bias != nil {
		return nil, nil
	}
	weights := unscaled(mix.a, keepsRows)
	p := weights.of
	if is(p, "dropoutOp") {
		p = operand(p, 0)
	}
	softMax, ok, _ := asSoftMax(p)
	if !ok {
		return nil, nil
	}
	s := asScores(softMax.x)
	dots, ok := asProduct(s.of)
	switch {
	case !ok || dots.bias != nil:
		return nil, cmp.Or(variableScale(s.of), errors.New("the softmax is not of a scaled and masked product"))
	case p != weights.of || weights.factor != 1:
		return nil, errors.New("the probabilities are changed before they meet the values")
	case !softMax.isLast():
		return nil, fmt.Errorf("the softmax is along axis %d, and not the last", softMax.axis)
	case dots.TransA || !dots.TransB || mix.TransA || mix.TransB || dots.Batch != mix.Batch || dots.M != mix.M || dots.N != mix.K:
		return nil, errors.New("the products are not q·kᵀ and p·v")
	case dots.K != mix.N || dots.K > kernel.MaxHeadSize:
		return nil, fmt.Errorf("the keys have size %d and the values %d; want one size of at most %d", dots.K, mix.N, kernel.MaxHeadSize)
	}
	if err := cmp.Or(r.shared("the probabilities", weights.path...), r.sharedInput("the scores", softMax, s.path)); err != nil {
		return nil, err
	}
	heads := []int{1, dots.Batch}
	if s.of.Dims() == 4 {
		heads = s.of.Shape()[:2]
	}
	inHeads := func(x *node, length int) (*node, error) {
		return reshaped(r.get(x), slices.Concat(heads, []int{length, dots.K}))
	}
	q, qErr := inHeads(dots.a, dots.M)
	k, kErr := inHeads(dots.b, dots.N)
	v, vErr := inHeads(mix.b, dots.N)
	opts, err := s.options(r, slices.Concat(heads, []int{dots.M, dots.N}))
	if err := cmp.Or(qErr, kErr, vErr, err); err != nil {
		return nil, err
	}
	return ops.Attention(q, k, v, append(opts, ops.WithScale(s.factor))...)
}
