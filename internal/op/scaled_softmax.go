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
			c := kernel.MaskedSoftMax{Lines: problem.Lines, Masks: m.with(a.In), Scale: o.Scale, X: a.In[0], Y: a.Out}
			if o.Shard.SameRows != nil {
				return withStats(c, a.In[len(a.In)-1])
			}
			return c
		},
		Grads: []adapter.Grad{{Output: true, Over: adapter.OverUpstream, Kernel: func(a adapter.Args) kernel.Call {
			return o.Shard.MaskedSoftMaxGrad(kernel.MaskedSoftMaxGrad{Lines: problem.Lines, Causal: m.Causal, Scale: o.Scale, Y: a.Out, DY: a.Upstream, DX: a.Grad})
		}}},
	}
	if o.Learnt && o.Add {
		def.Grads = append(def.Grads, adapter.Grad{Of: m.addAt, Output: true, Kernel: m.softMaxAdditiveGrad})
	}
	if o.Shard.SameRows == nil {
		def.Log = ScaledLogSoftMax(o)
	}
	return def, nil
}

func (o ScaledSoftMax) check(in adapter.Operands) (x adapter.Operand, m masks, err error) {
	if err := Finite("scale", o.Scale); err != nil {
		return x, m, err
	}
	if x, _, err = alongAxis(in, -1); err != nil {
		return x, m, err
	}
	m, err = o.layOut(in, 1, x)
	return x, m, err
}

func (l masks) rows() kernel.Lines { return kernel.Along(l.scores, len(l.scores)-1) }

func (l masks) softMaxAdditiveGrad(a adapter.Args) kernel.Call {
	return withScratch(a.Out.Type, []int{a.Out.Len, a.Out.Len}, func(scratch []kernel.Buffer) kernel.Call {
		return kernel.Sequence{
			kernel.MaskedSoftMaxGrad{Lines: l.rows(), Scale: 1, Y: a.Out, DY: a.Upstream, DX: scratch[0]},
			l.sumToAdditive(scratch[0], scratch[1], a.Grad),
		}
	})
}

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
