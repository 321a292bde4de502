package machine

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
)

// The native ops in this file only move elements.

func lowerReshape(l *lowering) {
	if size(l.reads[0]) == size(l.node) {
		l.over = l.reads[0]
		l.call = func(in []kernel.Buffer, out kernel.Buffer) kernel.Call { return kernel.Copy{Src: in[0], Dst: out} }
	}
}

func (l *lowering) pack(shape, strides []int) {
	l.reads = l.reads[:1]
	l.call = func(in []kernel.Buffer, out kernel.Buffer) kernel.Call {
		return kernel.StridedCopy{Shape: shape, SrcStrides: strides, DstStrides: kernel.PackedStrides(shape), Src: in[0], Dst: out}
	}
}

func lowerRepeat(l *lowering) {
	x, axis := l.reads[0], native.Int(l.node, "along")
	shape := x.Shape()
	if native.ReadsShapeOnly(l.reads[1]) && size(l.node)%size(x) == 0 {
		inner := kernel.Product(shape[min(axis+1, len(shape)):])
		l.pack([]int{size(x) / inner, size(l.node) / size(x), inner}, []int{inner, 0, 1})
	}
}

func lowerTranspose(l *lowering) {
	from, pattern := l.reads[0].Shape(), native.Ints(l.node, "pattern")
	if len(pattern) != len(from) {
		return
	}
	var shape, strides []int
	for _, axis := range pattern {
		shape, strides = append(shape, from[axis]), append(strides, kernel.PackedStrides(from)[axis])
	}
	l.pack(shape, strides)
}

// section is the copy, to a packed tensor, of count places along the lines of whole.
func section(lines kernel.Lines, whole, packed kernel.Buffer, start, step, count int) kernel.StridedCopy {
	shape, skip := []int{lines.Outer, count, lines.Inner}, start*lines.Inner
	return kernel.StridedCopy{
		Shape: shape, SrcStrides: []int{lines.Length * lines.Inner, step * lines.Inner, 1}, DstStrides: kernel.PackedStrides(shape),
		Src: whole.From(skip), Dst: packed,
	}
}

func reversed(c kernel.StridedCopy) kernel.StridedCopy {
	c.Src, c.Dst, c.SrcStrides, c.DstStrides = c.Dst, c.Src, c.DstStrides, c.SrcStrides
	return c
}

// withSection builds the copy of what the node's slice selects, which may change between runs.
func (l *lowering) withSection(lines kernel.Lines, whole, packed kernel.Buffer, use func(kernel.StridedCopy) kernel.Call) kernel.Call {
	return kernel.EachRun(func() kernel.Call {
		start, step, count := 0, 1, packed.Len/lines.Count()
		if s := native.SliceOf(l.node); s != nil {
			start, step = s.Start(), max(s.Step(), 1)
		}
		if start < 0 || start+(count-1)*step >= lines.Length {
			return kernel.Invalid{Err: fmt.Errorf("%d places from %d in steps of %d pass the end of an axis of %d", count, start, step, lines.Length)}
		}
		return use(section(lines, whole, packed, start, step, count))
	})
}

func (l *lowering) slicedLines(whole, part *Node) (lines kernel.Lines, ok bool) {
	shape, axis := whole.Shape(), native.Int(l.node, "along")
	if axis < len(shape) {
		lines = kernel.Along(shape, axis)
		ok = size(part)%lines.Count() == 0
	}
	return lines, ok
}

func lowerSlice(l *lowering) {
	if lines, ok := l.slicedLines(l.reads[0], l.node); ok {
		l.call = func(in []kernel.Buffer, out kernel.Buffer) kernel.Call {
			return l.withSection(lines, in[0], out, func(c kernel.StridedCopy) kernel.Call { return c })
		}
	}
}

func lowerSliceGrad(l *lowering) {
	if lines, ok := l.slicedLines(l.node, l.reads[1]); ok && l.floats(l.reads[1]) {
		l.reads = l.reads[1:]
		l.call = func(in []kernel.Buffer, out kernel.Buffer) kernel.Call {
			return l.withSection(lines, out, in[0], func(c kernel.StridedCopy) kernel.Call {
				return kernel.Sequence{kernel.Fill{Dst: out}, reversed(c)}
			})
		}
	}
}

func lowerConcat(l *lowering) {
	shape, axis := l.node.Shape(), native.Int(l.node, "axis")
	if axis < 0 || axis >= len(shape) {
		return
	}
	lines, total := kernel.Along(shape, axis), 0
	for _, part := range l.reads {
		if size(part)%lines.Count() != 0 || part.Dtype() != l.node.Dtype() {
			return
		}
		total += size(part)
	}
	if total != lines.Size() {
		return
	}
	l.call = func(in []kernel.Buffer, out kernel.Buffer) kernel.Call {
		var calls kernel.Sequence
		start := 0
		for _, part := range in {
			count := part.Len / lines.Count()
			calls = append(calls, reversed(section(lines, out, part, start, 1, count)))
			start += count
		}
		return calls
	}
}
