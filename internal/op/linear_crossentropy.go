package op

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// LinearCrossEntropy is the [CrossEntropy] of x·weightᵀ, which it never holds whole.
// Any master weight, the weight and any bias are its last operands.
type LinearCrossEntropy struct {
	Loss
	Bias          bool
	Master        bool // the weight is a cast of a float32 one, which gets its gradient unrounded
	ColumnWeights bool // the weight is [H, V]
	ScratchLimit  int  // or 0 for the device's default
}

func (o LinearCrossEntropy) Name() string {
	if o.Parts {
		return o.Shard.name("ops.LinearCrossEntropyParts")
	}
	return o.Shard.name("ops.LinearCrossEntropy")
}

func (o LinearCrossEntropy) Define(in adapter.Operands) (adapter.Def, error) {
	h := head{weightAt: in.Len() - 1, columns: o.ColumnWeights}
	if o.Bias {
		h.weightAt, h.biasAt = in.Len()-2, in.Len()-1
	}
	if o.Master {
		h.masterAt = h.weightAt - 1
	}
	logits, headSizes, err := h.check(in, "x", "weight", "the bias")
	if err != nil {
		return adapter.Def{}, err
	}
	if y, err := in.Any(1, "labels"); err == nil && !y.IsIndex() && !o.Learnt {
		return adapter.Def{}, fmt.Errorf("labels have type %v; want int, int32 or int64, since probabilities would be as large as the logits", y.Dtype)
	}
	l, err := o.on(logits, in)
	if err != nil {
		return adapter.Def{}, err
	}
	sizes := l.linearSizes(o.ScratchLimit, headSizes)
	sizes.ColumnWeights = o.ColumnWeights
	if err := sizes.Check(); err != nil {
		return adapter.Def{}, err
	}
	differentiable := h.operands()
	if o.Learnt {
		differentiable = append(differentiable, 1)
	}
	// Both passes are one call, which does whatever it has buffers for.
	call := func(a adapter.Args, constant float64) kernel.Call {
		c := l.linearCall(a, constant, sizes, o.Shard, h)
		c.LossInputs, c.Objective = l.inputs(a), l.extrasIn(a.Out)
		if logits := optional(a.Grads, len(h.operands())); logits.Present() { // the targets' gradient takes their place
			return kernel.Sequence{c.Procedure(), c.AllLogits(logits), l.targetsGrad(a, logits, constant, logits)}
		}
		return c.Procedure()
	}
	def := l.linearDef(in, differentiable, call)
	def.Dtype, def.Shape, def.Results, def.Collective = logits.Wide(), l.shape(), l.results(o.Factor), o.Shard.Collective
	return def, nil
}
