package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// KLDivergence returns Σ p·(log p − log q) along the last axis, averaged over the rows, where p is
// the softmax of teacher and q that of student. Both are logits, of one type and shape, and both
// have gradients. For half logits the result is float32.
//
// It takes [WithReduction], [WithInPlaceBackward], which gives up the student's logits, and a positive
// [WithLogitScale]. To distil at temperature T, scale by 1/T and multiply the result by T².
// A class to which the teacher gives no probability adds nothing.
func KLDivergence(student, teacher *Node, opts ...LossOption) (*Node, error) {
	o, err := newLossOptions(opts, "WithReduction", "WithInPlaceBackward", "WithLogitScale")
	if err != nil {
		return nil, invalid(op.KLDivergence{}.Name(), err)
	}
	return adapter.ApplyOp(op.KLDivergence{Scale: o.Scale, Reduction: o.Reduction, InPlace: o.InPlace}, student, teacher)
}
