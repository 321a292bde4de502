package program

import (
	"fmt"
	"slices"
	"strings"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// View says which elements of a value are read, and in what order. A reshape, a transpose, a slice and a broadcast are each a view.
type View struct {
	Offset int
	kernel.Layout
}

// plain reports whether v reads the elements in order, from the first.
func (v View) plain() bool { return v.Offset == 0 && v.Packed() }

func (v View) equal(other View) bool {
	return v.Offset == other.Offset && slices.Equal(v.Shape, other.Shape) && slices.Equal(v.Strides, other.Strides)
}

// newView drops axes of size 1, and joins those that follow on in memory.
func newView(offset int, shape, strides []int) View {
	v := View{Offset: offset}
	for axis, size := range shape {
		last := len(v.Shape) - 1
		switch {
		case size == 1:
		case last >= 0 && v.Strides[last] == size*strides[axis]:
			v.Shape[last] *= size
			v.Strides[last] = strides[axis]
		default:
			v.Shape = append(v.Shape, size)
			v.Strides = append(v.Strides, strides[axis])
		}
	}
	if slices.Equal(v.Strides, []int{1}) {
		v.Layout = kernel.Layout{}
	}
	return v
}

// through returns the one view that reads what outer does of a copy made through inner, if there is one.
func (v View) through(inner View) (View, bool) {
	if inner.Packed() {
		v.Offset += inner.Offset
		return v, true
	}
	if v.Packed() || v.Offset != 0 || !v.permutes() {
		return View{}, false
	}
	var shape, strides []int
	for axis, size := range v.Shape {
		parts, ok := inner.axesOf(size, v.Strides[axis])
		if !ok {
			return View{}, false
		}
		shape, strides = append(shape, parts.Shape...), append(strides, parts.Strides...)
	}
	return newView(inner.Offset, shape, strides), true
}

// permutes reports whether the axes that do not repeat are those of a packed tensor, in any order.
// Only then does a step along one never carry into another.
func (v View) permutes() bool {
	moving := 0
	for _, stride := range v.Strides {
		if stride != 0 {
			moving++
		}
	}
	for stride := 1; moving > 0; moving-- {
		axis := slices.Index(v.Strides, stride)
		if axis < 0 {
			return false
		}
		stride *= v.Shape[axis]
	}
	return true
}

// axesOf finds where in memory size steps of some stride through v's elements lead.
func (v View) axesOf(size, stride int) (parts kernel.Layout, ok bool) {
	if stride == 0 {
		return kernel.Layout{Shape: []int{size}, Strides: []int{0}}, true
	}
	for axis := len(v.Shape) - 1; axis >= 0 && size > 1; axis-- {
		if stride%v.Shape[axis] == 0 {
			stride /= v.Shape[axis]
			continue
		}
		room := v.Shape[axis] / stride
		taken := min(size, room)
		if v.Shape[axis]%stride != 0 || room%taken != 0 || size%taken != 0 {
			return parts, false
		}
		parts.Shape = slices.Insert(parts.Shape, 0, taken)
		parts.Strides = slices.Insert(parts.Strides, 0, stride*v.Strides[axis])
		size, stride = size/taken, 1
	}
	return parts, size == 1
}

// Map is the op of elementwise work: a formula of its reads, each through a view.
type Map struct {
	kernel.Formula
	Views []View
}

func (m Map) isIdentity() bool {
	return len(m.Views) == 1 && slices.Equal(m.Terms, kernel.Identity.Terms) && len(m.Results) == 1
}

// Call implements Op. What only moves elements keeps its own kernel, which takes any type.
func (m Map) Call(reads, writes []kernel.Buffer) kernel.Call {
	c := kernel.Map{Formula: m.Formula, Out: writes}
	for i, view := range m.Views {
		in := reads[i].From(view.Offset)
		if view.Packed() {
			in = in.Slice(0, writes[0].Len)
		}
		c.In, c.Layouts = append(c.In, in), append(c.Layouts, view.Layout)
	}
	if !m.isIdentity() {
		return c
	}
	src, dst, layout := c.In[0], c.Out[0], c.Layouts[0]
	switch {
	case layout.Packed() && src.Type == dst.Type:
		return kernel.Copy{Src: src, Dst: dst}
	case layout.Packed():
		return kernel.Cast{Src: src, Dst: dst}
	case src.Type == dst.Type:
		return kernel.StridedCopy{Shape: layout.Shape, SrcStrides: layout.Strides, DstStrides: kernel.PackedStrides(layout.Shape), Src: src, Dst: dst}
	default:
		return c
	}
}

func (m Map) String() string {
	if m.isIdentity() {
		return "copy"
	}
	return fmt.Sprintf("map{%v}", m.Formula)
}

func (v View) String() string {
	var text strings.Builder
	if v.Offset != 0 {
		fmt.Fprintf(&text, "+%d", v.Offset)
	}
	if !v.Packed() {
		fmt.Fprintf(&text, "%v by %v", v.Shape, v.Strides)
	}
	return text.String()
}

// asView returns the view that in copies, if it does no more than that.
func (in Instruction) asView() (View, bool) {
	m, ok := in.Op.(Map)
	if !ok || !m.isIdentity() || in.Reads[0].Type != in.Writes[0].Type {
		return View{}, false
	}
	return m.Views[0], true
}

// computeType is the type that in is computed in, if it is a Map that can join others, and otherwise 0.
func (in Instruction) computeType() kernel.Type {
	if _, ok := in.Op.(Map); !ok {
		return 0
	}
	t := in.Writes[0].Type.Compute()
	differs := func(v *Value) bool { return v.Type.Compute() != t }
	if !t.IsFloat() || slices.ContainsFunc(in.Reads, differs) || slices.ContainsFunc(in.Writes, differs) {
		return 0
	}
	return t
}
