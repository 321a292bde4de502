package ops_test

import (
	"cmp"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

const (
	moeWidth, moeHidden, moeExperts = 8, 6, 5
	moeTokens                       = 14
)

// moeReference is the layer's output and balance loss, token by token, with each token's experts.
func moeReference(l *nn.MoE, x []float64) (y []float64, balance float64, chosen [][]int) {
	gate, bias, up, down := floats(l.Gate.Weight.Value()), floats(l.Gate.Bias.Value()), floats(l.Up.Weight.Value()), floats(l.Down.Weight.Value())
	tokens := len(x) / moeWidth
	share, mean := make([]float64, moeExperts), make([]float64, moeExperts)
	for row := range slices.Chunk(x, moeWidth) {
		p := statsOf(mapped(product(1, moeExperts, moeWidth, row, 0, 1, gate, 1, moeWidth), func(e int, v float64) float64 { return v + bias[e] })).p
		order := mappedInts(moeExperts, func(e int) int { return e })
		slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(p[b], p[a]) })
		out := make([]float64, moeWidth)
		for _, e := range order[:l.TopK] {
			h := mapped(product(1, moeHidden, moeWidth, row, 0, 1, up[e*moeWidth*moeHidden:], moeHidden, 1), func(_ int, v float64) float64 { return math.Tanh(v) })
			out = mapped(product(1, moeWidth, moeHidden, h, 0, 1, down[e*moeWidth*moeHidden:], moeWidth, 1), func(j int, v float64) float64 { return out[j] + p[e]*v })
			share[e] += 1 / float64(tokens*l.TopK)
		}
		mean = mapped(mean, func(e int, v float64) float64 { return v + p[e]/float64(tokens) })
		y, chosen = append(y, out...), append(chosen, order[:l.TopK])
	}
	return y, moeExperts * total(mapped(share, func(e int, f float64) float64 { return f * mean[e] })), chosen
}

// withBalance is a layer that adds the balance loss to every output, so that one gradient covers both.
type withBalance struct{ *nn.MoE }

func (l withBalance) Forward(x *node) (*node, error) {
	parts := get(l.ForwardParts(x))
	return gorgonia.Add(must(ops.Cast(parts.Output, parts.BalanceLoss.Dtype())), parts.BalanceLoss)
}

// nativeMoE runs every expert on every token, and masks out those that were not chosen.
type nativeMoE struct {
	*nn.MoE
	chosen [][]int
}

func (l nativeMoE) Forward(x *node) (*node, error) {
	g, rows := x.Graph(), must(native.Reshape(x, tensor.Shape{moeTokens, moeWidth}))
	mask := mapped(make([]float64, moeTokens*moeExperts), func(i int, _ float64) float64 { return truth(slices.Contains(l.chosen[i/moeExperts], i%moeExperts)) })
	chosen := leaf(g, "chosen", valueOf(x.Dtype(), mask, moeTokens, moeExperts))
	p := must(native.SoftMax(must(native.Linear(rows, must(l.Gate.Weight.Node(g)), must(l.Gate.Bias.Node(g)))), 1))
	y := times(sum(times(must(gorgonia.Mean(chosen, 0)), must(gorgonia.Mean(p, 0)))), gorgonia.NewConstant(float64(moeExperts)/float64(l.TopK)))
	for e := range moeExperts {
		matrix := func(l *nn.SegmentLinear) *node { return must(gorgonia.Slice(must(l.Weight.Node(g)), gorgonia.S(e))) }
		out := must(gorgonia.Mul(must(gorgonia.Tanh(must(gorgonia.Mul(rows, matrix(l.Up))))), matrix(l.Down)))
		weight := must(gorgonia.Slice(times(p, chosen), nil, gorgonia.S(e)))
		y = add(must(gorgonia.BroadcastHadamardProd(out, nativeKit.reshape(weight, moeTokens, 1), nil, []byte{1})), y)
	}
	return native.Reshape(y, x.Shape())
}

func TestMoEAgainstReferenceNativeGraphAndFiniteDifferences(t *testing.T) {
	for _, topK := range []int{1, 2, moeExperts} {
		params := nn.NewParams(tensor.Float64, 1)
		l := get(nn.NewMoE(params, "moe", moeWidth, moeHidden, moeExperts, topK))
		x, dy := randomValue(seeded(1), tensor.Float64, 1, 2, moeTokens/2, moeWidth), normals(seeded(2), moeTokens*moeWidth, 1)
		y, balance, chosen := moeReference(l, floats(x))
		_, want := layerRun(t, plainTape, nativeMoE{l, chosen}, params, x, dy)
		onEach(t, allBackends(), func(t *testing.T, b backend) {
			got, grads := layerRun(t, b, withBalance{l}, params, x, dy)
			requireClose(t, "output", tensor.Float64, got, mapped(y, func(_ int, v float64) float64 { return v + balance }))
			for i := range want {
				require.Positive(t, largest(want[i]))
				requireClose(t, "gradient", tensor.Float64, grads[i], want[i])
			}
			checkGradient(t, b.withoutAccumulation(), func(in ...*node) (*node, error) { return withBalance{l}.Forward(in[0]) }, nil, varied(x))
		})
	}
}

func TestMoEInMixedPrecision(t *testing.T) {
	params := nn.NewParams(tensor.Float32, 1)
	l := get(nn.NewMoE(params, "moe", moeWidth, moeHidden, moeExperts, moeExperts)) // all experts, so that rounding cannot change the choice
	x, dy := valueOf(tensor.Float32, dyadic(1, moeTokens*moeWidth), moeTokens, moeWidth), dyadic(2, moeTokens*moeWidth)
	want, wantGrads := layerRun(t, plainTape, l, params, x, dy)
	onEach(t, []backend{halfTape, onGPUUnpooled}, func(t *testing.T, b backend) {
		for _, dt := range halfTypes {
			got, grads := layerRun(t, b, nn.Sequential{nn.Cast{To: dt}, l}, params, x, dy)
			requireClose(t, "output", dt, got, want)
			requireClose(t, "gradients", dt, slices.Concat(grads...), slices.Concat(wantGrads...))
		}
	})
}

func TestMoELoadWithTiesAndNaN(t *testing.T) {
	const tokens = 3000
	l := get(nn.NewMoE(nn.NewParams(tensor.Float32, 1), "moe", moeWidth, moeHidden, moeExperts, 2))
	x := floats(randomValue(seeded(1), tensor.Float32, 1, tokens*moeWidth))
	y, _, chosen := moeReference(l, x)
	x[0], chosen[0] = nan, []int{0, 1}
	copy(y, repeated(nan, moeWidth))
	load := make([]int32, moeExperts)
	for _, e := range slices.Concat(chosen...) {
		load[e]++
	}
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		parts := get(l.ForwardParts(leaf(gorgonia.NewGraph(), "x", valueOf(tensor.Float32, x, tokens, moeWidth))))
		var got gorgonia.Value
		gorgonia.Read(parts.Load, &got)
		vm := b.start(t, parts.Load.Graph(), nil)
		require.NoError(t, vm.RunAll())
		require.Equal(t, load, kernel.Elements[int32](packed(got)))
		requireClose(t, "output", tensor.Float32, floats(parts.Output.Value()), y)
		require.NoError(t, vm.Close())
	})
}

type layerFunc func(x *node) (*node, error)

func (f layerFunc) Forward(x *node) (*node, error) { return f(x) }

func TestMultiLoRAAgainstNativeGraph(t *testing.T) {
	lengths, adapters := []int{2, 0, 3, 2}, []int{2, 1, 0, 2}
	build := func(dt tensor.Dtype) (*nn.Params, *nn.MultiLoRA, nn.Layer) {
		params := nn.NewParams(dt, 1)
		l := get(nn.NewMultiLoRA(params, "lora", get(nn.NewLinear(params, "base", 8, 16)), 4, 2))
		require.Zero(t, largest(floats(l.Up.Weight.Value())))
		for i, p := range params.All() {
			setParam(p, dyadic(i, p.Value().Size()))
		}
		l.Scale = 0.5
		return params, l, layerFunc(func(x *node) (*node, error) {
			return l.Over(leaf(x.Graph(), "lengths", indexValue(lengths)), ops.WithWeightIndices(leaf(x.Graph(), "adapters", indexValue(adapters)))).Forward(x)
		})
	}
	x, dy := dyadic(7, 7*8), dyadic(8, 7*16)
	params, l, fused := build(tensor.Float64)
	want, wantGrads := layerRun(t, plainTape, layerFunc(func(x *node) (*node, error) {
		param := func(p *nn.Param) *node { return must(p.Node(x.Graph())) }
		update := must(native.SegmentMatMul(must(native.SegmentMatMul(x, param(l.Down.Weight), lengths, adapters)), param(l.Up.Weight), lengths, adapters))
		return gorgonia.Add(must(native.Linear(x, param(l.Base.Weight), param(l.Base.Bias))), times(update, gorgonia.NewConstant(0.5)))
	}), params, valueOf(tensor.Float64, x, 7, 8), dy)
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		got, grads := layerRun(t, b, fused, params, valueOf(tensor.Float64, x, 7, 8), dy)
		requireSame(t, slices.Concat(append(wantGrads, want)...), slices.Concat(append(grads, got)...))
		checkGradient(t, b.withoutAccumulation(), func(in ...*node) (*node, error) { return fused.Forward(in[0]) }, nil, varied(valueOf(tensor.Float64, x, 7, 8)))
	})
	onEach(t, []backend{halfTape, onGPU}, func(t *testing.T, b backend) {
		params, _, fused := build(tensor.Float32)
		got, grads := layerRun(t, b, fused, params, valueOf(half.Float16, x, 7, 8), dy)
		requireClose(t, "mixed precision", half.Float16, slices.Concat(append(grads, got)...), slices.Concat(append(wantGrads, want)...))
	})
}
