package program

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Concat is the op that lays matrices of equally many rows side by side. Each is read through a view.
// With one row the parts are packed, and one whose view is packed too may be cast on the way.
type Concat struct {
	Rows   int
	Widths []int
	Views  []View
}

func (Concat) String() string { return "concat" }

// Call implements Op, with a call for each read.
func (c Concat) Call(reads, writes []kernel.Buffer) kernel.Call {
	var calls kernel.Sequence
	for i, src := range reads {
		m, _ := c.move(i)
		if c.Rows == 1 {
			part := writes[0].Slice(m.dstOffset, c.Widths[i])
			calls = append(calls, Map{kernel.Identity, c.Views[i : i+1]}.Call(reads[i:i+1], []kernel.Buffer{part}))
			continue
		}
		calls = append(calls, kernel.StridedCopy{
			Shape: m.shape, SrcStrides: m.srcStrides, DstStrides: m.dstStrides, Src: src.From(m.srcOffset), Dst: writes[0].From(m.dstOffset),
		})
	}
	return calls
}

// move is a copy between two layouts of one shape.
type move struct {
	shape, srcStrides, dstStrides []int
	srcOffset, dstOffset          int
}

// move fails if read i's view does not divide into rows.
func (c Concat) move(i int) (move, bool) {
	view := c.Views[i].spelledOut(c.Rows * c.Widths[i])
	down, rowsDivide := view.axesOf(c.Rows, c.Widths[i])
	across, columnsDivide := view.axesOf(c.Widths[i], 1)
	m := move{
		shape: slices.Concat(down.Shape, across.Shape), srcStrides: slices.Concat(down.Strides, across.Strides),
		srcOffset: view.Offset, dstOffset: total(c.Widths[:i]),
	}
	for _, rows := range kernel.PackedStrides(down.Shape) {
		m.dstStrides = append(m.dstStrides, rows*total(c.Widths))
	}
	m.dstStrides = append(m.dstStrides, kernel.PackedStrides(across.Shape)...)
	return m, rowsDivide && columnsDivide
}

// part is the view of the result that gives back read i.
func (c Concat) part(i int) View {
	return newView(total(c.Widths[:i]), []int{c.Rows, c.Widths[i]}, []int{total(c.Widths), 1})
}

// spelledOut gives a packed view of n elements its one axis.
func (v View) spelledOut(n int) View {
	if v.Packed() {
		v.Layout = kernel.Layout{Shape: []int{n}, Strides: []int{1}}
	}
	return v
}

func total(sizes []int) (n int) {
	for _, size := range sizes {
		n += size
	}
	return n
}

// viewOf is the instruction that copies a view of src to dst.
func viewOf(src *Value, view View, dst *Value) Instruction {
	return Instruction{Op: Map{kernel.Identity, []View{view}}, Reads: []*Value{src}, Writes: []*Value{dst}}
}
