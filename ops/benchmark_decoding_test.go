package ops_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

func timeRuns(b *testing.B, g *gorgonia.ExprGraph) {
	b.Helper()
	vm, err := ops.Compile(g)
	require.NoError(b, err)
	for b.Loop() {
		require.NoError(b, vm.RunAll())
	}
}

func filled[T int | float32](g *gorgonia.ExprGraph, name string, at func(i int) T, shape ...int) *gorgonia.Node {
	values := make([]T, tensor.Shape(shape).TotalSize())
	for i := range values {
		values[i] = at(i)
	}
	return gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values)), gorgonia.WithName(name))
}

// One token on a long context. The bytes are those of the cache.
func BenchmarkCachedAttention(b *testing.B) {
	const length, heads, keyHeads, dim = 32768, 32, 8, 128
	for _, dt := range []tensor.Dtype{tensor.Float32, half.BFloat16} {
		b.Run(fmt.Sprint(dt), func(b *testing.B) {
			cache, err := ops.NewKVCache(dt, length/ops.PageSize, keyHeads, dim)
			require.NoError(b, err)
			attend := func(tokens, heads int, position func(int) int, opts ...ops.MaskOption) *gorgonia.ExprGraph {
				in := benchInputs{g: gorgonia.NewGraph()}
				kv, at := in.float(1, keyHeads, tokens, dim), ops.Places{Positions: filled(in.g, "positions", position, 1, tokens)}
				gorgonia.Must(ops.CachedAttention(in.float(1, heads, tokens, dim), kv, kv, cache, at, opts...))
				return in.g
			}
			// Memory that was never written is all one page of zeros, and too fast to read.
			fill := attend(length/8, keyHeads, func(i int) int { return 8 * i }, ops.WithWindow(0, 0))
			require.NoError(b, gorgonia.NewTapeMachine(fill).RunAll())
			b.SetBytes(2 * length * keyHeads * dim * int64(dt.Size()))
			timeRuns(b, attend(1, heads, func(int) int { return length - 1 }))
		})
	}
}

func BenchmarkSample(b *testing.B) {
	const classes = 128256
	for _, c := range []struct {
		name              string
		temperature, topP float32
		topK              int
	}{{"Likeliest", 0, 0, 0}, {"Plain", 1, 0, 0}, {"TopK", 1, 0, 50}, {"TopP", 0.7, 0.9, 0}} {
		b.Run(c.name, func(b *testing.B) {
			g := gorgonia.NewGraph()
			logits := gorgonia.NewMatrix(g, tensor.Float32, gorgonia.WithShape(1, classes), gorgonia.WithInit(gorgonia.Gaussian(0, 3)))
			_, err := ops.Sample(logits, filled(g, "seeds", func(int) int { return 1 }, 1), ops.Sampling{
				Temperature: filled(g, "temperature", func(int) float32 { return c.temperature }, 1),
				TopK:        filled(g, "top-k", func(int) int { return c.topK }, 1),
				TopP:        filled(g, "top-p", func(int) float32 { return c.topP }, 1),
			})
			require.NoError(b, err)
			timeRuns(b, g)
		})
	}
}
