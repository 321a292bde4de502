package op

import (
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// ScaledSoftMax is the softmax of Scale·x along the last axis, under some masks.
// If other processes hold the rest of each row, its last operand is their [RowStats].
type ScaledSoftMax struct {
	Scale float64
	Masking
}

func (o ScaledSoftMax) Name() string { return o.Shard.name("ops.ScaledSoftMax") }

func (o ScaledSoftMax) Define(in adapter.Operands) (adapter.Def, error) {
	x, m, err := o.check(in)
	if err != nil {
		return adapter.Def{}, err
	}
	problem := x.Problem(len(x.Shape) - 1)
	problem.Writes, problem.Masked = true, true
	def := adapter.Def{
		Dtype: x.Dtype, Shape: x.Shape, Problem: problem, Collective: o.Shard.Collective, Probabilities: true,
		Forward: func(a adapter.Args) kernel.Call {
			c := kernel.MaskedSoftMax{Lines: problem.Lines, Masks: m.with(a.In), Scale: o.Scale, X: a.In[0], Y: a.Out, SinkShares: a.Saved}
			if o.Shard.SameRows != nil {
				return withStats(c, a.In[len(a.In)-1])
			}
			return c
		},
		Grads: []adapter.Grad{o.gradient(m, problem)},
	}
	if o.Bias {
		def.Grads = append(def.Grads, adapter.Grad{Of: m.biasAt, Output: true, Kernel: m.softMaxBiasGrad})
	}
	if o.Sinks {
		def.Saves = m.rows().Outer
		def.Grads = append(def.Grads, adapter.Grad{Of: m.sinksAt, Output: true, Kernel: m.softMaxSinksGrad})
	}
	if o.Shard.SameRows == nil {
		def.Log = ScaledLogSoftMax(o)
	}
	return def, nil
}

// gradient is that of x.
func (o ScaledSoftMax) gradient(m masks, problem *kernel.Problem) adapter.Grad {
	g := adapter.Grad{Output: true, Over: adapter.OverUpstream, Kernel: func(a adapter.Args) kernel.Call {
		c := o.Shard.MaskedSoftMaxGrad(kernel.MaskedSoftMaxGrad{
			Lines: problem.Lines, Bounds: m.with(a.In).Bounds, Scale: o.Scale, Y: a.Out, DY: a.Upstream, DX: a.Grad,
		})
		if o.Cap == 0 {
			return c
		}
		return kernel.Sequence{c, o.throughCap(a.In[0], a.Grad)}
	}}
	if o.Cap != 0 {
		g.Inputs = append(g.Inputs, 0)
	}
	if o.Documents {
		g.Inputs = append(g.Inputs, m.spansAt)
	}
	return g
}

func (o ScaledSoftMax) tanhOf(x expr) expr {
	return apply(kernel.Tanh, mul(x, constant(o.Scale/o.Cap)))
}

// throughCap multiplies dx by the slope of the cap. A 0 stays, since a hidden x may be NaN.
func (o ScaledSoftMax) throughCap(x, dx kernel.Buffer) kernel.Call {
	grad, tanh := element(0), o.tanhOf(element(1))
	return evaluate(dx, where(grad, mul(grad, sub(constant(1), mul(tanh, tanh))), constant(0)), laidOut{Buffer: dx}, laidOut{Buffer: x})
}

func (o ScaledSoftMax) check(in adapter.Operands) (x adapter.Operand, m masks, err error) {
	if err := Finite("scale", o.Scale); err != nil {
		return x, m, err
	}
	if x, _, err = alongAxis(in, -1); err != nil {
		return x, m, err
	}
	m, err = o.layOut(in, 1, o.Scale, x)
	return x, m, err
}

func (l masks) softMaxBiasGrad(a adapter.Args) kernel.Call {
	return withScratch(a.Out.Type, []int{a.Out.Len, a.Out.Len}, func(scratch []kernel.Buffer) kernel.Call {
		return kernel.Sequence{
			kernel.MaskedSoftMaxGrad{Lines: l.rows(), Scale: 1, Y: a.Out, DY: a.Upstream, DX: scratch[0]},
			l.sumToBias(scratch[0], scratch[1], a.Grad),
		}
	})
}

// softMaxSinksGrad sums −share·Σ y·dy over each head's rows.
func (l masks) softMaxSinksGrad(a adapter.Args) kernel.Call {
	return l.sumToSinks(a.Saved.Type, a.Grad, func(terms kernel.Buffer) kernel.Call {
		return kernel.Sequence{
			kernel.MaskedSoftMaxGrad{Lines: l.rows(), Scale: 1, Y: a.Out, DY: a.Upstream, Dot: terms},
			evaluate(terms, neg(mul(element(0), element(1))), laidOut{Buffer: terms}, laidOut{Buffer: a.Saved}),
		}
	})
}

// sumToSinks sums one term of type t for each row, which compute gives, to the gradient of the sinks.
func (l masks) sumToSinks(t kernel.Type, grad kernel.Buffer, compute func(terms kernel.Buffer) kernel.Call) kernel.Call {
	s := l.sinkSums()
	return withScratch(t, append(s.counts(), l.rows().Outer), func(scratch []kernel.Buffer) kernel.Call {
		terms := scratch[len(s)]
		return kernel.Sequence{compute(terms), s.through(terms, scratch, grad)}
	})
}

func (l masks) sinkSums() sums { return sumsTo(l.sinksShape, withAxis(l.scores, len(l.scores)-1, 1)) }

// RowStats is the peak and the sum of each row of a [ScaledSoftMax], over all the processes that share it.
// The exchange is an op of its own, so that computing the softmax again needs no other process.
type RowStats ScaledSoftMax

func (o RowStats) Name() string { return ScaledSoftMax(o).Name() }

func (o RowStats) Define(in adapter.Operands) (adapter.Def, error) {
	x, m, err := ScaledSoftMax(o).check(in)
	if err != nil {
		return adapter.Def{}, err
	}
	lines := m.rows()
	return adapter.Def{
		Dtype: x.Wide(), Shape: tensor.Shape{3, lines.Outer}, Collective: o.Shard.Collective,
		Forward: func(a adapter.Args) kernel.Call {
			c := kernel.MaskedSoftMax{Lines: lines, Masks: m.with(a.In), Scale: o.Scale, X: a.In[0]}
			return o.Shard.MaskedSoftMaxStats(withStats(c, a.Out), a.Out.From(2*lines.Outer))
		},
	}, nil
}

func withStats(c kernel.MaskedSoftMax, stats kernel.Buffer) kernel.MaskedSoftMax {
	c.Peak, c.Sum = stats.Slice(0, c.Outer), stats.Slice(c.Outer, c.Outer)
	return c
}
