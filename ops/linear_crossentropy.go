package ops

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/linearloss"
	"github.com/fusegrad/fusegrad/internal/value"
)

// LinearCrossEntropy is the [CrossEntropy] of the logits x·weightᵀ, where x is
// [..., H] and weight is [V, H]. It never holds all the logits, but works through
// them in tiles, under [WithScratchLimit]. Ignored rows cost no product.
//
// labels are class indices. Every option of CrossEntropy applies, apart from
// WithInPlaceBackward. The logits are rounded to the type of x, as a linear layer's
// would be; the gradients of x, weight and any bias are each rounded once.
func LinearCrossEntropy(x, weight, labels *Node, opts ...LossOption) (*Node, error) {
	l := new(linearLoss)
	err := l.check(x, weight, labels, opts)
	name := l.Shard.Name("ops.LinearCrossEntropy")
	if err != nil {
		return nil, invalid(name, err)
	}
	inputs := slices.DeleteFunc([]*Node{x, labels, l.Weights, l.LSE, weight, l.Bias}, func(n *Node) bool { return n == nil })
	if l.weightAt = len(inputs) - 1; l.Bias != nil {
		l.weightAt--
	}
	grad := adapter.Grad{Inputs: upTo(len(inputs)), Output: true, Early: l.early(l.call), Kernel: func(a adapter.Args) kernel.Call { return l.call(a, 0) }}
	def := adapter.Def{
		Name: name, Params: fmt.Sprint(l.LossParams, l.Weights != nil, l.Bias != nil, l.ScratchLimit, l.ColumnWeights), Dtype: value.Compute(x.Dtype()),
		Forward: grad.Kernel, Joint: true, Sweep: &l.sweep, Collective: l.Shard.Collective,
	}
	for _, grad.Of = range append([]int{0}, grad.Inputs[l.weightAt:]...) {
		def.Grads = append(def.Grads, grad)
	}
	if grad.Of = 1; l.Rewritten {
		def.Grads = append(def.Grads, grad)
	}
	pack, err := adapter.ApplyPack(def, l.StateLen(), inputs...)
	if err != nil {
		return nil, err
	}
	return pack.Times(l.Factor).Result(l.reduced(kernel.RowLoss, kernel.TotalLoss))
}

type linearLoss struct {
	crossEntropy
	sizes    linearloss.Sizes
	weightAt int // among the inputs; any bias follows
}

func (l *linearLoss) call(a adapter.Args, constant float64) kernel.Call {
	c := linearloss.Call{
		LossParams: l.params(), LossInputs: l.inputs(a), Sizes: l.sizes, Sharding: l.Shard.Sharding,
		X: a.In[0], W: a.In[l.weightAt], State: a.Out, Constant: constant,
	}
	if a.Upstream.Present() {
		c.Upstream = l.upstream(a)
	}
	if a.Grads != nil {
		c.DX, c.DW = a.Grads[0], a.Grads[1]
	}
	if l.Bias != nil {
		if c.Bias = a.In[l.weightAt+1]; a.Grads != nil {
			c.DBias = a.Grads[2]
		}
	}
	if last := len(a.Grads) - 1; l.Rewritten && last > 0 && a.Grads[last].Present() {
		logits := a.Grads[last]
		return kernel.Sequence{c.Procedure(), c.AllLogits(logits), l.targetsGrad(logits, c.Upstream, constant, logits)}
	}
	return c.Procedure()
}

func (l *linearLoss) check(x, weight, labels *Node, opts []LossOption) (err error) {
	if l.Loss, err = newLossOptions(opts); err != nil {
		return err
	}
	if l.InPlace {
		return errors.New("WithInPlaceBackward does not apply, since the logits are never held")
	}
	in, err := adapter.DescribeFloat("x", x)
	if err != nil {
		return err
	}
	w, err := adapter.DescribeFloat("weight", weight)
	if err != nil {
		return err
	}
	if l.ColumnWeights {
		slices.Reverse(w.Shape)
	}
	last := len(in.Shape) - 1
	if last < 0 || len(w.Shape) != 2 || w.Shape[1] != in.Shape[last] || w.Dtype != in.Dtype {
		return fmt.Errorf("x is %v %v and weight is %v %v; want [... H] and [V H], of one type", in.Dtype, []int(in.Shape), w.Dtype, []int(w.Shape))
	}
	if y, err := adapter.Describe("labels", labels); err == nil && !y.IsIndex() && !l.Rewritten {
		return fmt.Errorf("labels have type %v; want int, int32 or int64, since probabilities would be as large as the logits", y.Dtype)
	}
	logits := adapter.Operand{Name: "logits", Dtype: in.Dtype, Shape: append(in.Shape[:last:last], w.Shape[0])}
	if err := l.checkOperands(logits, labels); err != nil {
		return err
	}
	l.sizes = linearloss.Sizes{Rows: l.Rows, Hidden: w.Shape[1], Classes: w.Shape[0], Type: l.sweep.Type, Limit: l.ScratchLimit, ColumnWeights: l.ColumnWeights}
	return errors.Join(checkOptional("the bias", l.Bias, in.Dtype, tensor.Shape{w.Shape[0]}), l.sizes.Check())
}
