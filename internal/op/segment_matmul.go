package op

import (
	"cmp"
	"fmt"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// SegmentMatMul multiplies each run of rows of x by its own matrix.
// Its operands are x, the weights, the segments, and perhaps each run's index among the weights.
type SegmentMatMul struct {
	ColumnMajor bool // the weights are [n, out, in]
	Offsets     bool // the segments are where the runs begin, and not their lengths
	kernel.SegmentTuning
}

func (SegmentMatMul) Name() string { return "ops.SegmentMatMul" }

func (o SegmentMatMul) Define(in adapter.Operands) (adapter.Def, error) {
	x, w, err := o.checkMatrices(in)
	if err == nil {
		err = o.checkSegments(in, w.Shape[0])
	}
	if err != nil {
		return adapter.Def{}, err
	}
	inputs, outputs := o.sides(w)
	segments := func(a adapter.Args) kernel.Segments {
		return kernel.Segments{
			Rows: x.Shape[0], Weights: w.Shape[0], Offsets: o.Offsets, SegmentTuning: o.SegmentTuning,
			Bounds: a.In[2], Indices: optional(a.In, 3),
		}
	}
	layout := upTo(in.Len())[2:]
	return adapter.Def{
		Dtype: x.Dtype, Shape: tensor.Shape{x.Shape[0], outputs},
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.SegmentMatMul{Segments: segments(a), K: inputs, N: outputs, TransW: o.ColumnMajor, X: a.In[0], W: a.In[1], Y: a.Out}
		},
		Grads: []adapter.Grad{
			{Of: 0, Inputs: append([]int{1}, layout...), Kernel: func(a adapter.Args) kernel.Call {
				return kernel.SegmentMatMul{Segments: segments(a), K: outputs, N: inputs, TransW: !o.ColumnMajor, X: a.Upstream, W: a.In[1], Y: a.Grad}
			}},
			{Of: 1, Inputs: append([]int{0}, layout...), Kernel: func(a adapter.Args) kernel.Call {
				if o.ColumnMajor {
					return kernel.SegmentWeightGrad{Segments: segments(a), K: outputs, N: inputs, A: a.Upstream, B: a.In[0], DW: a.Grad}
				}
				return kernel.SegmentWeightGrad{Segments: segments(a), K: inputs, N: outputs, A: a.In[0], B: a.Upstream, DW: a.Grad}
			}},
		},
	}, nil
}

// sides are the widths of the rows that the matrices take and give.
func (o SegmentMatMul) sides(w adapter.Operand) (inputs, outputs int) {
	if o.ColumnMajor {
		return w.Shape[2], w.Shape[1]
	}
	return w.Shape[1], w.Shape[2]
}

func (o SegmentMatMul) checkMatrices(in adapter.Operands) (x, w adapter.Operand, err error) {
	x, xErr := in.Float(0, "x")
	w, wErr := in.Float(1, "weights")
	if err := cmp.Or(xErr, wErr); err != nil {
		return x, w, err
	}
	if len(x.Shape) != 2 || len(w.Shape) != 3 || !multiplies(x, w) {
		return x, w, fmt.Errorf("%s and %s; want [rows in] and [n in out], %s", describe(x), describe(w), factorTypes)
	}
	inputs, outputs := o.sides(w)
	if inputs == x.Shape[1] {
		return x, w, nil
	}
	layout, hint := "[n in out]", "; for [n out in], pass WithColumnMajor"
	if o.ColumnMajor {
		layout, hint = "[n out in]", "; for [n in out], leave out WithColumnMajor"
	}
	if outputs != x.Shape[1] {
		hint = ""
	}
	return x, w, fmt.Errorf("x has shape %v, and weights %v is taken as %s%s", []int(x.Shape), []int(w.Shape), layout, hint)
}

func indexVector(in adapter.Operands, i int, name string) (length int, err error) {
	o, err := in.Any(i, name)
	if err != nil {
		return 0, err
	}
	if !o.IsIndex() || len(o.Shape) != 1 {
		return 0, fmt.Errorf("%s; want a vector of int, int32 or int64", describe(o))
	}
	return o.Shape[0], nil
}

func (o SegmentMatMul) checkSegments(in adapter.Operands, matrices int) error {
	count, err := indexVector(in, 2, "segments")
	if err != nil {
		return err
	}
	if o.Offsets {
		count--
	}
	indexed := in.Len() > 3
	if indexed {
		given, err := indexVector(in, 3, "the weight indices node")
		if err != nil {
			return err
		}
		if given != count {
			return fmt.Errorf("there are %d segments and %d weight indices", count, given)
		}
	}
	if count == 0 || !indexed && count > matrices {
		return fmt.Errorf("there are %d segments for %d matrices; want from 1 to that many, or WithWeightIndices", count, matrices)
	}
	if least := kernel.ScheduleBytes(count, matrices); o.ScratchLimit < least {
		return fmt.Errorf("the scratch limit is %d bytes; %d segments need %d or more", o.ScratchLimit, count, least)
	}
	return nil
}
