package fuse

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// The linear maps that the repairs are made of. They use only kernels that every back end has.

// mapping sets dst from src.
type mapping func(src, dst kernel.Buffer) kernel.Call

// linear applies a map to x. The gradient of a linear map is its transpose.
func linear(name, params string, x *node, shape []int, forward, transpose mapping) (*node, error) {
	def := adapter.Def{
		Name: name, Params: params, Dtype: x.Dtype(), Shape: shape,
		Forward: func(a adapter.Args) kernel.Call { return forward(a.In[0], a.Out) },
	}
	if value.TypeOf(x.Dtype()).IsFloat() {
		def.Grads = []adapter.Grad{{Kernel: func(a adapter.Args) kernel.Call { return transpose(a.Upstream, a.Grad) }}}
	}
	return adapter.Apply(def, x)
}

func copied(x *node) (*node, error) {
	move := func(src, dst kernel.Buffer) kernel.Call { return kernel.Copy{Src: src, Dst: dst} }
	return linear("fuse.Copy", "", x, x.Shape(), move, move)
}

func times(factor float64, x *node) (*node, error) {
	scale := func(src, dst kernel.Buffer) kernel.Call { return kernel.Blend{A: factor, X: src, Out: dst} }
	return linear("fuse.Scale", fmt.Sprint(factor), x, x.Shape(), scale, scale)
}

// summing and repeating are each other's transpose.
func summing(lines kernel.Lines) mapping {
	return func(src, dst kernel.Buffer) kernel.Call { return kernel.Reduce{Lines: lines, X: src, Y: dst} }
}

func repeating(lines kernel.Lines) mapping {
	from := view{shape: []int{lines.Outer, lines.Length, lines.Inner}, strides: []int{lines.Inner, 0, 1}}
	if lines.Inner == 1 { // so that the copy's last axis is the long one
		from = view{shape: from.shape[:2], strides: from.strides[:2]}
	}
	return from.to(packed(from.shape...))
}

// summed drops an axis of x.
func summed(x *node, axis int) (*node, error) {
	lines := kernel.Along(x.Shape(), axis)
	return linear("fuse.Sum", fmt.Sprint(lines), x, slices.Delete(x.Shape(), axis, axis+1), summing(lines), repeating(lines))
}

// spread gives each line of a shape one element of x.
func spread(x *node, lines kernel.Lines, shape []int) (*node, error) {
	return linear("fuse.Broadcast", fmt.Sprint(lines), x, shape, repeating(lines), summing(lines))
}

// view is some elements of a buffer.
type view struct {
	start          int
	shape, strides []int
}

func packed(shape ...int) view { return view{0, shape, kernel.PackedStrides(shape)} }

// places views count places of each line, from start on in steps.
func places(lines kernel.Lines, start, step, count int) view {
	if lines.Inner == 1 {
		return view{start, []int{lines.Outer, count}, []int{lines.Length, step}}
	}
	return view{start * lines.Inner, []int{lines.Outer, count, lines.Inner}, []int{lines.Length * lines.Inner, step * lines.Inner, 1}}
}

// to copies v to another view of its shape.
func (v view) to(other view) mapping {
	return func(src, dst kernel.Buffer) kernel.Call {
		return kernel.StridedCopy{Shape: v.shape, SrcStrides: v.strides, DstStrides: other.strides, Src: src.From(v.start), Dst: dst.From(other.start)}
	}
}

// permuted takes x to have one shape, puts those axes in an order, and gives the result another shape.
func permuted(x *node, shape, order, result []int) (*node, error) {
	if slices.IsSorted(order) {
		return reshaped(x, result)
	}
	from := view{shape: pick(shape, order), strides: pick(kernel.PackedStrides(shape), order)}
	to := packed(from.shape...)
	return linear("fuse.Transpose", fmt.Sprint(shape, order), x, result, from.to(to), to.to(from))
}

func pick(values, indices []int) (picked []int) {
	for _, i := range indices {
		picked = append(picked, values[i])
	}
	return picked
}

// otherAxes lists the axes of x but these.
func otherAxes(x *node, these []int) (others []int) {
	for axis := range x.Dims() {
		if !slices.Contains(these, axis) {
			others = append(others, axis)
		}
	}
	return others
}

// asMatrix makes a matrix of x, whose rows run along some axes.
func asMatrix(x *node, axes ...int) (*node, error) {
	length := kernel.Product(pick(x.Shape(), axes))
	return permuted(x, x.Shape(), append(otherAxes(x, axes), axes...), []int{size(x) / length, length})
}

// blending sets dst to factor times the sum of some copies, each of which leaves out some of dst.
func blending(factor float64, copies []mapping) mapping {
	return func(src, dst kernel.Buffer) kernel.Call {
		return kernel.WithScratch(dst.Bytes(), func(scratch kernel.Buffer) kernel.Call {
			term := scratch.As(dst.Type).Slice(0, dst.Len)
			calls := kernel.Sequence{kernel.Fill{Dst: dst}}
			for _, move := range copies {
				calls = append(calls, kernel.Fill{Dst: term}, move(src, term), kernel.Blend{A: 1, X: dst, B: factor, Y: term, Out: dst})
			}
			return calls
		})
	}
}

// windowMeans averages count windows along an axis. The first starts pad places before x, and what lies outside x is 0.
func windowMeans(x *node, axis, window, pad, stride, count int) (*node, error) {
	shape := x.Shape()
	shape[axis] = count
	in, out := kernel.Along(x.Shape(), axis), kernel.Along(shape, axis)
	var forward, transpose []mapping
	for offset := -pad; offset < window-pad; offset++ {
		// These windows have a place of x at this offset.
		first := max(0, (stride-1-offset)/stride)
		end := min(count, (in.Length-offset+stride-1)/stride)
		if first < end {
			from, to := places(in, first*stride+offset, stride, end-first), places(out, first, 1, end-first)
			forward, transpose = append(forward, from.to(to)), append(transpose, to.to(from))
		}
	}
	factor := 1 / float64(window)
	return linear("fuse.AveragePool", fmt.Sprint(axis, window, pad, stride), x, shape, blending(factor, forward), blending(factor, transpose))
}
