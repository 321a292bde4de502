package op

import (
	"cmp"
	"errors"
	"fmt"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Loss is the attributes that the two forms of cross-entropy share. Their operands begin
// with the logits or x, the labels, and then the class weights and the LSE if there are those.
type Loss struct {
	Scale, Cap, Smoothing, ZLoss float64
	Ignore                       int64
	IgnoreGiven                  bool // which is an error beside probabilities
	Reduction                    kernel.Reduction
	Factor                       float64 // of the loss
	Weights, LSE                 bool
	Learnt                       bool // probabilities get a gradient
	// Parts adds results: the z-loss, each row's log-sum-exp and the number of kept rows.
	// Predictions then adds each row's entropy, and its class as in kernel.Predictions.
	Parts, Predictions bool
	Shard              Shard
}

// loss is a Loss on logits of some shape.
type loss struct {
	kernel.LossParams
	rows               tensor.Shape
	problem            *kernel.Problem
	weightsAt, lseAt   int // among the operands, or 0 for none
	operands           int // how many there are, up to and with those
	parts, predictions bool
}

// over is the loss without its other operands.
func (o Loss) over(logits adapter.Operand) (*loss, error) {
	last, err := logits.Axis(-1)
	if err != nil {
		return nil, err
	}
	whole, start := o.Shard.locate(logits.Shape)
	l := &loss{rows: logits.Shape[:last], problem: logits.Problem(last), operands: 2}
	l.problem.Writes, l.problem.Loss = true, true
	l.LossParams = kernel.LossParams{
		Rows: kernel.Product(l.rows), Classes: whole[last],
		Scale: o.Scale, Cap: o.Cap, Smoothing: o.Smoothing, ZLoss: o.ZLoss, Ignore: o.Ignore, Reduction: o.Reduction,
		Tile:          kernel.LossTile{FirstClass: start[last], Classes: logits.Shape[last]},
		SharesClasses: o.Shard.SameRows != nil,
		SharesRows:    o.Shard.OtherRows != nil && o.Reduction == kernel.ReduceMean,
	}
	l.parts, l.predictions = o.Parts, o.Predictions
	return l, nil
}

func (o Loss) on(logits adapter.Operand, in adapter.Operands) (*loss, error) {
	l, err := o.over(logits)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(o.checkLabels(logits, in), o.checkPredictions(l)); err != nil {
		return nil, err
	}
	if o.LSE && (o.Scale != 1 || o.Cap != 0) {
		return nil, fmt.Errorf("a precomputed LSE is of the raw logits, so it cannot go with logit scale %v and soft cap %v", o.Scale, o.Cap)
	}
	var weightsErr, lseErr error
	if o.Weights {
		l.weightsAt = l.operands
		l.operands++
		weightsErr = expect(in, l.weightsAt, "the class weights node", logits.Wide(), tensor.Shape{l.Classes})
	}
	if o.LSE {
		l.lseAt = l.operands
		l.operands++
		lseErr = expect(in, l.lseAt, "the LSE", logits.Wide(), l.rows)
	}
	return l, errors.Join(lseErr, weightsErr)
}

func (o Loss) checkLabels(logits adapter.Operand, in adapter.Operands) error {
	y, err := in.Any(1, "labels")
	rows := logits.Shape[:len(logits.Shape)-1]
	switch {
	case err != nil:
		return err
	case y.IsIndex() && o.Learnt:
		return fmt.Errorf("WithTargetGradient needs probabilities, and labels have type %v", y.Dtype)
	case y.IsIndex() && value.SameLayout(y.Shape, rows):
		return nil
	case !logits.GoesWith(y.Dtype) || !value.SameLayout(y.Shape, logits.Shape):
		return fmt.Errorf("labels are %v %v; for logits %v %v, want int, int32 or int64 %v, or probabilities like the logits",
			y.Dtype, []int(y.Shape), logits.Dtype, []int(logits.Shape), []int(rows))
	case o.IgnoreGiven:
		return fmt.Errorf("ignore index %d needs class labels, and labels are probabilities", o.Ignore)
	default:
		return nil
	}
}

// locate finds a result in the op's state: for each row, or in total.
func (l *loss) locate(plane kernel.Plane, total kernel.Total) (offset int, shape []int) {
	if l.Reduction == kernel.ReduceNone {
		return l.PlaneAt(plane), l.rows
	}
	return l.TotalAt(total), nil
}

// state is the kernel's part of the op's output.
func (l *loss) state(out kernel.Buffer) kernel.Buffer { return out.Slice(0, l.StateLen()) }

// result is the loss itself.
func (l *loss) result(factor float64) adapter.Result {
	r := result(l.locate(kernel.RowLoss, kernel.TotalLoss))
	r.Factor = factor
	return r
}

// upstream is the loss's part of the gradient of the state.
func (l *loss) upstream(a adapter.Args) kernel.Buffer { return l.result(1).In(a.Upstream) }

// params has the plan, which the user may change between runs.
func (l *loss) params() kernel.LossParams {
	p := l.LossParams
	p.Planning = l.problem.Planning
	return p
}

func (l *loss) inputs(a adapter.Args) kernel.LossInputs {
	in := kernel.LossInputs{Logits: a.In[0], Labels: a.In[1]}
	if l.weightsAt > 0 {
		in.Weights = a.In[l.weightsAt]
	}
	if l.lseAt > 0 {
		in.LSE = a.In[l.lseAt]
	}
	return in
}

// early rules out a gradient in the forward pass where that sees only a part of each row.
func (l *loss) early(call func(adapter.Args, float64) kernel.Call) func(adapter.Args, float64) kernel.Call {
	if l.SharesClasses {
		return nil
	}
	return call
}

// targetsGrad is the gradient for probabilities, which multiply −(1 − ε)·w·log p. logits may be grad.
// If the upstream gradient is absent, it is known.
func (l *loss) targetsGrad(a adapter.Args, logits kernel.Buffer, known float64, grad kernel.Buffer) kernel.Call {
	var sources []laidOut
	read := func(b kernel.Buffer, strides ...int) expr {
		sources = append(sources, laidOut{b, kernel.Layout{Shape: []int{l.Rows, l.Tile.Classes}, Strides: strides}.Simplified()})
		return element(len(sources) - 1)
	}
	plane := func(p kernel.Plane) expr { return read(a.Out.Slice(l.PlaneAt(p), l.Rows), 1, 0) }
	t := read(logits, l.Tile.Classes, 1)
	if l.Cap != 0 {
		t = apply(kernel.Tanh, mul(t, constant(l.Scale/l.Cap)))
	}
	logP := sub(mul(sub(t, plane(kernel.RowShift)), constant(l.Gain())), apply(kernel.Log, plane(kernel.RowSum)))
	upstream := constant(known)
	if a.Upstream.Present() {
		given := l.upstream(a)
		upstream = read(given, min(given.Len-1, 1), 0)
	}
	factor := mul(mul(upstream, read(a.Out.Slice(l.TotalAt(kernel.LossNorm), 1), 0, 0)), constant(l.Smoothing-1))
	if l.weightsAt > 0 {
		factor = mul(factor, read(a.In[l.weightsAt].Slice(l.Tile.FirstClass, l.Tile.Classes), 0, 1))
	}
	// A pass takes a lone map to read whole values, and these are parts of some.
	return kernel.Sequence{evaluate(grad, mul(factor, logP), sources...)}
}
