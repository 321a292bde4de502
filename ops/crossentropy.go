package ops

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/option"
	"github.com/fusegrad/fusegrad/internal/value"
)

// CrossEntropy returns the softmax cross-entropy of logits, of shape [..., V],
// averaged over the rows. With z the scaled logits, L their log-sum-exp, ε the
// label smoothing and λ the z-loss weight, a row with label y has the loss
//
//	L − (1 − ε)·z[y] − (ε/V)·Σz + λ·L²
//
// labels are class indices of shape [...] (int, int32 or int64), or
// probabilities with the logits' type and shape. They get no gradient. For half
// logits the loss is float32, and probabilities and class weights may be. An index
// outside [0, V), other than the ignored one, is an error when the graph runs.
func CrossEntropy(logits, labels *Node, opts ...LossOption) (*Node, error) {
	l, err := newCrossEntropy("ops.CrossEntropy", logits, labels, opts)
	if err != nil {
		return nil, err
	}
	return l.pack.Times(l.Factor).Result(l.reduced(kernel.RowLoss, kernel.TotalLoss))
}

// LossParts are the results of [CrossEntropyParts].
type LossParts struct {
	// Loss is what [CrossEntropy] returns. It includes the z-loss.
	Loss *Node
	// ZLoss is the z-loss alone, reduced as Loss is. It has no gradient.
	ZLoss *Node
	// LSE is each row's log-sum-exp, or 0 if the row is ignored. It has no gradient.
	LSE *Node
}

// CrossEntropyParts is [CrossEntropy] with two more results, for logging, from the same pass.
func CrossEntropyParts(logits, labels *Node, opts ...LossOption) (LossParts, error) {
	l, err := newCrossEntropy("ops.CrossEntropyParts", logits, labels, opts)
	if err != nil {
		return LossParts{}, err
	}
	var parts LossParts
	var errs [3]error
	parts.Loss, errs[0] = l.pack.Result(l.reduced(kernel.RowLoss, kernel.TotalLoss))
	offset, shape := l.reduced(kernel.RowZLoss, kernel.TotalZLoss)
	parts.ZLoss, errs[1] = l.pack.Part(offset, shape, false)
	parts.LSE, errs[2] = l.pack.Part(l.PlaneAt(kernel.RowLSE), l.rows, false)
	return parts, errors.Join(errs[:]...)
}

type crossEntropy struct {
	option.Loss
	rows  tensor.Shape
	pack  adapter.Pack
	sweep kernel.Sweep
}

// reduced locates a result in the op's state: per row, or in total.
func (l *crossEntropy) reduced(plane kernel.Plane, total kernel.Total) (int, tensor.Shape) {
	if l.Reduction == kernel.ReduceNone {
		return l.PlaneAt(plane), l.rows
	}
	return l.TotalAt(total), nil
}

func newCrossEntropy(name string, logits, labels *Node, opts []LossOption) (*crossEntropy, error) {
	l := new(crossEntropy)
	err := l.check(logits, labels, opts)
	if name = l.Shard.Name(name); err != nil {
		return nil, invalid(name, err)
	}
	inputs, read := []*Node{logits, labels}, []int{0, 1}
	for _, optional := range []*Node{l.Weights, l.LSE} {
		if optional != nil {
			inputs, read = append(inputs, optional), append(read, len(inputs))
		}
	}
	forward := func(a adapter.Args, upstream float64) kernel.Call {
		return l.Shard.CrossEntropy(kernel.CrossEntropy{LossParams: l.params(), LossInputs: l.inputs(a), State: a.Out, Upstream: upstream, DX: a.Grad})
	}
	grad := adapter.Grad{
		Inputs: read, Output: true, Early: l.early(forward),
		Kernel: func(a adapter.Args) kernel.Call {
			return kernel.CrossEntropyGrad{LossParams: l.params(), LossInputs: l.inputs(a), State: a.Out, Upstream: l.upstream(a), DX: a.Grad}
		},
	}
	if l.InPlace {
		grad.Over = adapter.OverInput
	}
	grads := []adapter.Grad{grad}
	if l.Rewritten {
		grads = append(grads, adapter.Grad{Of: 1, Inputs: []int{0}, Kernel: func(a adapter.Args) kernel.Call {
			return l.targetsGrad(a.In[0], l.upstream(a), 0, a.Grad)
		}})
	}
	l.pack, err = adapter.ApplyPack(adapter.Def{
		Name: name, Params: fmt.Sprint(l.LossParams, l.Weights != nil, l.InPlace, l.Rewritten), Dtype: value.Compute(logits.Dtype()), Sweep: &l.sweep,
		Collective: l.Shard.Collective,
		Forward:    func(a adapter.Args) kernel.Call { return forward(a, 0) },
		Grads:      grads,
	}, l.StateLen(), inputs...)
	return l, err
}

// early rules out a gradient in the forward pass where that sees only a part of each row.
func (l *crossEntropy) early(call func(adapter.Args, float64) kernel.Call) func(adapter.Args, float64) kernel.Call {
	if l.SharesClasses {
		return nil
	}
	return call
}

func (l *crossEntropy) params() kernel.LossParams {
	p := l.LossParams
	p.Planning = l.sweep.Planning
	return p
}

func (l *crossEntropy) inputs(a adapter.Args) kernel.LossInputs {
	in := kernel.LossInputs{Logits: a.In[0], Labels: a.In[1]}
	rest := a.In[2:]
	if l.Weights != nil {
		in.Weights, rest = rest[0], rest[1:]
	}
	if l.LSE != nil {
		in.LSE = rest[0]
	}
	return in
}

// upstream is the loss's part of the gradient of the state.
func (l *crossEntropy) upstream(a adapter.Args) kernel.Buffer {
	offset, shape := l.reduced(kernel.RowLoss, kernel.TotalLoss)
	return a.Upstream.Slice(offset, kernel.Product(shape))
}

func (l *crossEntropy) check(logits, labels *Node, opts []LossOption) (err error) {
	if l.Loss, err = newLossOptions(opts); err != nil {
		return err
	}
	if l.Bias != nil || l.ScratchLimit != 0 {
		return errors.New("WithBias and WithScratchLimit apply only to LinearCrossEntropy")
	}
	x, err := adapter.DescribeFloat("logits", logits)
	if err != nil {
		return err
	}
	return l.checkOperands(x, labels)
}

func (l *crossEntropy) checkOperands(x adapter.Operand, labels *Node) error {
	last, err := x.Axis(-1)
	if err != nil {
		return err
	}
	l.rows = x.Shape[:last]
	whole, start := l.Shard.Locate(x.Shape)
	l.Rows, l.Classes = kernel.Product(l.rows), whole[last]
	l.Tile.FirstClass, l.Tile.Classes = start[last], x.Shape[last]
	l.SharesClasses, l.SharesRows = l.Shard.SameRows != nil, l.Shard.OtherRows != nil && l.Reduction == kernel.ReduceMean
	if err := l.checkLabels(x, labels); err != nil {
		return err
	}
	if l.LSE != nil && (l.Scale != 1 || l.Cap != 0) {
		return fmt.Errorf("a precomputed LSE is of the raw logits, so it cannot go with logit scale %v and soft cap %v", l.Scale, l.Cap)
	}
	l.sweep = *x.Sweep(last)
	l.sweep.Writes, l.sweep.Loss = true, true
	if w, err := adapter.Describe("", l.Weights); err == nil && w.Dtype == x.Dtype {
		if l.Weights, err = Cast(l.Weights, x.Wide()); err != nil {
			return err
		}
	}
	return errors.Join(
		checkOptional("the LSE", l.LSE, x.Wide(), l.rows),
		checkOptional("the class weights node", l.Weights, x.Wide(), tensor.Shape{l.Classes}),
	)
}

func (l *crossEntropy) checkLabels(logits adapter.Operand, labels *Node) error {
	y, err := adapter.Describe("labels", labels)
	switch {
	case err != nil:
		return err
	case y.IsIndex() && value.SameLayout(y.Shape, l.rows):
		return nil
	case !logits.GoesWith(y.Dtype) || !value.SameLayout(y.Shape, logits.Shape):
		return fmt.Errorf("labels are %v %v; for logits %v %v, want int, int32 or int64 %v, or probabilities like the logits",
			y.Dtype, []int(y.Shape), logits.Dtype, []int(logits.Shape), []int(l.rows))
	case slices.Contains(l.Given, "WithIgnoreIndex"):
		return fmt.Errorf("ignore index %d needs class labels, and labels are probabilities", l.Ignore)
	default:
		return nil
	}
}

func checkOptional(name string, n *Node, dt tensor.Dtype, shape tensor.Shape) error {
	if n == nil {
		return nil
	}
	o, err := adapter.Describe(name, n)
	if err != nil {
		return err
	}
	return o.Expect(dt, shape)
}
