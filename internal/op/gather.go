package op

import (
	"cmp"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Gather selects places along an axis of x. The axes of its second operand, the indices, replace that axis.
type Gather struct{ Axis int }

func (Gather) Name() string { return "ops.Gather" }

func (o Gather) Define(in adapter.Operands) (adapter.Def, error) {
	x, axis, xErr := alongAxis(in, o.Axis)
	ids, idsErr := indices(in, 1, "indices")
	if err := cmp.Or(xErr, idsErr); err != nil {
		return adapter.Def{}, err
	}
	def := gathering(x, kernel.Along(x.Shape, axis), withAxis(x.Shape, axis, ids.Shape...))
	def.Op = Gather{axis}
	return def, nil
}

// gathering selects, from every line of x, the places that the second operand lists.
func gathering(x adapter.Operand, lines kernel.Lines, shape []int) adapter.Def {
	width := lines.Count()
	return adapter.Def{
		Dtype: x.Dtype, Shape: shape,
		Forward: func(a adapter.Args) kernel.Call {
			return asRows(lines, a.In[0], a.Out, func(table, rows kernel.Buffer) kernel.Call {
				return kernel.Gather{Width: width, Table: table, IDs: a.In[1], Y: rows}
			})
		},
		Grads: []adapter.Grad{{Inputs: []int{1}, Kernel: func(a adapter.Args) kernel.Call {
			return asRows(lines, a.Upstream, a.Grad, func(rows, table kernel.Buffer) kernel.Call {
				return kernel.GatherGrad{Width: width, IDs: a.In[1], DY: rows, DTable: table}
			})
		}}},
	}
}

// asRows serves a mapping that wants the axis of the lines to be the first. The lines of src and dst may differ in length.
func asRows(lines kernel.Lines, src, dst kernel.Buffer, call mapping) kernel.Call {
	if lines.Outer == 1 {
		return call(src, dst)
	}
	axisFirst := func(b kernel.Buffer) view {
		return packed(lines.Outer, b.Len/lines.Count(), lines.Inner).permuted(1, 0, 2)
	}
	return withScratch(src.Type, []int{src.Len, dst.Len}, func(scratch []kernel.Buffer) kernel.Call {
		from, to := scratch[0], scratch[1]
		return kernel.Sequence{axisFirst(src).read()(src, from), call(from, to), axisFirst(dst).write()(to, dst)}
	})
}
