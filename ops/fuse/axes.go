package fuse

import (
	"cmp"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
)

// The rules for native ops along axes, whose values or gradients are wrong for some shapes or on some machine.

// reducedAxes are those of a sumOp or a maxOp, in order.
func reducedAxes(n *node) []int {
	return slices.Compact(slices.Sorted(slices.Values(native.Ints(n, "along"))))
}

func sum(r *rewriter, n *node) (y *node, err error) {
	if !is(n, "sumOp") || !isFloat(n) || valueFault(n) == "" && !isWrongOnLisp(n) {
		return nil, nil
	}
	y = r.get(operand(n, 0))
	for _, axis := range slices.Backward(reducedAxes(n)) {
		if y, err = summed(y, axis); err != nil {
			return nil, err
		}
	}
	return y, nil
}

// maximum shares the gradient among tied maxima. The native op gives each all of it, and none on the Lisp machine.
func maximum(r *rewriter, n *node) (*node, error) {
	if !is(n, "maxOp") || !isFloat(n) || hasOwnGradient(n) {
		return nil, nil
	}
	if size(n) == size(operand(n, 0)) {
		return r.get(operand(n, 0)), nil
	}
	// The native op is right along the rows of a matrix, if there are several, and along a vector.
	rows, err := asMatrix(r.get(operand(n, 0)), reducedAxes(n)...)
	if err == nil && size(n) == 1 {
		rows, err = reshaped(rows, []int{size(rows)})
	}
	if err != nil {
		return nil, err
	}
	alongRows := gorgonia.Must(gorgonia.Max(inputLike(gorgonia.NewGraph(), "rows", rows), rows.Dims()-1)).Op()
	return gorgonia.ApplyOp(mending(alongRows, shareAmongTies), rows)
}

func shareAmongTies(rows, top, upstream *node) (*node, error) {
	lines := kernel.Along(rows.Shape(), rows.Dims()-1)
	tops, err := spread(top, lines, rows.Shape())
	if err != nil {
		return nil, err
	}
	isTop, err := gorgonia.Eq(tops, rows, true)
	if err != nil {
		return nil, err
	}
	ties, err := summed(isTop, rows.Dims()-1)
	if err != nil {
		return nil, err
	}
	share, err := gorgonia.HadamardDiv(upstream, ties)
	if err != nil {
		return nil, err
	}
	shares, err := spread(share, lines, rows.Shape())
	if err != nil {
		return nil, err
	}
	return gorgonia.HadamardProd(shares, isTop)
}

// broadcast repeats each place of an axis. The native gradient is a Sum, with its faults, and lacks that axis.
func broadcast(r *rewriter, n *node) (*node, error) {
	if !is(n, "repeatOp") || !isFloat(n) {
		return nil, nil
	}
	x := operand(n, 0)
	inner := kernel.Product(n.Shape()[native.Int(n, "along")+1:])
	lines := kernel.Lines{Outer: size(x) / inner, Length: size(n) / size(x), Inner: inner}
	return spread(r.get(x), lines, n.Shape())
}

// slice serves where the native op leaves one element, which it returns as a scalar whatever the node's type.
// It reads the bounds on each run, since gorgonia.UnsafeLet can move them.
func slice(r *rewriter, n *node) (*node, error) {
	if !is(n, "sliceOp") || !isFloat(n) || size(n) > 1 || n.IsScalar() {
		return nil, nil
	}
	x := operand(n, 0)
	lines := kernel.Along(x.Shape(), native.Int(n, "along"))
	count := size(n) / lines.Count()
	selecting := func(use func(selected view) kernel.Call) kernel.Call {
		start, step := 0, 1
		if s := native.SliceOf(n); s != nil {
			start, step = s.Start(), max(s.Step(), 1)
		}
		if start < 0 || start+(count-1)*step >= lines.Length {
			return kernel.Invalid{Err: fmt.Errorf("%d places from %d in steps of %d pass the end of an axis of %d", count, start, step, lines.Length)}
		}
		return use(places(lines, start, step, count))
	}
	return linear("fuse.Slice", fmt.Sprint("for node ", n.ID()), r.get(x), n.Shape(),
		func(src, dst kernel.Buffer) kernel.Call {
			return selecting(func(v view) kernel.Call { return v.to(packed(v.shape...))(src, dst) })
		},
		func(src, dst kernel.Buffer) kernel.Call {
			return selecting(func(v view) kernel.Call {
				return kernel.Sequence{kernel.Fill{Dst: dst}, packed(v.shape...).to(v)(src, dst)}
			})
		})
}

// concat has its own gradients. The native ones are Slices, which merge if they are 256 places apart,
// and the Lisp machine takes them along axis 0.
func concat(r *rewriter, n *node) (*node, error) {
	if !is(n, "concatOp") || !isFloat(n) {
		return nil, nil
	}
	axis := native.Int(n, "axis")
	def := adapter.Def{Name: "fuse.Concat", Params: fmt.Sprint("axis ", axis), Dtype: n.Dtype(), Shape: n.Shape()}
	var joins []mapping
	start := 0
	for i, part := range native.Children(n) {
		count := part.Shape()[axis]
		within := places(kernel.Along(n.Shape(), axis), start, 1, count)
		alone := packed(within.shape...)
		joins, start = append(joins, alone.to(within)), start+count
		def.Grads = append(def.Grads, adapter.Grad{Of: i, Kernel: func(a adapter.Args) kernel.Call { return within.to(alone)(a.Upstream, a.Grad) }})
	}
	def.Forward = func(a adapter.Args) kernel.Call {
		var calls kernel.Sequence
		for i, join := range joins {
			calls = append(calls, join(a.In[i], a.Out))
		}
		return calls
	}
	return adapter.Apply(def, r.operands(n)...)
}

// byIndices works along any axis, and checks its indices.
func byIndices(r *rewriter, n *node) (*node, error) {
	if !is(n, "byIndicesOp") || !isFloat(n) {
		return nil, nil
	}
	x, ids := r.get(operand(n, 0)), r.get(operand(n, 1))
	lines := kernel.Along(x.Shape(), native.Int(n, "axis"))
	exchange, width := []int{1, 0, 2}, lines.Count()
	if lines.Outer == 1 {
		exchange = []int{0, 1, 2}
	}
	table, err := x, error(nil)
	if lines.Outer > 1 {
		table, err = permuted(x, []int{lines.Outer, lines.Length, lines.Inner}, exchange, []int{lines.Length, width})
	}
	if err != nil {
		return nil, err
	}
	rows, err := adapter.Apply(adapter.Def{
		Name: "fuse.ByIndices", Params: fmt.Sprint(width), Dtype: n.Dtype(), Shape: n.Shape(),
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.Gather{Width: width, Table: a.In[0], IDs: a.In[1], Y: a.Out}
		},
		Grads: []adapter.Grad{{Inputs: []int{1}, Kernel: func(a adapter.Args) kernel.Call {
			return kernel.GatherGrad{Width: width, IDs: a.In[1], DY: a.Upstream, DTable: a.Grad}
		}}},
	}, table, ids)
	if err != nil {
		return nil, err
	}
	return permuted(rows, []int{size(ids), lines.Outer, lines.Inner}, exchange, n.Shape())
}

// averagePool divides by the size of the window, padding included. AveragePool2D divides by
// the width of the image, and GlobalAveragePool2D has no gradient.
func averagePool(r *rewriter, n *node) (*node, error) {
	if !is(n, "avgPoolOp") && !is(n, "globalAveragePoolOp") || !isFloat(n) {
		return nil, nil
	}
	x := r.get(operand(n, 0))
	if is(n, "globalAveragePoolOp") {
		lines := kernel.Lines{Outer: size(n), Length: size(x) / size(n), Inner: 1}
		sums, err := linear("fuse.Sum", fmt.Sprint(lines), x, n.Shape(), summing(lines), repeating(lines))
		if err != nil {
			return nil, err
		}
		return times(1/float64(lines.Length), sums)
	}
	// Gorgonia's pools put the south and east padding first.
	rows, err := windowMeans(x, 2, native.Int(n, "h"), native.Int(n, "padSouth"), native.Int(n, "strideH"), n.Shape()[2])
	if err != nil {
		return nil, err
	}
	return windowMeans(rows, 3, native.Int(n, "w"), native.Int(n, "padEast"), native.Int(n, "strideW"), n.Shape()[3])
}

// sparsemax gives the native op what it gets right: the rows of a matrix.
func sparsemax(r *rewriter, n *node) (*node, error) {
	if !is(n, "sparsemaxOp") || isMended(n) {
		return nil, nil
	}
	axis := native.Int(n, "axis")
	if axis < -n.Dims() || axis >= n.Dims() {
		return nil, fmt.Errorf("it has no axis %d", axis)
	}
	axis = (axis + n.Dims()) % n.Dims()
	rows, err := asMatrix(r.get(operand(n, 0)), axis)
	if err != nil {
		return nil, err
	}
	alongRows := gorgonia.Must(gorgonia.Sparsemax(inputLike(gorgonia.NewGraph(), "rows", rows))).Op()
	y, err := gorgonia.ApplyOp(mending(alongRows, nil), rows)
	if err != nil || axis == n.Dims()-1 {
		return y, err
	}
	lines := kernel.Along(n.Shape(), axis)
	return permuted(y, []int{lines.Outer, lines.Inner, lines.Length}, []int{0, 2, 1}, n.Shape())
}

// tensordot is one product of matrices.
func tensordot(r *rewriter, n *node) (*node, error) {
	if !is(n, "tensordotOp") || !isFloat(n) {
		return nil, nil
	}
	a, aErr := asMatrix(r.get(operand(n, 0)), native.Ints(n, "aAxes")...)
	b, bErr := asMatrix(r.get(operand(n, 1)), native.Ints(n, "bAxes")...)
	if err := cmp.Or(aErr, bErr); err != nil {
		return nil, err
	}
	return multiply(kernel.MatMul{Batch: 1, M: a.Shape()[0], N: b.Shape()[0], K: a.Shape()[1], TransB: true}, n.Shape(), a, b)
}
