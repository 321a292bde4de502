package kernel

import "fmt"

// Bounds hide the columns of each row that lie outside one span, so that kernels can skip them.
// Within a matrix, neither end of the span moves left from one row to the next.
type Bounds struct {
	Causal
	Window    Window
	Documents Documents
}

// Causal hides, in each matrix of Queries rows, the columns j > i + Diagonal of
// row i. The zero Causal hides nothing.
type Causal struct{ Queries, Diagonal int }

// Window is like Causal, but hides the columns j < i + Diagonal.
type Window struct{ Queries, Diagonal int }

// Documents hides, in square matrices, the columns of other documents than the row's. Spans is
// from a DocumentSpans, and each of its sequences serves so many Rows.
type Documents struct {
	Spans Buffer
	Rows  int
}

// Any reports whether b may hide anything.
func (b *Bounds) Any() bool { return b.Queries > 0 || b.HidesLeft() }

// HidesLeft reports whether a row's span may begin after column 0.
func (b *Bounds) HidesLeft() bool { return b.Window.Queries > 0 || b.Documents.Spans.Present() }

// Span gives the columns [lo, hi) that a row of some length sees. Documents must be in host memory.
func (b *Bounds) Span(row, length int) (lo, hi int) {
	hi = length
	if d := &b.Documents; d.Spans.Present() {
		span := Elements[int32](d.Spans)[2*(row/d.Rows*length+row%length):]
		lo, hi = int(span[0]), int(span[1])
	}
	if b.Queries > 0 {
		hi = min(hi, max(row%b.Queries+b.Diagonal+1, 0))
	}
	if w := b.Window; w.Queries > 0 {
		lo = max(lo, row%w.Queries+w.Diagonal)
	}
	return min(lo, hi), hi
}

// DocumentSpans finds the runs of equal IDs in sequences of some Length. For each position, Spans
// receives two int32: where its run begins and where it ends. An id that has two runs is a DocumentError.
type DocumentSpans struct {
	Length     int
	IDs, Spans Buffer
}

func (c DocumentSpans) dataType() Type { return c.IDs.Type }

// DocumentError reports an id that comes back after another document.
type DocumentError struct {
	ID            int64
	Row, Position int
}

func (e DocumentError) Error() string {
	return fmt.Sprintf("id %d comes back at position %d of row %d, after another document; give each document an id of its own", e.ID, e.Position, e.Row)
}
