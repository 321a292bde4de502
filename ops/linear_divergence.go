package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// LinearKLDivergence is the [KLDivergence] of the logits student·studentWeightᵀ and teacher·teacherWeightᵀ.
// student and teacher are hidden states [..., H] of one type, and the weights are [V, H]. The two models may
// differ in H, and a float32 state may go with a weight of a half type.
//
// It never holds all the logits, but works through them in tiles, under [WithScratchLimit]. Every argument
// has a gradient; one that is not asked for, such as a frozen teacher's, costs no product. Nor does a row that
// [WithLabels] ignores. It also takes [WithReduction], [WithLogitScale], [WithIgnoreIndex], [WithBias]
// and [WithTeacherBias].
func LinearKLDivergence(student, studentWeight, teacher, teacherWeight *Node, opts ...LossOption) (*Node, error) {
	return linearDivergence([]*Node{student, studentWeight, teacher, teacherWeight}, false, 0, opts)
}

// LinearJSDivergence is to [JSDivergence] as [LinearKLDivergence] is to [KLDivergence].
func LinearJSDivergence(student, studentWeight, teacher, teacherWeight *Node, beta float64, opts ...LossOption) (*Node, error) {
	return linearDivergence([]*Node{student, studentWeight, teacher, teacherWeight}, true, beta, opts)
}

func linearDivergence(heads []*Node, jensenShannon bool, beta float64, opts []LossOption) (*Node, error) {
	o, err := newLossOptions(opts, "WithReduction", "WithLogitScale", "WithLabels", "WithIgnoreIndex", "WithBias", "WithTeacherBias", "WithScratchLimit")
	loss := op.LinearDivergence{
		Comparison: o.Comparison(), Bias: o.Bias != nil, TeacherBias: o.TeacherBias != nil, ScratchLimit: o.ScratchLimit, Shard: o.Shard,
	}
	loss.JensenShannon, loss.Beta = jensenShannon, beta
	if err != nil {
		return nil, invalid(loss.Name(), err)
	}
	return adapter.ApplyOp(loss, append(heads, given(o.Bias, o.TeacherBias, o.Labels)...)...)
}
