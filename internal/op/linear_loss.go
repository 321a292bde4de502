package op

import (
	"cmp"
	"fmt"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/linearloss"
	"github.com/fusegrad/fusegrad/internal/value"
)

// head says which operands of a linear loss make one model's logits.
type head struct {
	xAt, weightAt int
	biasAt        int  // or 0 for none
	masterAt      int  // of the float32 weight that the weight is a cast of, and that gets the gradient; or 0 for none
	columns       bool // the weight is [H, V]
}

// operands are those that have gradients.
func (h head) operands() []int {
	operands := []int{h.xAt, cmp.Or(h.masterAt, h.weightAt)}
	if h.biasAt != 0 {
		operands = append(operands, h.biasAt)
	}
	return operands
}

// check describes the logits. It takes the names of the operands.
func (h head) check(in adapter.Operands, xName, weightName, biasName string) (logits adapter.Operand, sizes linearloss.HeadSizes, err error) {
	x, xErr := in.Float(h.xAt, xName)
	w, wErr := in.Float(h.weightAt, weightName)
	if err := cmp.Or(xErr, wErr); err != nil {
		return logits, sizes, err
	}
	if h.columns {
		slices.Reverse(w.Shape)
	}
	last := len(x.Shape) - 1
	if last < 0 || len(w.Shape) != 2 || w.Shape[1] != x.Shape[last] || !multiplies(x, w) {
		return logits, sizes, fmt.Errorf("%s and %s; want [... H] and [V H], %s", describe(x), describe(w), factorTypes)
	}
	if h.biasAt != 0 {
		var bias adapter.Operand
		bias, err = in.Any(h.biasAt, biasName)
		if err == nil {
			err = bias.Expect(biasType(x, w, bias), tensor.Shape{w.Shape[0]})
		}
	}
	logits = adapter.Operand{Name: "logits", Dtype: x.Dtype, Shape: withAxis(x.Shape, last, w.Shape[0])}
	sizes = linearloss.HeadSizes{Hidden: w.Shape[1], Weights: value.TypeOf(w.Dtype)}
	if h.masterAt != 0 {
		sizes.Weights = kernel.Float32
	}
	return logits, sizes, err
}

func (l *loss) linearSizes(limit int, heads ...linearloss.HeadSizes) linearloss.Sizes {
	return linearloss.Sizes{Rows: l.Rows, Classes: l.Tile.Classes, Heads: heads, Type: l.problem.Type, Limit: limit}
}

// linearCall leaves the objective and its inputs to the caller. a.Grads begins with those of the heads' operands, in order.
func (l *loss) linearCall(a adapter.Args, constant float64, sizes linearloss.Sizes, shard Shard, heads ...head) linearloss.Call {
	c := linearloss.Call{LossParams: l.params(), Sizes: sizes, Sharding: shard.Sharding, State: l.state(a.Out), Constant: constant}
	if a.Upstream.Present() {
		c.Upstream = l.upstream(a)
	}
	first := 0
	for _, h := range heads {
		buffers := linearloss.Head{X: a.In[h.xAt], W: a.In[h.weightAt], DX: optional(a.Grads, first), DW: optional(a.Grads, first+1)}
		if h.biasAt != 0 {
			buffers.Bias, buffers.DBias = a.In[h.biasAt], optional(a.Grads, first+2)
		}
		c.Heads = append(c.Heads, buffers)
		first += len(h.operands())
	}
	return c
}

// linearDef is the passes of an op that are all one call, given any constant upstream gradient.
func (l *loss) linearDef(in adapter.Operands, differentiable []int, call func(adapter.Args, float64) kernel.Call) adapter.Def {
	def := adapter.Def{Joint: true, Problem: l.problem, Forward: func(a adapter.Args) kernel.Call { return call(a, 0) }}
	for _, of := range differentiable {
		def.Grads = append(def.Grads, adapter.Grad{Of: of, Inputs: upTo(in.Len()), Output: true, Early: l.early(call), Kernel: def.Forward})
	}
	return def
}
