package native

import (
	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/ops"
)

// Loss holds the options of [CrossEntropy], named as in package ops.
type Loss struct {
	LabelSmoothing, ZLoss, SoftCap float64
	LogitScale                     float64 // 0 stands for 1
	Reduction                      ops.Reduction
	ClassWeights                   *Node
	// OneHot says that the targets stand for class labels: a row is all zeros if
	// it is ignored, and the mean divides by the weight of the labels.
	OneHot bool
}

// CrossEntropy is the reference for ops.CrossEntropy. Gorgonia has no loss of
// class labels, so targets has the logits' shape. The logits must be finite, and
// a mean needs a row that is not ignored.
func CrossEntropy(logits, targets *Node, o Loss) (loss *Node, err error) {
	defer caught("CrossEntropy", &err)
	r, t := asRows(logits, -1), asRows(targets, -1).Node
	z := r.Node
	if o.LogitScale != 0 {
		z = scaled(z, o.LogitScale)
	}
	if o.SoftCap != 0 {
		z = scaled(must(gorgonia.Tanh(scaled(z, 1/o.SoftCap))), o.SoftCap)
	}
	weigh := func(m *Node) *Node {
		if o.ClassWeights == nil {
			return m
		}
		return mul(m, down(o.ClassWeights, m))
	}
	keep := func(perRow *Node) *Node {
		if o.OneHot {
			return mul(perRow, rowSum(t))
		}
		return perRow
	}
	reduce := func(perRow, labels *Node) *Node {
		switch {
		case o.Reduction == ops.ReduceNone:
			return reshape(perRow, r.others()...)
		case o.Reduction == ops.ReduceSum:
			return must(gorgonia.Sum(perRow))
		case o.OneHot:
			return div(must(gorgonia.Sum(perRow)), must(gorgonia.Sum(labels)))
		default:
			return scaled(must(gorgonia.Sum(perRow)), 1/float64(z.Shape()[0]))
		}
	}

	q, s := t, statisticsOf(z)
	if o.LabelSmoothing != 0 {
		q = add(scaled(t, 1-o.LabelSmoothing), number(t, o.LabelSmoothing/float64(z.Shape()[1])))
	}
	loss = reduce(keep(scaled(rowSum(mul(s.logSoftMax(), weigh(q))), -1)), weigh(t))
	if o.ZLoss != 0 {
		loss = add(loss, reduce(keep(scaled(must(gorgonia.Square(s.logSumExp())), o.ZLoss)), t))
	}
	return loss, nil
}

// KLDivergence is the reference for ops.KLDivergence under ops.ReduceNone. The logits must be finite.
func KLDivergence(student, teacher *Node, scale float64) (loss *Node, err error) {
	defer caught("KLDivergence", &err)
	r := asRows(student, -1)
	logP, logQ := statisticsOf(scaled(asRows(teacher, -1).Node, scale)).logSoftMax(), statisticsOf(scaled(r.Node, scale)).logSoftMax()
	return reshape(rowSum(mul(must(gorgonia.Exp(logP)), sub(logP, logQ))), r.others()...), nil
}

// JSDivergence is the reference for ops.JSDivergence under ops.ReduceNone, for beta in (0, 1). No probability may round to 0.
func JSDivergence(student, teacher *Node, beta, scale float64) (loss *Node, err error) {
	defer caught("JSDivergence", &err)
	r := asRows(student, -1)
	logP, logQ := statisticsOf(scaled(asRows(teacher, -1).Node, scale)).logSoftMax(), statisticsOf(scaled(r.Node, scale)).logSoftMax()
	p, q := scaled(must(gorgonia.Exp(logP)), beta), scaled(must(gorgonia.Exp(logQ)), 1-beta)
	logM := must(gorgonia.Log(add(p, q)))
	return reshape(rowSum(add(mul(p, sub(logP, logM)), mul(q, sub(logQ, logM)))), r.others()...), nil
}
