package fuse

import (
	"cmp"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/op"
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
func slice(r *rewriter, n *node) (*node, error) {
	if !is(n, "sliceOp") || !isFloat(n) || size(n) > 1 || n.IsScalar() {
		return nil, nil
	}
	return adapter.ApplyOp(op.NativeSlice{Node: n}, r.get(operand(n, 0)))
}

// concat has its own gradients. The native ones are Slices, which merge if they are 256 places apart,
// and the Lisp machine takes them along axis 0.
func concat(r *rewriter, n *node) (*node, error) {
	if !is(n, "concatOp") || !isFloat(n) {
		return nil, nil
	}
	return adapter.ApplyAs("fuse.Concat", op.Concat{Axis: native.Int(n, "axis")}, r.operands(n)...)
}

// byIndices works along any axis, and checks its indices.
func byIndices(r *rewriter, n *node) (*node, error) {
	if !is(n, "byIndicesOp") || !isFloat(n) {
		return nil, nil
	}
	return adapter.ApplyAs("fuse.ByIndices", op.Gather{Axis: native.Int(n, "axis")}, r.operands(n)...)
}

// averagePool divides by the size of the window, padding included. AveragePool2D divides by
// the width of the image, and GlobalAveragePool2D has no gradient.
func averagePool(r *rewriter, n *node) (*node, error) {
	if !is(n, "avgPoolOp") && !is(n, "globalAveragePoolOp") || !isFloat(n) {
		return nil, nil
	}
	x := r.get(operand(n, 0))
	if is(n, "globalAveragePoolOp") {
		images := op.Sum{Outer: size(n), Length: size(x) / size(n), Inner: 1, Shape: n.Shape()}
		sums, err := adapter.ApplyAs("fuse.Sum", images, x)
		if err != nil {
			return nil, err
		}
		return times(1/float64(images.Length), sums)
	}
	means := func(x *node, axis int, window, pad, stride string) (*node, error) {
		return adapter.ApplyAs("fuse.AveragePool", op.WindowMeans{
			Axis: axis, Window: native.Int(n, window), Pad: native.Int(n, pad), Stride: native.Int(n, stride), Count: n.Shape()[axis],
		}, x)
	}
	// Gorgonia's pools put the south and east padding first.
	rows, err := means(x, 2, "h", "padSouth", "strideH")
	if err != nil {
		return nil, err
	}
	return means(rows, 3, "w", "padEast", "strideW")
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
