package program

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func anyEpilogue(kernel.MatMul) bool { return true }

// biasedLayer is tanh(bias + x·w).
func (b *builder) biasedLayer(m, n, k int) (product, y *Value) {
	product = b.multiply(b.input("x", m, k), b.input("w", k, n), false, false)
	bias := b.view(b.input("bias", n), 0, []int{m, n}, []int{0, 1})
	return product, result("y", b.unary(kernel.Tanh, b.binary(kernel.Add, bias, product)))
}

func TestABiasAndAnActivationBecomeAnEpilogue(t *testing.T) {
	b := newBuilder()
	b.biasedLayer(2, 3, 4)
	fused := Fuse(FoldViews(b.Program))
	requireText(t, AddEpilogues(fused, anyEpilogue), "y float32[2 3] = product then map{tanh(add(x1, x0))}(x, w, bias)")
	require.Equal(t, fused.String(), AddEpilogues(fused, func(kernel.MatMul) bool { return false }).String())
}

func TestAMapThatReadsAProductOutOfOrderIsNoEpilogue(t *testing.T) {
	b := newBuilder()
	x := b.input("x", 4, 4)
	product := b.multiply(x, x, false, false)
	result("y", b.binary(kernel.Add, product, b.view(product, 0, []int{4, 4}, []int{1, 4})))
	fused := FoldViews(b.Program)
	require.Equal(t, fused.String(), AddEpilogues(fused, anyEpilogue).String())
}

// The sizes give few rows, short and long ones, several blocks across, and several slabs of depth.
func TestAnEpilogueChangesNoBitOnTheCPU(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, b := range []*builder{{t: kernel.Float32}, {t: kernel.Float64}, {t: kernel.BFloat16}} {
		for i, size := range [][3]int{{3, 1100, 70}, {200, 10, 30}, {210, 100, 600}, {110, 530, 140}, {1, 24, 8}, {130, 200, 130}} {
			b.Program = nil
			product, y := b.biasedLayer(size[0], size[1], size[2])
			if i%2 == 0 {
				result("kept", product)
			}
			result("z", b.binary(kernel.Mul, y, b.input("other", size[0], size[1])))
			fused := Fuse(FoldViews(b.Program))
			joined := AddEpilogues(fused, anyEpilogue)
			require.Len(t, joined, 1)
			want := run(t, fused)
			for _, workers := range []int{1, 3} {
				runtime.GOMAXPROCS(workers)
				require.Equal(t, want, run(t, joined), "%v %v", b.t, size)
			}
		}
	}
}
