package ops_test

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad"
	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// blockOp is an op on x of shape [2, rows, width] and perhaps more inputs.
type blockOp struct {
	name string
	// others gives the shape of each further input: like x, or a vector like a row.
	others       string
	fused, graph grad.Func
	// reference returns the output and each gradient, for x with so many rows of that width.
	reference func(in [][]float64, dy []float64, rows, width int) [][]float64
}

const testEpsilon = 1e-3

func normReference(centred bool) func([][]float64, []float64, int, int) [][]float64 {
	return func(in [][]float64, dy []float64, _, width int) [][]float64 {
		var y, dx []float64
		dGain, dBias, w := make([]float64, width), make([]float64, width), float64(width)
		for at := 0; at < len(dy); at += width {
			n, ones, g := slices.Clone(in[0][at:at+width]), repeated(truth(centred), width), make([]float64, width)
			addScaledTo(n, ones, -dotOf(n, ones)/w)
			rate := 1 / math.Sqrt(dotOf(n, n)/w+testEpsilon)
			for j := range n {
				n[j], g[j] = n[j]*rate, dy[at+j]*in[1][j]
				y, dGain[j], dBias[j] = append(y, n[j]*in[1][j]+ones[j]*in[len(in)-1][j]), dGain[j]+dy[at+j]*n[j], dBias[j]+dy[at+j]
			}
			meanG, meanGN := dotOf(g, ones)/w, dotOf(g, n)/w
			for j := range n {
				dx = append(dx, rate*(g[j]-meanG-n[j]*meanGN))
			}
		}
		return [][]float64{y, dx, dGain, dBias}
	}
}

// pointwise makes a reference of a function of two elements, which returns its value and its two slopes.
func pointwise(f func(a, b float64) [3]float64) func([][]float64, []float64, int, int) [][]float64 {
	return func(in [][]float64, dy []float64, _, _ int) [][]float64 {
		results := make([][]float64, 3)
		for i, g := range dy {
			v := f(in[0][i], in[len(in)-1][i])
			results[0], results[1], results[2] = append(results[0], v[0]), append(results[1], g*v[1]), append(results[2], g*v[2])
		}
		return results
	}
}

func rotaryReference(in [][]float64, dy []float64, rows, width int) [][]float64 {
	y, dx := make([]float64, len(dy)), make([]float64, len(dy))
	for i := range dy {
		if j := i % width; j < width/2 {
			turn := func(v, out []float64, sign float64) {
				s, c := math.Sincos(sign * float64(3+i/width%rows) * math.Pow(100, -2*float64(j)/float64(width)))
				out[i], out[i+width/2] = v[i]*c-v[i+width/2]*s, v[i+width/2]*c+v[i]*s
			}
			turn(in[0], y, 1)
			turn(dy, dx, -1)
		}
	}
	return [][]float64{y, dx}
}

func splitReference(in [][]float64, dy []float64, rows, width int) [][]float64 {
	y, dx, dim := make([]float64, len(dy)), make([]float64, len(dy)), width/2
	for i := range dy {
		to := ((i/width/rows*2+i%width/dim)*rows+i/width%rows)*dim + i%dim
		y[to], dx[i] = in[0][i], dy[to]
	}
	return [][]float64{y, dx}
}

var blockOps = []blockOp{
	{"RMSNorm", "v",
		func(in ...*node) (*node, error) { return ops.RMSNorm(in[0], in[1], testEpsilon) },
		func(in ...*node) (*node, error) { return native.RMSNorm(in[0], in[1], testEpsilon) }, normReference(false)},
	{"LayerNorm", "vv",
		func(in ...*node) (*node, error) { return ops.LayerNorm(in[0], in[1], in[2], testEpsilon) },
		func(in ...*node) (*node, error) { return native.LayerNorm(in[0], in[1], in[2], testEpsilon) }, normReference(true)},
	{"GELU", "",
		func(in ...*node) (*node, error) { return ops.GELU(in[0]) }, func(in ...*node) (*node, error) { return native.GELU(in[0]) },
		pointwise(func(x, _ float64) [3]float64 {
			below := math.Erfc(-x/math.Sqrt2) / 2
			return [3]float64{x * below, below + x*math.Exp(-x*x/2)/math.Sqrt(2*math.Pi)}
		})},
	{"SwiGLU", "x",
		func(in ...*node) (*node, error) { return ops.SwiGLU(in[0], in[1]) }, func(in ...*node) (*node, error) { return native.SwiGLU(in[0], in[1]) },
		pointwise(func(gate, up float64) [3]float64 {
			s := 1 / (1 + math.Exp(-gate))
			return [3]float64{gate * s * up, up * s * (1 + gate*(1-s)), gate * s}
		})},
	{"Add", "x",
		func(in ...*node) (*node, error) { return ops.Add(in[0], in[1]) }, func(in ...*node) (*node, error) { return gorgonia.Add(in[0], in[1]) },
		pointwise(func(a, b float64) [3]float64 { return [3]float64{a + b, 1, 1} })},
	{"Rotary", "",
		func(in ...*node) (*node, error) { return ops.Rotary(in[0], 100, 3) }, func(in ...*node) (*node, error) { return native.Rotary(in[0], 100, 3) },
		rotaryReference},
	{"SplitHeads", "",
		func(in ...*node) (*node, error) { return ops.SplitHeads(in[0], 2) }, func(in ...*node) (*node, error) { return native.SplitHeads(in[0], 2) },
		splitReference},
	{"MergeHeads", "",
		func(in ...*node) (*node, error) { return ops.MergeHeads(must(ops.SplitHeads(in[0], 2))) },
		func(in ...*node) (*node, error) { return native.MergeHeads(must(native.SplitHeads(in[0], 2))) },
		pointwise(func(x, _ float64) [3]float64 { return [3]float64{x, 1} })},
}

func (op blockOp) inputs(seed int, dt tensor.Dtype, rows, width int) []gorgonia.Value {
	r := seeded(seed)
	inputs := []gorgonia.Value{randomValue(r, dt, 1, 2, rows, width)}
	for _, kind := range op.others {
		if kind == 'x' {
			inputs = append(inputs, randomValue(r, dt, 1, 2, rows, width))
		} else {
			inputs = append(inputs, randomValue(r, []tensor.Dtype{dt, value.Compute(dt)}[seed%2], 1, width))
		}
	}
	return inputs
}

func (op blockOp) run(t *testing.T, b backend, inputs []gorgonia.Value) (got []gorgonia.Value, want [][]float64) {
	t.Helper()
	var in [][]float64
	for _, v := range inputs {
		in = append(in, floats(v))
	}
	dy, shape := rounded(inputs[0].Dtype(), normals(seeded(9), len(in[0]), 1)), inputs[0].Shape()
	o := trial{inputs: inputs, wrt: len(inputs), upstream: [][]float64{dy}, build: func(in []*node) []*node { return []*node{must(op.fused(in...))} }}.run(t, b)
	for i, v := range inputs {
		require.Equal(t, fmt.Sprint(in[i][:1]), fmt.Sprint(floats(v)[:1]), "an input has changed")
	}
	return append(o.outputs, o.grads...), op.reference(in, dy, shape[1], shape[2])
}

func (op blockOp) check(t *testing.T, b backend, inputs []gorgonia.Value) {
	t.Helper()
	got, want := op.run(t, b, inputs)
	for i, v := range got {
		requireNear(t, fmt.Sprint("result ", i, " of ", op.name, inputs[0].Shape(), v.Dtype()), v.Dtype(), floats(v), want[i], 1)
	}
}

func TestBlockOpsAgainstTheirReferences(t *testing.T) {
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		shapes := [][2]int{{3, 6}, {1, 4}, {5, 64}, {70, 34}, {2, 2050}, {1, 4112}, {300, 96}}
		for _, op := range blockOps {
			for i, shape := range shapes[:seeds(b, len(shapes))] {
				for _, dt := range allTypes {
					if !isHalf(dt) || !b.lisp {
						op.check(t, b, op.inputs(i, dt, shape[0], shape[1]))
					}
				}
			}
		}
	})
}

func TestBlockOpsAgainstTheNativeGraph(t *testing.T) {
	onEach(t, []backend{plainTape, planned, onGPU}, func(t *testing.T, b backend) {
		for _, op := range blockOps {
			for _, dt := range floatTypes {
				t.Run(op.name, func(t *testing.T) { checkGradient(t, b, op.fused, op.graph, allVaried(op.inputs(0, dt, 3, 8))...) })
			}
		}
	})
}

func TestBlockOpsOnHardInput(t *testing.T) {
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		// A large mean, a constant row and a row with NaN, which spoils no other.
		for _, norm := range blockOps[:2] {
			inputs := norm.inputs(1, tensor.Float32, 2, 100)
			x := inputs[0].Data().([]float32)
			for j := range 100 {
				x[j], x[100+j] = x[j]+1e4, 7
			}
			norm.check(t, b, inputs)
			x[250] = float32(nan)
			got, want := norm.run(t, b, inputs)
			requireNear(t, norm.name, tensor.Float32, floats(got[0]), want[0], 0)
		}
		// The tails of the activations keep their digits, and never overflow.
		tails := []float64{-6e4, -90, -12, -6, -3, -1e-3, 0, 1e-3, 6, 90, 6e4, nan}
		for _, activation := range blockOps[2:4] {
			for _, dt := range allTypes {
				inputs := []gorgonia.Value{valueOf(dt, tails, 2, 1, 6), valueOf(dt, repeated(0.5, 12), 2, 1, 6)}
				got, want := activation.run(t, b, inputs[:1+len(activation.others)])
				for i, v := range got[:2] {
					requireWithin(t, fmt.Sprint(activation.name, dt, i), floats(v), want[i], func(j int) float64 {
						if isHalf(dt) {
							return ulp(dt, want[i][j]) + 1e-36
						}
						return map[tensor.Dtype]float64{tensor.Float32: 2e-5, tensor.Float64: 1e-13}[dt]*math.Abs(want[i][j]) + 1e-36
					})
				}
			}
		}
	})
}

func TestResidualsShareNoGradientThatMatters(t *testing.T) {
	onEach(t, []backend{plainTape, dualTape, planned, onGPU}, func(t *testing.T, b backend) {
		r := seeded(2)
		checkGradient(t, b, func(in ...*node) (*node, error) {
			x := must(nn.Sequential{nn.GELU{}, nn.Residual{nn.Residual{nn.Tanh{}}, nn.GELU{}}, nn.Residual{}}.Forward(in[0]))
			return ops.Add(must(ops.Add(in[1], in[2])), must(gorgonia.Neg(x)))
		}, nil, varied(randomValue(r, tensor.Float64, 1, 3, 5)), varied(randomValue(r, tensor.Float64, 1, 3, 5)), varied(randomValue(r, tensor.Float64, 1, 3, 5)))
	})
}

// keptByDropout is the mask that the documented generator gives.
func keptByDropout(n int, rate float64, seed, stream uint64) []float64 {
	factors := make([]float64, n)
	for i := range factors {
		draw := kernel.SplitMix64(kernel.SplitMix64(kernel.SplitMix64(seed)+stream)+uint64(i/2)) >> (i % 2 * 32) % (1 << 24)
		factors[i] = truth(float64(draw) >= math.Round(rate*(1<<24))) / (1 - rate)
	}
	return factors
}

func TestDropout(t *testing.T) {
	const n, rate = 20_001, 0.25
	require.Equal(t, uint64(0xe220a8397b1dcdaf), kernel.SplitMix64(1), "SplitMix64 begins with this")
	first, second, otherSeed := keptByDropout(n, rate, 7, 0), keptByDropout(n, rate, 7, 1), keptByDropout(n, rate, 8, 0)
	for _, other := range [][]float64{repeated(1, n), second, otherSeed, append(first[1:], 1)} {
		require.InDelta(t, 1, dotOf(first, other)/n, 0.025, "the masks are unbiased and independent")
	}
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		for _, dt := range allTypes {
			if isHalf(dt) && b.lisp {
				continue
			}
			x, dy := rounded(dt, normals(seeded(1), n, 1)), rounded(dt, normals(seeded(2), n, 1))
			x[slices.Index(first, 0)] = nan
			upstream := [][]float64{dy}
			if b.lisp { // it wants every result in the cost
				upstream = append(upstream, repeated(0, n))
			}
			o := trial{inputs: []gorgonia.Value{valueOf(dt, x, n), gorgonia.NewI(7)}, upstream: upstream, build: func(in []*node) []*node {
				return []*node{must(ops.Dropout(in[0], rate, in[1])), must(nn.Dropout{Rate: rate, Seed: in[1]}.Forward(in[0]))}
			}}.run(t, b)
			times := func(values, factors []float64) (products []float64) {
				for i, f := range factors {
					products = append(products, 0)
					if f != 0 {
						products[i] = values[i] * f
					}
				}
				return products
			}
			requireNear(t, "y", dt, floats(o.outputs[0]), times(x, first), 0)
			requireNear(t, "a second y", dt, floats(o.outputs[1]), times(x, second), 0)
			requireNear(t, "dx", dt, floats(o.grads[0]), times(dy, first), 0)
		}
	})
	checkGradient(t, plainTape,
		func(in ...*node) (*node, error) {
			return ops.Dropout(in[0], rate, leaf(in[0].Graph(), "seed", gorgonia.NewI(7)))
		},
		func(in ...*node) (*node, error) {
			return gorgonia.HadamardProd(in[0], leaf(in[0].Graph(), "mask", valueOf(tensor.Float64, first[:30], 30)))
		}, varied(randomValue(seeded(3), tensor.Float64, 1, 30)))
}

func TestBlockOpsGiveTheSameBitsOnAnyNumberOfThreads(t *testing.T) {
	attention := attentionCase{dt: tensor.Float32, batch: 1, heads: 2, keyHeads: 1, queries: 300, keys: 300, dim: 16, causal: "top left"}.drawn(1)
	run := func(threads int) (all []float64) {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(threads))
		o := attention.trial().run(t, plainTape)
		results, _ := blockOps[1].run(t, plainTape, blockOps[1].inputs(1, tensor.Float32, 500, 130))
		for _, v := range slices.Concat(o.outputs, o.grads, results) {
			all = append(all, floats(v)...)
		}
		return all
	}
	require.True(t, slices.Equal(run(1), run(5)))
}

func TestBlockOpsRefuseBadArguments(t *testing.T) {
	g := gorgonia.NewGraph()
	of := func(shape ...int) *node {
		return leaf(g, fmt.Sprint(shape), randomValue(seeded(1), tensor.Float32, 1, shape...))
	}
	params := nn.NewParams(tensor.Float32, 1)
	for message, err := range map[string]error{
		"ops.Attention: k is nil": errorOf(ops.Attention(of(1, 2, 3, 4), nil, of(1, 2, 3, 4))),
		"ops.Attention: q, k and v have shapes [1 2 3 4], [1 2 3 4] and [1 2 5 4]": errorOf(ops.Attention(of(1, 2, 3, 4), of(1, 2, 3, 4), of(1, 2, 5, 4))),
		"ops.Attention: q has 3 heads, which is no multiple of the 2 of k":         errorOf(ops.Attention(of(1, 3, 3, 4), of(1, 2, 3, 4), of(1, 2, 3, 4))),
		"ops.Attention: q has heads of size 257":                                   errorOf(ops.Attention(of(1, 1, 1, 257), of(1, 1, 1, 257), of(1, 1, 1, 257))),
		"ops.Attention: the mask has shape [2 2], which does not broadcast":        errorOf(ops.Attention(of(1, 2, 3, 4), of(1, 2, 3, 4), of(1, 2, 3, 4), ops.WithMask(of(2, 2)))),
		"ops.Attention: scale is NaN":                                              errorOf(ops.Attention(of(1, 2, 3, 4), of(1, 2, 3, 4), of(1, 2, 3, 4), ops.WithScale(nan))),
		"ops.ScaledSoftMax: WithScale applies only to Attention":                   errorOf(ops.ScaledSoftMax(of(2), 1, ops.WithScale(2))),
		"ops.RMSNorm: gain is float32 [2]; for x of shape [2 3], want float32 [3]": errorOf(ops.RMSNorm(of(2, 3), of(2), 0)),
		"ops.LayerNorm: epsilon is -1":                                             errorOf(ops.LayerNorm(of(2, 3), of(3), nil, -1)),
		"ops.LayerNorm: gain is nil":                                               errorOf(ops.LayerNorm(of(2, 3), nil, nil, 0)),
		"ops.SwiGLU: gate is float32 [2] and up is float32 [3]":                    errorOf(ops.SwiGLU(of(2), of(3))),
		"ops.Add: b is nil":                                                 errorOf(ops.Add(of(2), nil)),
		"ops.GELU: x is nil":                                                errorOf(ops.GELU(nil)),
		"ops.Rotary: x has shape [2 3]":                                     errorOf(ops.Rotary(of(2, 3), 1e4, 0)),
		"ops.Rotary: base is 0":                                             errorOf(ops.Rotary(of(2, 2), 0, 0)),
		"ops.Dropout: rate is 1":                                            errorOf(ops.Dropout(of(2), 1, nil)),
		"ops.Dropout: seed is float32 [2]":                                  errorOf(ops.Dropout(of(2), 0.5, of(2))),
		"ops.SplitHeads: x has shape [1 2 3]; for 2 heads":                  errorOf(ops.SplitHeads(of(1, 2, 3), 2)),
		"ops.MergeHeads: x has shape [2]":                                   errorOf(ops.MergeHeads(of(2))),
		"ops.NewMachine: the graph is nil":                                  errorOf(ops.NewMachine(nil)),
		"nn.NewSelfAttention: its Width, Heads and KeyHeads are 8, 3 and 3": errorOf(nn.NewSelfAttention(params, "a", nn.AttentionConfig{Width: 8, Heads: 3})),
		"nn.NewSwiGLU: s.gate.weight cannot have shape [0 2]":               errorOf(nn.NewSwiGLU(params, "s", 2, 0)),
		"nn.LayerNorm: a parameter is not a vector":                         errorOf(new(nn.LayerNorm).Forward(of(2))),
		"nn.Linear: its Weight is not a matrix":                             errorOf(new(nn.SelfAttention).Forward(of(2))),
	} {
		require.ErrorContains(t, err, message)
	}
}
