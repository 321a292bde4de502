package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// shortRow is the length below which a row is not worth a call of its own.
const shortRow = 8

// stridedMatrix is rows × cols elements of a buffer, from start.
type stridedMatrix struct {
	start, rows, cols    int
	rowStride, colStride int
}

// load fills dst with the elements of an input from the tile's first on, as many whole rows at a time as it can.
func (w *mapWorker[T]) load(dst []T, src kernel.Buffer, l kernel.Layout) {
	length, stride := l.Row(w.plan.n)
	for at := w.first; len(dst) > 0; {
		m := stridedMatrix{start: l.Offset(at), rows: 1, cols: min(length-at%length, len(dst)), colStride: stride}
		axis := len(l.Shape) - 2
		if axis >= 0 && m.cols == length {
			m.rows = min(len(dst)/length, l.Shape[axis]-at/length%l.Shape[axis])
			m.rowStride = l.Strides[axis]
		}
		n := m.rows * m.cols
		w.loadMatrix(dst[:n], src, m)
		dst, at = dst[n:], at+n
	}
}

func (w *mapWorker[T]) loadMatrix(dst []T, src kernel.Buffer, m stridedMatrix) {
	switch {
	case len(dst) == 1:
		dst[0] = T(src.Float(m.start))
	case m.colStride == 1 && m.cols >= simd.HalfStep:
		w.widen(dst, src, rectangle{m.start, m.rows, m.cols, m.rowStride, m.cols})
	case m.colStride == 0 && m.cols >= shortRow:
		column := w.chunks[0][:m.rows]
		w.loadMatrix(column, src, stridedMatrix{start: m.start, rows: 1, cols: m.rows, colStride: m.rowStride})
		t := &w.tile
		t.A, t.Out, t.Rows, t.Cols, t.Stride = column, dst, m.rows, m.cols, m.cols
		w.plan.Functions.Fill(t)
		t.Rows = 1
	case src.Type.IsHalf():
		halves := bufferOf(w.temporary[:]).As(src.Type)
		packMatrix(kernel.Elements[uint16](halves), kernel.Elements[uint16](src), m)
		w.widen(dst, halves, span(0, len(dst)))
	default:
		packMatrix(dst, kernel.Elements[T](src), m)
	}
}

// packMatrix runs its inner loop down the columns if the rows are short, or if they lie across memory.
func packMatrix[E kernel.Element](dst, src []E, m stridedMatrix) {
	lines, length := m.rows, m.cols
	srcLine, srcStep, dstLine, dstStep := m.rowStride, m.colStride, m.cols, 1
	if m.rows > m.cols || m.rows >= shortRow && m.rowStride == 1 {
		lines, length = length, lines
		srcLine, srcStep, dstLine, dstStep = srcStep, srcLine, dstStep, dstLine
	}
	for line := range lines {
		from, to := m.start+line*srcLine, line*dstLine
		for range length {
			dst[to] = src[from]
			from, to = from+srcStep, to+dstStep
		}
	}
}
