package op

import (
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// rowReduction reduces a loss whose kernel gives one number for each row.
type rowReduction interface {
	shape() tensor.Shape // of the op's output
	result() adapter.Result
	// each is where the kernel puts its numbers.
	each(out kernel.Buffer) kernel.Buffer
	// norm, if it is present, is one element by which the kernel must multiply its gradients.
	norm(out kernel.Buffer) kernel.Buffer
	// reduce is the forward pass, given the call that fills each.
	reduce(rows kernel.Call, labels, out kernel.Buffer) kernel.Call
}

// rowLosses counts every row. The op's output holds their losses, and then any total.
type rowLosses struct {
	rows    int
	reduced adapter.Result
}

func newRowLosses(shape []int, reduction kernel.Reduction) rowLosses {
	r := rowLosses{rows: kernel.Product(shape), reduced: result(0, shape)}
	if reduction != kernel.ReduceNone {
		r.reduced = result(r.rows, nil)
	}
	if reduction == kernel.ReduceMean {
		r.reduced.Factor = 1 / float64(r.rows)
	}
	return r
}

func (r rowLosses) shape() tensor.Shape {
	return tensor.Shape{r.reduced.Offset + kernel.Product(r.reduced.Shape)}
}

func (r rowLosses) result() adapter.Result { return r.reduced }

func (r rowLosses) each(out kernel.Buffer) kernel.Buffer { return out.Slice(0, r.rows) }

func (rowLosses) norm(kernel.Buffer) kernel.Buffer { return kernel.Buffer{} }

func (r rowLosses) reduce(rows kernel.Call, _, out kernel.Buffer) kernel.Call {
	if r.reduced.Offset == 0 {
		return rows
	}
	return kernel.Sequence{rows, kernel.Reduce{Lines: kernel.Lines{Outer: 1, Length: r.rows, Inner: 1}, X: r.each(out), Y: r.reduced.In(out)}}
}

// keptRowLosses counts the rows that labels do not ignore. The op's output is the state of a cross-entropy, whose stages do that.
type keptRowLosses struct{ *loss }

func (r keptRowLosses) result() adapter.Result { return r.loss.result(1) }

func (r keptRowLosses) each(out kernel.Buffer) kernel.Buffer {
	return out.Slice(r.PlaneAt(kernel.RowLoss), r.Rows)
}

func (r keptRowLosses) norm(out kernel.Buffer) kernel.Buffer {
	return out.Slice(r.TotalAt(kernel.LossNorm), 1)
}

func (r keptRowLosses) reduce(rows kernel.Call, labels, out kernel.Buffer) kernel.Call {
	begin := kernel.CrossEntropy{LossParams: r.params(), State: out, Only: kernel.LossBegin}
	begin.Labels, begin.Logits.Type = labels, r.problem.Type
	end := begin
	end.Only = kernel.LossEnd
	noZLoss := kernel.Fill{Dst: out.Slice(r.PlaneAt(kernel.RowZLoss), r.Rows)}
	return kernel.Sequence{begin, noZLoss, rows, end}
}
