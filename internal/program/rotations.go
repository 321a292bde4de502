package program

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// foldCopiesIntoRotations has a rotation split the heads as it reads, and merge them as it writes.
func foldCopiesIntoRotations(p Program, fuser kernel.Fuser) Program {
	s := strider{editor{slices.Clone(p), usesOf(p)}}
	for i := range s.Program {
		s.rotateFromSource(i, fuser)
	}
	for i := range s.Program {
		s.rotateIntoPlace(i, fuser)
	}
	return s.finished()
}

// rotationOf is in's call, if that rotates heads.
func (d *draft) rotationOf(in Instruction) (c kernel.RotateHeads, ok bool) {
	switch call := d.callOf(in).(type) {
	case kernel.RotateHeads:
		return call, true
	case kernel.Rotate:
		y := d.whole(call.Y)
		if y == nil || d.whole(call.X) == nil || len(y.Shape) != 4 {
			return c, false
		}
		packed, _ := headStrides(View{}, y)
		return kernel.RotateHeads{Rotate: call, Batch: y.Shape[0], Heads: y.Shape[1], Length: y.Shape[2], XStrides: packed, YStrides: packed}, true
	default:
		return c, false
	}
}

// headStrides describes a view that has the elements of some heads.
func headStrides(view View, heads *Value) (kernel.HeadStrides, bool) {
	strides, ok := view.rowStrides(heads.Shape)
	if !ok {
		return kernel.HeadStrides{}, false
	}
	aligned := (view.Offset|strides[0]|strides[1]|strides[2])*heads.Type.Size()%vectorBytes == 0
	return kernel.HeadStrides{Batch: strides[0], Head: strides[1], Position: strides[2]}, aligned
}

func (s strider) rotateFromSource(i int, fuser kernel.Fuser) {
	var d draft
	c, ok := d.rotationOf(s.Program[i])
	if !ok {
		return
	}
	x := d.whole(c.X)
	src, view := s.sourceOf(x)
	if src == nil || !s.onlyFor(x, i) {
		return
	}
	c.X = d.buffer(src).From(view.Offset)
	if c.XStrides, ok = headStrides(view, d.whole(c.Y)); ok && fuser.Takes(c) {
		in := d.instruction(c, "", s.Program[i], s.Program[s.writer[x]])
		s.set(s.writer[x], Instruction{})
		s.set(i, in)
	}
}

// rotateIntoPlace has the instruction at i, if it only moves its reads, rotate those that rotations write for it alone.
func (s strider) rotateIntoPlace(i int, fuser kernel.Fuser) {
	var d draft
	var calls kernel.Sequence
	var rotations []int
	in := s.Program[i]
	for j, m := range in.moves() {
		v, dst := in.Reads[j], in.Writes[0]
		if v.Type != dst.Type || len(distinct(in.Reads)) < len(in.Reads) {
			return
		}
		calls = append(calls, kernel.StridedCopy{
			Shape: m.shape, SrcStrides: m.srcStrides, DstStrides: m.dstStrides, Src: d.buffer(v).From(m.srcOffset), Dst: d.buffer(dst).From(m.dstOffset),
		})
		at, written := s.writer[v]
		place, whole := m.destination(v.Len())
		if !written || !whole || !s.onlyFor(v, i) {
			continue
		}
		c, ok := d.rotationOf(s.Program[at])
		if ok {
			c.Y = d.buffer(dst).From(place.Offset)
			c.YStrides, ok = headStrides(place, v)
		}
		if ok && fuser.Takes(c) {
			calls[j], rotations = c, append(rotations, at)
		}
	}
	if rotations == nil {
		return
	}
	var replaced []Instruction
	for _, at := range rotations {
		replaced = append(replaced, s.Program[at])
		s.set(at, Instruction{})
	}
	s.set(i, d.instruction(calls, " into place", append(replaced, in)...))
}
