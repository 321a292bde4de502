package native

import (
	"slices"

	"gorgonia.org/gorgonia"
)

// statistics are the steps of a stable softmax of a matrix's rows.
type statistics struct{ max, shifted, exps, sum *Node }

func statisticsOf(m *Node) (s statistics) {
	s.max = must(gorgonia.Max(m, 1))
	s.shifted = sub(m, across(s.max, m))
	s.exps = must(gorgonia.Exp(s.shifted))
	s.sum = rowSum(s.exps)
	return s
}

func (s statistics) logSum() *Node { return must(gorgonia.Log(s.sum)) }

func (s statistics) logSoftMax() *Node { return sub(s.shifted, across(s.logSum(), s.shifted)) }

func (s statistics) logSumExp() *Node { return add(s.max, s.logSum()) }

// SoftMax is the reference for ops.SoftMax.
func SoftMax(x *Node, axis int) (y *Node, err error) {
	defer caught("SoftMax", &err)
	r := asRows(x, axis)
	s := statisticsOf(r.Node)
	return r.restore(div(s.exps, across(s.sum, s.exps))), nil
}

// LogSoftMax is the reference for ops.LogSoftMax.
func LogSoftMax(x *Node, axis int) (y *Node, err error) {
	defer caught("LogSoftMax", &err)
	r := asRows(x, axis)
	return r.restore(statisticsOf(r.Node).logSoftMax()), nil
}

// SoftMin is the reference for ops.SoftMin.
func SoftMin(x *Node, axis int) (y *Node, err error) {
	defer caught("SoftMin", &err)
	return SoftMax(scaled(x, -1), axis)
}

// LogSumExp is the reference for ops.LogSumExp.
func LogSumExp(x *Node, axis int) (y *Node, err error) {
	defer caught("LogSumExp", &err)
	r := asRows(x, axis)
	return reshape(statisticsOf(r.Node).logSumExp(), r.others()...), nil
}

// SoftMaxStats is the reference for ops.SoftMaxStats where no maxima tie:
// Gorgonia's Max gives each of them the whole gradient.
func SoftMaxStats(x *Node, axis int) (max, sum *Node, err error) {
	defer caught("SoftMaxStats", &err)
	r := asRows(x, axis)
	s, shape := statisticsOf(r.Node), slices.Insert(r.others(), r.axis, 1)
	return reshape(s.max, shape...), reshape(s.sum, shape...), nil
}

// ScaledSoftMax is the reference for ops.ScaledSoftMax. mask has the shape of x
// and is added after scaling, so −Inf hides. Each row needs a place that is visible.
func ScaledSoftMax(x *Node, scale float64, mask *Node) (y *Node, err error) {
	defer caught("ScaledSoftMax", &err)
	x = scaled(x, scale)
	if mask != nil {
		x = add(x, mask)
	}
	return SoftMax(x, -1)
}

// SparseMax is the reference for ops.SparseMax. Gorgonia has no sort, so it takes a step of Michelot's method for each element of a row.
func SparseMax(x *Node, axis int) (y *Node, err error) {
	defer caught("SparseMax", &err)
	r := asRows(x, axis)
	kept := must(gorgonia.Gte(r.Node, r.Node, true))
	for range r.Shape()[1] {
		threshold := across(div(sub(rowSum(mul(r.Node, kept)), number(x, 1)), rowSum(kept)), r.Node)
		kept = must(gorgonia.Gt(r.Node, threshold, true))
		y = mul(sub(r.Node, threshold), kept)
	}
	return r.restore(y), nil
}
