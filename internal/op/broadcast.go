package op

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// NumPy's broadcasting: shapes line up at their last axes, and an axis that is missing or of size 1 repeats.

// padded puts axes of size 1 before a shape, up to some rank.
func padded(shape []int, rank int) []int {
	return append(slices.Repeat([]int{1}, max(rank-len(shape), 0)), shape...)
}

func broadcastShape(a, b []int) (shape []int, ok bool) {
	shape = padded(a, len(b))
	for axis, size := range padded(b, len(a)) {
		if shape[axis] == 1 {
			shape[axis] = size
		}
		if size != 1 && size != shape[axis] {
			return nil, false
		}
	}
	return shape, true
}

// broadcastLayout lays a tensor of shape small over a whole one. Its axes repeat and do not by turns.
func broadcastLayout(small, whole []int) kernel.Layout {
	small = padded(small, len(whole))
	strides := kernel.PackedStrides(small)
	for axis, size := range small {
		if size == 1 {
			strides[axis] = 0
		}
	}
	return kernel.Layout{Shape: whole, Strides: strides}.Simplified()
}

// sums is the gradient of a broadcast: one reduction for each run of repeated axes, each of the result of the last.
type sums []kernel.Lines

func sumsTo(small, whole []int) (s sums) {
	layout := broadcastLayout(small, whole)
	shape := slices.Clone(layout.Shape)
	for axis, stride := range layout.Strides {
		if stride == 0 {
			s = append(s, kernel.Along(shape, axis))
			shape[axis] = 1
		}
	}
	return s
}

// of sums src into dst. Partial sums stay in the type that dst is computed in, so that it is rounded once.
func (s sums) of(src, dst kernel.Buffer) kernel.Call {
	if len(s) == 1 {
		return kernel.Reduce{Lines: s[0], X: src, Y: dst}
	}
	return withScratch(dst.Type.Compute(), s.counts(), func(partial []kernel.Buffer) kernel.Call {
		return s.through(src, partial, dst)
	})
}

// ofTerms is of, for terms that a call has yet to compute.
func (s sums) ofTerms(compute func(terms kernel.Buffer) kernel.Call, dst kernel.Buffer) kernel.Call {
	return withScratch(dst.Type.Compute(), append(s.counts(), s[0].Size()), func(scratch []kernel.Buffer) kernel.Call {
		terms := scratch[len(s)]
		return kernel.Sequence{compute(terms), s.through(terms, scratch, dst)}
	})
}

func (s sums) counts() (counts []int) {
	for _, lines := range s {
		counts = append(counts, lines.Count())
	}
	return counts
}

// through leaves the result of reduction i in partial[i], unless it can go straight to dst.
func (s sums) through(src kernel.Buffer, partial []kernel.Buffer, dst kernel.Buffer) kernel.Call {
	var calls kernel.Sequence
	for i, lines := range s {
		if i == len(s)-1 && src.Type == dst.Type {
			return append(calls, kernel.Reduce{Lines: lines, X: src, Y: dst})
		}
		sum := partial[i].Slice(0, lines.Count())
		calls = append(calls, kernel.Reduce{Lines: lines, X: src, Y: sum})
		src = sum
	}
	return append(calls, kernel.Cast{Src: src, Dst: dst})
}
