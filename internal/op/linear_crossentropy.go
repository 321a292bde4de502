package op

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/linearloss"
)

// LinearCrossEntropy is the [CrossEntropy] of x·weightᵀ, which it never holds whole.
// The weight and any bias are its last operands.
type LinearCrossEntropy struct {
	Loss
	Bias          bool
	ColumnWeights bool // the weight is [H, V]
	ScratchLimit  int  // or 0 for the device's default
}

func (o LinearCrossEntropy) Name() string { return o.Shard.name("ops.LinearCrossEntropy") }

func (o LinearCrossEntropy) Define(in adapter.Operands) (adapter.Def, error) {
	x, l, sizes, err := o.check(in)
	if err != nil {
		return adapter.Def{}, err
	}
	// Both passes are one call, which does whatever it has buffers for.
	call := func(a adapter.Args, constant float64) kernel.Call {
		c := linearloss.Call{
			LossParams: l.params(), LossInputs: l.inputs(a), Sizes: sizes, Sharding: o.Shard.Sharding,
			X: a.In[0], W: a.In[l.operands], State: a.Out, Constant: constant,
			DX: optional(a.Grads, 0), DW: optional(a.Grads, 1),
		}
		if a.Upstream.Present() {
			c.Upstream = l.upstream(a)
		}
		if o.Bias {
			c.Bias, c.DBias = a.In[l.operands+1], optional(a.Grads, 2)
		}
		if last := len(a.Grads) - 1; o.Learnt && last > 0 && a.Grads[last].Present() {
			logits := a.Grads[last]
			return kernel.Sequence{c.Procedure(), c.AllLogits(logits), l.targetsGrad(logits, c.Upstream, constant, logits)}
		}
		return c.Procedure()
	}
	def := adapter.Def{
		Dtype: x.Wide(), Shape: tensor.Shape{l.StateLen()}, Joint: true, Problem: l.problem, Collective: o.Shard.Collective,
		Results: []adapter.Result{l.result(o.Factor)},
		Forward: func(a adapter.Args) kernel.Call { return call(a, 0) },
	}
	differentiable := append([]int{0}, upTo(in.Len())[l.operands:]...)
	if o.Learnt {
		differentiable = append(differentiable, 1)
	}
	for _, of := range differentiable {
		def.Grads = append(def.Grads, adapter.Grad{Of: of, Inputs: upTo(in.Len()), Output: true, Early: l.early(call), Kernel: def.Forward})
	}
	return def, nil
}

func (o LinearCrossEntropy) check(in adapter.Operands) (x adapter.Operand, l *loss, sizes linearloss.Sizes, err error) {
	weightAt := in.Len() - 1
	if o.Bias {
		weightAt--
	}
	x, xErr := in.Float(0, "x")
	w, wErr := in.Float(weightAt, "weight")
	if err := cmp.Or(xErr, wErr); err != nil {
		return x, nil, sizes, err
	}
	if o.ColumnWeights {
		slices.Reverse(w.Shape)
	}
	last := len(x.Shape) - 1
	if last < 0 || len(w.Shape) != 2 || w.Shape[1] != x.Shape[last] || w.Dtype != x.Dtype {
		return x, nil, sizes, fmt.Errorf("%s and %s; want [... H] and [V H], of one type", describe(x), describe(w))
	}
	if y, err := in.Any(1, "labels"); err == nil && !y.IsIndex() && !o.Learnt {
		return x, nil, sizes, fmt.Errorf("labels have type %v; want int, int32 or int64, since probabilities would be as large as the logits", y.Dtype)
	}
	classes := w.Shape[0]
	if l, err = o.on(adapter.Operand{Name: "logits", Dtype: x.Dtype, Shape: withAxis(x.Shape, last, classes)}, in); err != nil {
		return x, nil, sizes, err
	}
	if o.Bias {
		err = expect(in, weightAt+1, "the bias", x.Dtype, tensor.Shape{classes})
	}
	sizes = linearloss.Sizes{Rows: l.Rows, Hidden: w.Shape[1], Classes: classes, Type: l.problem.Type, Limit: o.ScratchLimit, ColumnWeights: o.ColumnWeights}
	return x, l, sizes, errors.Join(err, sizes.Check())
}
