package program

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func TestAReshapeCostsNothingUnlessAResultNeedsItsOwnMemory(t *testing.T) {
	b := newBuilder()
	x := b.input("x", 2, 6)
	total := b.sum(b.reshape(x, 4, 3))
	result("first", b.reshape(total, 3, 1))
	result("second", b.reshape(total, 1, 3))
	result("flat", b.reshape(x, 12))
	requireText(t, FoldViews(b.Program),
		"first float32[3 1] = sum(x)",
		"second float32[1 3] = copy(first)",
		"flat float32[12] = copy(x)")
}

func TestAMapReadsThroughBroadcastsAndSlices(t *testing.T) {
	b := newBuilder()
	rows := b.view(b.input("bias", 4), 0, []int{3, 4}, []int{0, 1})
	everywhere := b.view(rows, 0, []int{2, 3, 4}, []int{0, 4, 1})
	sliced := b.view(b.input("x", 6, 5), 1, []int{2, 3, 4}, []int{15, 5, 1})
	result("y", b.binary(kernel.Add, sliced, everywhere))
	folded := FoldViews(b.Program)
	requireText(t, folded, "y float32[2 3 4] = map{add(x0, x1)}(x+1[6 4] by [5 1], bias[6 4] by [0 1])")
	require.Equal(t, run(t, b.Program), run(t, folded))
}

func offsets(v View, n int) (list []int) {
	for i := range n {
		at := v.Offset
		if v.Packed() {
			at += i
		}
		for axis, rest := len(v.Shape)-1, i; axis >= 0; axis-- {
			at += rest % v.Shape[axis] * v.Strides[axis]
			rest /= v.Shape[axis]
		}
		list = append(list, at)
	}
	return list
}

func TestAViewThroughAViewReadsTheSameElements(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	// draw permutes the axes of a packed tensor of n elements, and may skip some elements or repeat some.
	draw := func(n int) (View, int) {
		var shape []int
		for rest := n; rest > 1; {
			if size := 2 + r.IntN(rest-1); rest%size == 0 {
				shape, rest = append(shape, size), rest/size
			}
		}
		strides, offset := kernel.PackedStrides(shape), 0
		if r.IntN(4) == 0 && shape[0] > 2 {
			shape[0], offset = shape[0]-1, r.IntN(2)*strides[0]
		}
		if r.IntN(2) == 0 {
			shape, strides = append(shape, 2+r.IntN(2)), append(strides, 0)
		}
		r.Shuffle(len(shape), func(i, j int) {
			shape[i], shape[j] = shape[j], shape[i]
			strides[i], strides[j] = strides[j], strides[i]
		})
		return newView(offset, shape, strides), kernel.Product(shape)
	}
	composed := 0
	for range 5000 {
		inner, n := draw([]int{12, 24, 36, 64}[r.IntN(4)])
		outer, m := draw(n)
		both, ok := outer.through(inner)
		if !ok {
			continue
		}
		composed++
		want, first := offsets(outer, m), offsets(inner, n)
		for i, at := range want {
			want[i] = first[at]
		}
		require.Equal(t, want, offsets(both, m), "%v through %v", outer, inner)
	}
	require.Greater(t, composed, 1000)
}
