package program

import (
	"cmp"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// UseStrides removes the copies around kernels that take strides. Attention reads and writes heads where
// they lie, so that splitting and merging them is free, and a product reads a part of a larger matrix.
func UseStrides(p Program) Program {
	s := strider{editor: editor{slices.Clone(p), usesOf(p)}}
	for i := range s.Program {
		s.readThroughCopies(i)
	}
	for i := range s.Program {
		s.writeInPlaceOf(i)
	}
	return s.finished()
}

type strider struct{ editor }

// vectorBytes is the alignment without which a GPU's fast kernels cannot read a row.
const vectorBytes = 16

// readThroughCopies has kernels read the sources of the instruction at i's operands in place of copies of them.
func (s strider) readThroughCopies(i int) {
	for _, v := range s.Program[i].Reads {
		src, view := s.sourceOf(v)
		if src == nil || !s.canRead(v, src, view) || !s.costsNoMemory(v, src) {
			continue
		}
		// All the parts of src go together, since that is what keeps them from costing memory.
		for _, part := range s.readableParts(src) {
			_, view := s.sourceOf(part)
			s.redirect(part, src, view, s.readers[part])
			s.set(s.writer[part], Instruction{})
		}
	}
}

// sourceOf finds what v is a copy of, if it is a temporary one.
func (s strider) sourceOf(v *Value) (*Value, View) {
	if at, written := s.writer[v]; written && v.Role == Temporary {
		if view, ok := s.Program[at].asView(); ok {
			return s.Program[at].Reads[0], view
		}
	}
	return nil, View{}
}

// canRead reports whether every reader of v could read a view of src instead.
func (s strider) canRead(v, src *Value, view View) bool {
	return s.canRedirect(v, src, view, s.readers[v])
}

// readableParts lists the copies of src that no reader needs.
func (s strider) readableParts(src *Value) (parts []*Value) {
	for _, at := range s.readers[src] {
		in := s.Program[at]
		if view, ok := in.asView(); ok && in.Writes[0].Role == Temporary && s.canRead(in.Writes[0], src, view) {
			parts = append(parts, in.Writes[0])
		}
	}
	return parts
}

// costsNoMemory is false if all of src would be kept for the sake of a part.
func (s strider) costsNoMemory(v, src *Value) bool {
	return src.Role != Temporary || s.lastRead(src) >= s.lastRead(v) || bytesOf(s.readableParts(src)) >= src.Bytes()
}

// writeInPlaceOf removes the instruction at i if it only moves whole outputs of one kernel, which can write them there itself.
func (s strider) writeInPlaceOf(i int) {
	in := s.Program[i]
	moves := in.moves()
	if len(moves) == 0 || len(distinct(in.Reads)) < len(moves) {
		return
	}
	dst, writer := in.Writes[0], s.writer[in.Reads[0]]
	users := func(v *Value) []int {
		return slices.DeleteFunc(append([]int{writer}, s.readers[v]...), func(at int) bool { return at == i })
	}
	var places []View
	for j, v := range in.Reads {
		place, whole := moves[j].destination(v.Len())
		at, written := s.writer[v]
		if !whole || !written || at != writer || v.Role != Temporary || v.Type != dst.Type || !s.canRedirect(v, dst, place, users(v)) {
			return
		}
		places = append(places, place)
	}
	s.set(i, Instruction{})
	for j, v := range in.Reads {
		s.redirect(v, dst, places[j], users(v))
	}
	s.Program[writer].Nodes = append(s.Program[writer].Nodes, in.Nodes...)
}

// moves has one for each read, if in does nothing but copy them.
func (in Instruction) moves() (moves []move) {
	c, isConcat := in.Op.(Concat)
	if view, ok := in.asView(); ok {
		c, isConcat = Concat{Rows: 1, Widths: []int{in.Writes[0].Len()}, Views: []View{view}}, true
	}
	for i := 0; isConcat && i < len(c.Views); i++ {
		m, _ := c.move(i)
		moves = append(moves, m)
	}
	return moves
}

// destination is the view that finds each of the n elements of the source where m puts it, if m moves each once.
func (m move) destination(n int) (View, bool) {
	axes := make([]int, len(m.shape))
	for axis := range axes {
		axes[axis] = axis
	}
	slices.SortFunc(axes, func(a, b int) int { return cmp.Compare(m.srcStrides[b], m.srcStrides[a]) })
	var shape, srcStrides, dstStrides []int
	for _, axis := range axes {
		shape = append(shape, m.shape[axis])
		srcStrides, dstStrides = append(srcStrides, m.srcStrides[axis]), append(dstStrides, m.dstStrides[axis])
	}
	whole := m.srcOffset == 0 && kernel.Product(shape) == n && slices.Equal(srcStrides, kernel.PackedStrides(shape))
	return newView(m.dstOffset, shape, dstStrides), whole
}

func (s strider) canRedirect(v, to *Value, view View, users []int) bool {
	return !slices.ContainsFunc(users, func(at int) bool {
		_, ok := s.Program[at].redirected(v, to, view)
		return !ok
	})
}

func (s strider) redirect(v, to *Value, view View, users []int) {
	for _, at := range slices.Clone(users) {
		in, _ := s.Program[at].redirected(v, to, view)
		s.set(at, in)
	}
}

// redirected returns in with a view of another value in the place of v, if its kernel takes that layout.
func (in Instruction) redirected(v, to *Value, view View) (Instruction, bool) {
	var d draft
	if view.Offset*v.Type.Size()%vectorBytes != 0 {
		return in, false
	}
	part := d.buffer(to).From(view.Offset)
	heads := func(c *kernel.AttentionGrad) {
		for _, o := range c.Operands() {
			layout := o.Layout()
			packed := newView(0, layout.Shape, layout.Strides).plain()
			if strides, ok := view.rowStrides(layout.Shape); ok && packed && d.whole(o.Buffer) == v {
				o.Replace(part, kernel.HeadStrides{Batch: strides[0], Head: strides[1], Position: strides[2]})
			}
		}
	}
	matrix := func(b *kernel.Buffer, stride *int, width int) {
		if d.whole(*b) != v || v.Len()%width != 0 {
			return
		}
		strides, ok := view.rowStrides([]int{v.Len() / width, width})
		if ok && *stride == 0 && strides[0]*v.Type.Size()%vectorBytes == 0 {
			*b, *stride = part, strides[0]
		}
	}
	call := d.callOf(in)
	switch c := call.(type) {
	case kernel.Attention:
		forward := kernel.AttentionGrad{Attention: c}
		heads(&forward)
		call = forward.Attention
	case kernel.AttentionGrad:
		heads(&c)
		call = c
	case kernel.MatMul:
		if c.Batch > 1 {
			return in, false
		}
		widthA, widthB, _ := c.Strides()
		matrix(&c.A, &c.StrideA, widthA)
		matrix(&c.B, &c.StrideB, widthB)
		matrix(&c.Bias, new(int), c.N)
		call = c
	default:
		return in, false
	}
	in = d.instruction(call, "", in)
	return in, !slices.Contains(in.Reads, v) && !slices.Contains(in.Writes, v)
}

// rowStrides describes v as a tensor of some shape, if it is one whose rows are packed and do not overlap or repeat.
func (v View) rowStrides(shape []int) ([]int, bool) {
	v = v.spelledOut(kernel.Product(shape))
	strides, last := kernel.PackedStrides(shape), len(shape)-1
	for axis, size := range shape {
		parts, ok := v.axesOf(size, strides[axis])
		if !ok || len(parts.Shape) > 1 {
			return nil, false
		}
		if size > 1 {
			strides[axis] = parts.Strides[0]
		}
	}
	return strides, strides[last] == 1 && slices.Min(strides[:last]) >= shape[last]
}
