package kernel

// Simplified is the same layout in the fewest axes. It is the zero Layout if the elements are packed,
// and has one axis, of stride 0, if they are all one element.
func (l Layout) Simplified() Layout { return l.SimplifiedIn(Layout{}) }

// SimplifiedIn is Simplified in the memory of room, as far as that goes.
func (l Layout) SimplifiedIn(room Layout) Layout {
	s := Layout{Shape: room.Shape[:0], Strides: room.Strides[:0]}
	for axis, size := range l.Shape {
		stride, last := l.Strides[axis], len(s.Shape)-1
		switch {
		case size == 1:
		case last >= 0 && s.Strides[last] == size*stride:
			s.Shape[last] *= size
			s.Strides[last] = stride
		default:
			s.Shape = append(s.Shape, size)
			s.Strides = append(s.Strides, stride)
		}
	}
	if len(s.Shape) == 1 && s.Strides[0] == 1 {
		return Layout{Shape: s.Shape[:0], Strides: s.Strides[:0]}
	}
	return s
}

// Offset is where element i lies.
func (l Layout) Offset(i int) int {
	if l.Packed() {
		return i
	}
	offset := 0
	for axis := len(l.Shape) - 1; axis > 0; axis-- {
		offset += i % l.Shape[axis] * l.Strides[axis]
		i /= l.Shape[axis]
	}
	return offset + i*l.Strides[0]
}

// Row is the length and the stride of the last axis of a layout for n elements.
func (l Layout) Row(n int) (length, stride int) {
	if l.Packed() {
		return n, 1
	}
	last := len(l.Shape) - 1
	return l.Shape[last], l.Strides[last]
}
