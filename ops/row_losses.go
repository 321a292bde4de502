package ops

import (
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// rowLosses reduces a loss whose kernel gives one number for each row. The op's output holds those, and then any total.
type rowLosses struct {
	reduction kernel.Reduction
	rows      int
	at        int // where the result is
	shape     tensor.Shape
}

func newRowLosses(logits tensor.Shape, reduction kernel.Reduction) rowLosses {
	shape := logits[:len(logits)-1]
	r := rowLosses{reduction: reduction, rows: kernel.Product(shape), shape: shape}
	if reduction != kernel.ReduceNone {
		r.at, r.shape = r.rows, nil
	}
	return r
}

func (r rowLosses) each(out kernel.Buffer) kernel.Buffer { return out.Slice(0, r.rows) }

// result is the part of the output, or of its gradient, that the user sees.
func (r rowLosses) result(out kernel.Buffer) kernel.Buffer {
	return out.Slice(r.at, kernel.Product(r.shape))
}

// reduce follows the call that fills each.
func (r rowLosses) reduce(rows kernel.Call, out kernel.Buffer) kernel.Call {
	if r.reduction == kernel.ReduceNone {
		return rows
	}
	return kernel.Sequence{rows, kernel.Reduce{Lines: kernel.Lines{Outer: 1, Length: r.rows, Inner: 1}, X: r.each(out), Y: r.result(out)}}
}

func (r rowLosses) apply(def adapter.Def, inputs ...*Node) (*Node, error) {
	pack, err := adapter.ApplyPack(def, r.at+kernel.Product(r.shape), inputs...)
	if err != nil {
		return nil, err
	}
	if r.reduction == kernel.ReduceMean {
		pack = pack.Times(1 / float64(r.rows))
	}
	return pack.Result(r.at, r.shape)
}
