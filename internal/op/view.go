package op

import "github.com/fusegrad/fusegrad/internal/kernel"

// view is some elements of a buffer.
type view struct {
	start          int
	shape, strides []int
}

func packed(shape ...int) view { return view{0, shape, kernel.PackedStrides(shape)} }

// places views count places of each line, from start on in steps.
func places(lines kernel.Lines, start, step, count int) view {
	return view{start * lines.Inner, []int{lines.Outer, count, lines.Inner}, []int{lines.Length * lines.Inner, step * lines.Inner, 1}}
}

// permuted puts the axes of v in an order.
func (v view) permuted(order ...int) view {
	p := view{start: v.start}
	for _, axis := range order {
		p.shape = append(p.shape, v.shape[axis])
		p.strides = append(p.strides, v.strides[axis])
	}
	return p
}

// merged is the copy from v to another view of its shape, in as few axes as will do. It has no buffers.
func (v view) merged(dst view) (c kernel.StridedCopy) {
	for axis, size := range v.shape {
		from, to, last := v.strides[axis], dst.strides[axis], len(c.Shape)-1
		switch {
		case size == 1:
		case last >= 0 && c.SrcStrides[last] == size*from && c.DstStrides[last] == size*to:
			c.Shape[last] *= size
			c.SrcStrides[last], c.DstStrides[last] = from, to
		default:
			c.Shape = append(c.Shape, size)
			c.SrcStrides = append(c.SrcStrides, from)
			c.DstStrides = append(c.DstStrides, to)
		}
	}
	return c
}

// to copies v to another view of its shape.
func (v view) to(other view) mapping {
	c := v.merged(other)
	if len(c.Shape) == 0 || len(c.Shape) == 1 && c.SrcStrides[0] == 1 && c.DstStrides[0] == 1 {
		n := kernel.Product(c.Shape)
		return func(src, dst kernel.Buffer) kernel.Call {
			return kernel.Copy{Src: src.Slice(v.start, n), Dst: dst.Slice(other.start, n)}
		}
	}
	return func(src, dst kernel.Buffer) kernel.Call {
		call := c
		call.Src, call.Dst = src.From(v.start), dst.From(other.start)
		return call
	}
}

// read copies v to a packed buffer.
func (v view) read() mapping { return v.to(packed(v.shape...)) }

// write copies a packed buffer to v.
func (v view) write() mapping { return packed(v.shape...).to(v) }

// writeAmongZeros is write, and clears the rest of the buffer.
func (v view) writeAmongZeros() mapping {
	write := v.write()
	return func(src, dst kernel.Buffer) kernel.Call {
		if src.Len == dst.Len {
			return write(src, dst)
		}
		return kernel.Sequence{kernel.Fill{Dst: dst}, write(src, dst)}
	}
}
