package ops

import (
	"errors"
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/internal/option"
)

// SegmentMatMul multiplies each run of rows of x, which is [rows, in], by its own
// matrix of weights, which is [n, in, out]. The result is [rows, out], of the type of x.
// The weights have that type too or, on the CPU and if it is float32, a half type.
//
// segments is a vector of the runs' lengths (int, int32 or int64), and may change
// on every run. Run i uses matrix i. A run may be empty, and a matrix that none
// uses has gradient 0. Lengths that are negative, or do not add up to the rows,
// are an error when the graph runs.
func SegmentMatMul(x, weights, segments *Node, opts ...SegmentOption) (*Node, error) {
	var s segmentProduct
	s.ScratchLimit = defaultScratchLimit
	if err := option.Apply(&s, opts); err != nil {
		return nil, invalid(op.SegmentMatMul{}.Name(), err)
	}
	product := op.SegmentMatMul{ColumnMajor: s.columnMajor, Offsets: s.Offsets, SegmentTuning: s.SegmentTuning}
	return adapter.ApplyOp(product, append([]*Node{x, weights, segments}, given(s.indices)...)...)
}

// SegmentOption changes [SegmentMatMul] from its default.
type SegmentOption func(*segmentProduct) error

// WithWeightIndices gives run i the matrix indices[i]. Indices may repeat and
// skip, and may change on every run. The gradients of a repeated one add up in order.
func WithWeightIndices(indices *Node) SegmentOption {
	return func(s *segmentProduct) error {
		s.indices = indices
		if indices == nil {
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
		s.Generation = generation
		if !known {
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

// segmentProduct gathers the options. SegmentOption makes what it embeds a part of the API.
type segmentProduct struct {
	kernel.Segments
	indices     *Node
	columnMajor bool
}
