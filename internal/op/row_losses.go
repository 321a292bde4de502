package op

import (
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// rowLosses reduces a loss whose kernel gives one number for each row. The op's output holds those, and then any total.
type rowLosses struct {
	rows   int
	result adapter.Result
}

func newRowLosses(shape []int, reduction kernel.Reduction) rowLosses {
	r := rowLosses{rows: kernel.Product(shape), result: result(0, shape)}
	if reduction != kernel.ReduceNone {
		r.result = result(r.rows, nil)
	}
	if reduction == kernel.ReduceMean {
		r.result.Factor = 1 / float64(r.rows)
	}
	return r
}

// shape is that of the output.
func (r rowLosses) shape() tensor.Shape {
	return tensor.Shape{r.result.Offset + kernel.Product(r.result.Shape)}
}

func (r rowLosses) each(out kernel.Buffer) kernel.Buffer { return out.Slice(0, r.rows) }

// reduce follows the call that fills each.
func (r rowLosses) reduce(rows kernel.Call, out kernel.Buffer) kernel.Call {
	if r.result.Offset == 0 {
		return rows
	}
	return kernel.Sequence{rows, kernel.Reduce{Lines: kernel.Lines{Outer: 1, Length: r.rows, Inner: 1}, X: r.each(out), Y: r.result.In(out)}}
}
