package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// KLDivergence returns Σ p·(log p − log q) along the last axis, averaged over the rows, where p is
// the softmax of teacher and q that of student. Both are logits, of one type and shape, and both
// have gradients. For half logits the result is float32.
//
// It takes [WithReduction], [WithLabels], [WithIgnoreIndex], [WithInPlaceBackward], which gives up the student's
// logits, and a positive [WithLogitScale]. To distil at temperature T, scale by 1/T and multiply the result by T².
// A class to which the teacher gives no probability adds nothing.
func KLDivergence(student, teacher *Node, opts ...LossOption) (*Node, error) {
	return divergence(student, teacher, false, 0, opts)
}

// JSDivergence is like [KLDivergence], but is the generalised Jensen–Shannon divergence
//
//	β·KL(p ‖ m) + (1 − β)·KL(q ‖ m), where m = β·p + (1 − β)·q
//
// for beta in (0, 1). By convention, as in TRL, it is KL(p ‖ q) at 0 and KL(q ‖ p) at 1.
func JSDivergence(student, teacher *Node, beta float64, opts ...LossOption) (*Node, error) {
	return divergence(student, teacher, true, beta, opts)
}

func divergence(student, teacher *Node, jensenShannon bool, beta float64, opts []LossOption) (*Node, error) {
	o, err := newLossOptions(opts, "WithReduction", "WithInPlaceBackward", "WithLogitScale", "WithLabels", "WithIgnoreIndex")
	loss := op.Divergence{Comparison: o.Comparison(), InPlace: o.InPlace}
	loss.JensenShannon, loss.Beta = jensenShannon, beta
	if err != nil {
		return nil, invalid(loss.Name(), err)
	}
	return adapter.ApplyOp(loss, append([]*Node{student, teacher}, given(o.Labels)...)...)
}
