package ops

import (
	"errors"
	"fmt"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/option"
)

// SegmentMatMul multiplies each run of rows of x, which is [rows, in], by its own
// matrix of weights, which is [n, in, out]. The result is [rows, out].
//
// segments is a vector of the runs' lengths (int, int32 or int64), and may change
// on every run. Run i uses matrix i. A run may be empty, and a matrix that none
// uses has gradient 0. Lengths that are negative, or do not add up to the rows,
// are an error when the graph runs.
func SegmentMatMul(x, weights, segments *Node, opts ...SegmentOption) (*Node, error) {
	const name = "ops.SegmentMatMul"
	s := &segmentProduct{Segments: kernel.Segments{SegmentTuning: kernel.SegmentTuning{ScratchLimit: defaultScratchLimit}}}
	err := option.Apply(s, opts)
	if err == nil {
		err = s.checkMatrices(x, weights)
	}
	if err == nil {
		err = s.checkSegments(segments)
	}
	if err != nil {
		return nil, invalid(name, err)
	}
	inputs, layout := []*Node{x, weights, segments}, []int{2}
	if s.indices != nil {
		inputs, layout = append(inputs, s.indices), append(layout, 3)
	}
	return adapter.Apply(adapter.Def{
		Name: name, Params: fmt.Sprint(s.SegmentTuning, s.Offsets, s.columnMajor), Dtype: x.Dtype(), Shape: tensor.Shape{s.Rows, s.out},
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.SegmentMatMul{Segments: s.with(a), K: s.in, N: s.out, TransW: s.columnMajor, X: a.In[0], W: a.In[1], Y: a.Out}
		},
		Grads: []adapter.Grad{
			{Of: 0, Inputs: append([]int{1}, layout...), Kernel: func(a adapter.Args) kernel.Call {
				return kernel.SegmentMatMul{Segments: s.with(a), K: s.out, N: s.in, TransW: !s.columnMajor, X: a.Upstream, W: a.In[1], Y: a.Grad}
			}},
			{Of: 1, Inputs: append([]int{0}, layout...), Kernel: func(a adapter.Args) kernel.Call {
				if s.columnMajor {
					return kernel.SegmentWeightGrad{Segments: s.with(a), K: s.out, N: s.in, A: a.Upstream, B: a.In[0], DW: a.Grad}
				}
				return kernel.SegmentWeightGrad{Segments: s.with(a), K: s.in, N: s.out, A: a.In[0], B: a.Upstream, DW: a.Grad}
			}},
		},
	}, inputs...)
}

// SegmentOption changes [SegmentMatMul] from its default.
type SegmentOption func(*segmentProduct) error

// WithWeightIndices gives run i the matrix indices[i]. Indices may repeat and
// skip, and may change on every run. The gradients of a repeated one add up in order.
func WithWeightIndices(indices *Node) SegmentOption {
	return func(s *segmentProduct) error {
		if s.indices = indices; indices == nil {
			return errors.New("the weight indices are nil")
		}
		return nil
	}
}

// WithColumnMajor says that weights is [n, out, in].
func WithColumnMajor() SegmentOption {
	return func(s *segmentProduct) error {
		s.columnMajor = true
		return nil
	}
}

// WithOffsets says that segments holds where each run begins, and then the number of rows.
func WithOffsets() SegmentOption {
	return func(s *segmentProduct) error {
		s.Offsets = true
		return nil
	}
}

// WithGPUBackend chooses the tensor-core kernels for half types: "sm80", "sm90",
// or by default "auto". One that the GPU lacks is an error when the graph runs
// there. Sizes that are not multiples of 8 always take those of sm80. On the CPU
// the option has no effect.
func WithGPUBackend(name string) SegmentOption {
	return func(s *segmentProduct) error {
		generation, known := map[string]int{"auto": 0, "sm80": 8, "sm90": 9}[name]
		if s.Generation = generation; !known {
			return fmt.Errorf("the GPU back end is %q; want auto, sm80 or sm90", name)
		}
		return nil
	}
}

// WithSegmentScratchLimit bounds the scratch memory on a GPU, in bytes. The default
// is 32 MiB. With less, a very long segment's weight gradient is shared among fewer blocks.
func WithSegmentScratchLimit(bytes int) SegmentOption {
	return func(s *segmentProduct) error {
		s.ScratchLimit = bytes
		return nil
	}
}

type segmentProduct struct {
	kernel.Segments
	in, out     int
	indices     *Node
	columnMajor bool
}

func (s *segmentProduct) with(a adapter.Args) kernel.Segments {
	segments := s.Segments
	if segments.Bounds = a.In[2]; s.indices != nil {
		segments.Indices = a.In[3]
	}
	return segments
}

func (s *segmentProduct) checkMatrices(x, weights *Node) error {
	rows, err := adapter.DescribeFloat("x", x)
	if err != nil {
		return err
	}
	w, err := adapter.DescribeFloat("weights", weights)
	if err != nil {
		return err
	}
	if len(rows.Shape) != 2 || len(w.Shape) != 3 || w.Dtype != rows.Dtype {
		return fmt.Errorf("x is %v %v and weights is %v %v; want [rows in] and [n in out], of one type",
			rows.Dtype, []int(rows.Shape), w.Dtype, []int(w.Shape))
	}
	layout, hint := "[n in out]", "; for [n out in], pass WithColumnMajor"
	if s.Rows, s.Weights, s.in, s.out = rows.Shape[0], w.Shape[0], w.Shape[1], w.Shape[2]; s.columnMajor {
		s.in, s.out, layout, hint = s.out, s.in, "[n out in]", "; for [n in out], leave out WithColumnMajor"
	}
	if s.in == rows.Shape[1] {
		return nil
	}
	if s.out != rows.Shape[1] {
		hint = ""
	}
	return fmt.Errorf("x has shape %v, and weights %v is taken as %s%s", []int(rows.Shape), []int(w.Shape), layout, hint)
}

func indexVector(name string, n *Node) (length int, err error) {
	o, err := adapter.Describe(name, n)
	if err != nil {
		return 0, err
	}
	if !o.IsIndex() || len(o.Shape) != 1 {
		return 0, fmt.Errorf("%s is %v %v; want a vector of int, int32 or int64", name, o.Dtype, []int(o.Shape))
	}
	return o.Shape[0], nil
}

func (s *segmentProduct) checkSegments(segments *Node) error {
	count, err := indexVector("segments", segments)
	if err != nil {
		return err
	}
	if s.Offsets {
		count--
	}
	indices := s.Weights
	if s.indices != nil {
		if indices, err = indexVector("the weight indices node", s.indices); err != nil {
			return err
		}
	}
	switch least := kernel.ScheduleBytes(count, s.Weights); {
	case s.indices != nil && indices != count:
		return fmt.Errorf("there are %d segments and %d weight indices", count, indices)
	case count == 0 || s.indices == nil && count > s.Weights:
		return fmt.Errorf("there are %d segments for %d matrices; want from 1 to that many, or WithWeightIndices", count, s.Weights)
	case s.ScratchLimit < least:
		return fmt.Errorf("the scratch limit is %d bytes; %d segments need %d or more", s.ScratchLimit, count, least)
	default:
		return nil
	}
}
