package ops_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops/fuse"
)

// term is a node of Gorgonia's own ops, with a way to work out in plain float64 what it should hold.
// All are side × side, or one number for each line, or scalars, so that a wrong axis or operand still fits.
type term struct {
	*node
	eval func() []float64
}

const side = 4

// algebra makes the terms of one graph.
type algebra struct {
	*rand.Rand
	graph  *gorgonia.ExprGraph
	dt     tensor.Dtype
	leaves gorgonia.Nodes
	values [][]float64
	epoch  int // what was evaluated in an earlier one is stale
}

func (a *algebra) leaf(shape ...int) term {
	values := rounded(a.dt, normals(a.Rand, tensor.Shape(shape).TotalSize(), 1))
	n := leaf(a.graph, fmt.Sprint("leaf ", len(a.leaves)), valueOf(a.dt, values, shape...))
	a.leaves, a.values = append(a.leaves, n), append(a.values, values)
	return term{n, func() []float64 { return values }}
}

func (a *algebra) square() term { return a.leaf(side, side) }

// made is a term whose element i is at(i).
func (a *algebra) made(n *node, at func(i int) float64) term {
	values, epoch := make([]float64, max(n.Shape().TotalSize(), 1)), -1
	return term{n, func() []float64 {
		for i := 0; epoch != a.epoch && i < len(values); i++ {
			values[i] = at(i)
		}
		epoch = a.epoch
		return values
	}}
}

func (t term) at(i int) float64 {
	values := t.eval()
	return values[i%len(values)]
}

func (a *algebra) number(v float64) term {
	return a.made(gorgonia.NewConstant(valueOf(a.dt, []float64{v}), gorgonia.WithName(fmt.Sprint("constant ", v))), func(int) float64 { return v })
}

func (a *algebra) apply(op func(*node) (*node, error), f func(float64) float64, x term) term {
	return a.made(must(op(x.node)), func(i int) float64 { return f(x.at(i)) })
}

func (a *algebra) exp(x term) term  { return a.apply(gorgonia.Exp, math.Exp, x) }
func (a *algebra) log(x term) term  { return a.apply(gorgonia.Log, math.Log, x) }
func (a *algebra) tanh(x term) term { return a.apply(gorgonia.Tanh, math.Tanh, x) }
func (a *algebra) neg(x term) term {
	return a.apply(gorgonia.Neg, func(v float64) float64 { return -v }, x)
}

func (a *algebra) add(x, y term) term {
	return a.made(must(gorgonia.Add(x.node, y.node)), func(i int) float64 { return x.at(i) + y.at(i) })
}

func (a *algebra) sub(x, y term) term {
	return a.made(must(gorgonia.Sub(x.node, y.node)), func(i int) float64 { return x.at(i) - y.at(i) })
}

func (a *algebra) mul(x, y term) term {
	return a.made(must(gorgonia.HadamardProd(x.node, y.node)), func(i int) float64 { return x.at(i) * y.at(i) })
}

func (a *algebra) div(x, y term) term {
	return a.made(must(gorgonia.HadamardDiv(x.node, y.node)), func(i int) float64 { return x.at(i) / y.at(i) })
}

func (t term) line(i, axis int) (values []float64) {
	for j := range side {
		values = append(values, t.at([]int{j*side + i, i*side + j}[axis]))
	}
	return values
}

func (a *algebra) sum(x term, axis int) term {
	return a.made(must(gorgonia.Sum(x.node, axis)), func(i int) float64 { return total(x.line(i, axis)) })
}

func (a *algebra) max(x term, axis int) term {
	return a.made(must(gorgonia.Max(x.node, axis)), func(i int) float64 { return slices.Max(x.line(i, axis)) })
}

func (a *algebra) sumAll(x term) term {
	return a.made(must(gorgonia.Sum(x.node)), func(int) float64 { return total(x.eval()) })
}

func (a *algebra) mean(x term) term {
	return a.made(must(gorgonia.Mean(x.node)), func(int) float64 { return total(x.eval()) / float64(len(x.eval())) })
}

// spread repeats a vector along an axis, to the shape of like.
func (a *algebra) spread(v, like term, axis int) term {
	n, _, err := gorgonia.Broadcast(v.node, like.node, gorgonia.NewBroadcastPattern([]byte{byte(axis)}, nil))
	return a.made(must(n, err), func(i int) float64 { return v.at([]int{i % side, i / side}[axis]) })
}

func (a *algebra) transposed(x term) term {
	return a.made(must(gorgonia.Transpose(x.node)), func(i int) float64 { return x.at(i%side*side + i/side) })
}

func (a *algebra) product(x, y term) term {
	return a.made(must(gorgonia.Mul(x.node, y.node)), func(i int) float64 { return dotOf(x.line(i/side, 1), y.line(i%side, 0)) })
}

func (a *algebra) shifted(x term, axis int) term { return a.sub(x, a.spread(a.max(x, axis), x, axis)) }

// softMax is written in one of several ways.
func (a *algebra) softMax(x term, axis int) term {
	way := a.IntN(4)
	if way == 0 {
		return a.made(must(gorgonia.SoftMax(x.node, axis)), func(i int) float64 {
			line := x.line([]int{i % side, i / side}[axis], axis)
			for j, v := range line {
				line[j] = math.Exp(v - x.at(i))
			}
			return 1 / total(line)
		})
	}
	if way == 1 {
		x = a.shifted(x, axis)
	}
	e := a.exp(x)
	if way == 2 {
		return a.mul(a.spread(a.apply(gorgonia.Inverse, func(v float64) float64 { return 1 / v }, a.sum(e, axis)), e, axis), e)
	}
	return a.div(e, a.spread(a.sum(e, axis), e, axis))
}

func (a *algebra) logSumExp(x term, axis int) term {
	if a.IntN(2) == 0 {
		return a.log(a.sum(a.exp(x), axis))
	}
	return a.add(a.max(x, axis), a.log(a.sum(a.exp(a.shifted(x, axis)), axis)))
}

func (a *algebra) logSoftMax(x term, axis int) term {
	switch a.IntN(3) {
	case 0:
		return a.log(a.softMax(x, axis))
	case 1:
		return a.sub(x, a.spread(a.logSumExp(x, axis), x, axis))
	}
	z := a.shifted(x, axis)
	return a.sub(z, a.spread(a.log(a.sum(a.exp(z), axis)), z, axis))
}

// loss is a cross-entropy with the sign and the denominator in one of their usual places.
func (a *algebra) loss(logs, targets term) term {
	switch a.IntN(5) {
	case 0:
		return a.neg(a.mean(a.mul(targets, logs)))
	case 1:
		return a.mean(a.neg(a.sum(a.mul(logs, targets), 1)))
	case 2:
		return a.div(a.sumAll(a.mul(a.neg(logs), targets)), a.number(7))
	case 3:
		return a.sumAll(a.mul(a.sum(a.mul(logs, targets), 1), a.leaf(side)))
	}
	return a.mul(a.number(-0.25), a.sumAll(a.sum(a.mul(targets, logs), 0)))
}

func (a *algebra) mask(like term) term {
	if axis := a.IntN(3); axis < 2 {
		return a.spread(a.leaf(side), like, axis)
	}
	return a.square()
}

func (a *algebra) scores(q, k term) term {
	s := a.div(a.product(q, a.transposed(k)), a.number(2))
	if a.IntN(2) == 0 {
		s = a.add(s, a.mask(s))
	}
	return s
}

// pattern builds results from some earlier terms. It should fuse by one rule, or never by another.
type pattern struct {
	name       string
	by, notBy  fuse.Rule
	reportSays string
	build      func(a *algebra, x, y, z term) []term
}

func oneResult(build func(a *algebra, x, y, z term) term) func(*algebra, term, term, term) []term {
	return func(a *algebra, x, y, z term) []term { return []term{build(a, x, y, z)} }
}

var patterns = []pattern{
	{"attention", fuse.Attention, fuse.Product, "", oneResult(func(a *algebra, q, k, v term) term { return a.product(a.softMax(a.scores(q, k), 1), v) })},
	{"attention and a bias", fuse.Product, "", "", oneResult(func(a *algebra, q, k, v term) term {
		y := a.product(a.softMax(a.scores(q, k), 1), v)
		return a.add(y, a.spread(a.leaf(side), y, 0))
	})},
	{"attention down the columns", fuse.SoftMax, fuse.Attention, "along axis 0, and not the last",
		oneResult(func(a *algebra, q, k, v term) term { return a.product(a.softMax(a.scores(q, k), 0), v) })},
	{"attention without the transpose", fuse.SoftMax, fuse.Attention, "the products are not",
		oneResult(func(a *algebra, q, k, v term) term { return a.product(a.softMax(a.product(q, k), 1), v) })},
	{"attention with a bias before the scale", fuse.ScaledSoftMax, fuse.Attention, "not of a scaled and masked product", oneResult(func(a *algebra, q, k, v term) term {
		s := a.product(q, a.transposed(k))
		return a.product(a.softMax(a.mul(a.add(s, a.spread(a.leaf(side), s, 0)), a.number(0.5)), 1), v)
	})},
	{"attention whose probabilities are read", fuse.ScaledSoftMax, fuse.Attention, "something else reads the probabilities", func(a *algebra, q, k, v term) []term {
		p := a.softMax(a.scores(q, k), 1)
		return []term{a.product(p, v), p}
	}},
	{"linear loss", fuse.LinearCrossEntropy, fuse.Product, "", oneResult(func(a *algebra, x, w, targets term) term {
		if a.IntN(2) == 0 {
			w = a.transposed(w)
		}
		logits := a.product(x, w)
		if a.IntN(2) == 0 {
			logits = a.add(logits, a.spread(a.leaf(side), logits, 0))
		}
		return a.loss(a.logSoftMax(logits, 1), targets)
	})},
	{"a loss whose logits are read", fuse.CrossEntropy, fuse.LinearCrossEntropy, "something else reads the logits", func(a *algebra, x, w, targets term) []term {
		logits := a.product(x, w)
		return []term{a.loss(a.logSoftMax(logits, 1), targets), logits}
	}},
	{"loss", fuse.CrossEntropy, fuse.LogSoftMax, "", oneResult(func(a *algebra, x, y, targets term) term { return a.loss(a.logSoftMax(a.add(x, y), 1), targets) })},
	{"a loss down the columns", fuse.LogSoftMax, fuse.CrossEntropy, "along axis 0, and not the last",
		oneResult(func(a *algebra, x, _, targets term) term { return a.loss(a.logSoftMax(x, 0), targets) })},
	{"a loss without the logarithm", fuse.SoftMax, fuse.CrossEntropy, "and not their logarithms",
		oneResult(func(a *algebra, x, _, targets term) term { return a.loss(a.softMax(x, 1), targets) })},
	{"scale and mask", fuse.ScaledSoftMax, fuse.SoftMax, "", oneResult(func(a *algebra, x, _, _ term) term { return a.softMax(a.add(a.mask(x), a.mul(x, a.number(-1.5))), 1) })},
	{"a scale that can change", fuse.SoftMax, fuse.ScaledSoftMax, "not an ordinary constant",
		oneResult(func(a *algebra, x, y, _ term) term { return a.softMax(a.mul(x, a.mean(y)), 1) })},
	{"softmin", fuse.SoftMin, fuse.SoftMax, "", oneResult(func(a *algebra, x, _, _ term) term { return a.softMax(a.neg(x), a.IntN(2)) })},
	{"softmax", fuse.SoftMax, fuse.Reshape, "", oneResult(func(a *algebra, x, _, _ term) term { return a.softMax(x, a.IntN(2)) })},
	{"a sum that is spread the other way", fuse.Reshape, fuse.SoftMax, "not spread along the axis",
		oneResult(func(a *algebra, x, _, _ term) term { return a.div(a.exp(x), a.spread(a.sum(a.exp(x), 1), x, 0)) })},
	{"the sum of another operand", fuse.Reshape, fuse.SoftMax, "not just the sum",
		oneResult(func(a *algebra, x, y, _ term) term { return a.div(a.exp(x), a.spread(a.sum(a.exp(y), 1), x, 1)) })},
	{"a constant in the divisor", fuse.Reshape, fuse.SoftMax, "not just the sum",
		oneResult(func(a *algebra, x, _, _ term) term {
			return a.div(a.exp(x), a.spread(a.add(a.sum(a.exp(x), 1), a.number(0.5)), x, 1))
		})},
	{"the maximum along the other axis", fuse.SoftMax, fuse.SoftMaxStats, "", oneResult(func(a *algebra, x, _, _ term) term {
		e := a.exp(a.shifted(x, 0))
		return a.div(e, a.spread(a.sum(e, 1), e, 1))
	})},
	{"log-softmax", fuse.LogSoftMax, fuse.SoftMax, "", oneResult(func(a *algebra, x, _, _ term) term { return a.logSoftMax(x, a.IntN(2)) })},
	{"log-sum-exp", fuse.LogSumExp, fuse.SoftMaxStats, "", oneResult(func(a *algebra, x, _, _ term) term { return a.logSumExp(x, a.IntN(2)) })},
	{"another maximum added back", fuse.SoftMaxStats, fuse.LogSumExp, "",
		oneResult(func(a *algebra, x, y, _ term) term {
			return a.add(a.max(y, 1), a.log(a.sum(a.exp(a.shifted(x, 1)), 1)))
		})},
	{"statistics", fuse.SoftMaxStats, fuse.Reshape, "", func(a *algebra, x, _, _ term) []term {
		axis := a.IntN(2)
		return []term{a.max(x, axis), a.sum(a.exp(a.shifted(x, axis)), axis)}
	}},
	{"products", fuse.Product, "", "", oneResult(func(a *algebra, x, y, z term) term {
		return a.product(a.product(a.transposed(x), a.transposed(y)), a.product(a.transposed(z), z))
	})},
	{"a reshape that is overwritten", fuse.Reshape, "", "", oneResult(func(a *algebra, x, _, _ term) term {
		flat := a.made(must(gorgonia.Reshape(x.node, tensor.Shape{side * side})), x.at)
		return a.add(a.made(must(gorgonia.Reshape(a.mul(flat, a.number(2)).node, tensor.Shape{side, side})), func(i int) float64 { return 2 * x.at(i) }), x)
	})},
	{"inverse root", fuse.InverseSqrt, "", "", oneResult(func(a *algebra, x, _, _ term) term {
		return a.apply(gorgonia.InverseSqrt, func(v float64) float64 { return 1 / math.Sqrt(v) }, a.exp(x))
	})},
}
