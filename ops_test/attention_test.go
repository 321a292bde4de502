package ops_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

type attentionCase struct {
	dt                                         tensor.Dtype
	batch, heads, keyHeads, queries, keys, dim int
	scale                                      float64 // 0 for the default
	causal                                     string
	hideShape, addShape                        []int
	q, k, v, upstream, hide, add               []float64
}

func (c attentionCase) String() string {
	return fmt.Sprint(c.dt, []int{c.batch, c.heads, c.keyHeads, c.queries, c.keys, c.dim}, c.scale, " ", c.causal, c.hideShape, c.addShape)
}

func (c attentionCase) drawn(seed int) attentionCase {
	r := seeded(seed)
	draw := func(n int) []float64 { return rounded(c.dt, normals(r, n, 1)) }
	nq, nk := c.batch*c.heads*c.queries*c.dim, c.batch*c.keyHeads*c.keys*c.dim
	c.q, c.k, c.v, c.upstream = draw(nq), draw(nk), draw(nk), draw(nq)
	c.hide, c.add = draw(kernel.Product(c.hideShape)), draw(kernel.Product(c.addShape))
	return c
}

func broadcastAt(shape []int, at ...int) (i int) {
	for axis, size := range shape {
		i = i*size + at[axis]%size
	}
	return i
}

func dotOf(a, b []float64) (sum float64) {
	for i, v := range a {
		sum += v * b[i]
	}
	return sum
}

func addScaledTo(sum, v []float64, factor float64) {
	for i := range sum {
		sum[i] += factor * v[i]
	}
}

// reference returns the output, and the gradients of q, k and v.
func (c attentionCase) reference() (results [4][]float64) {
	scale := c.scale
	if scale == 0 {
		scale = 1 / math.Sqrt(float64(c.dim))
	}
	for i, like := range [][]float64{c.q, c.q, c.k, c.v} {
		results[i] = make([]float64, len(like))
	}
	for row := range len(c.q) / c.dim {
		b, h, i := row/c.queries/c.heads, row/c.queries%c.heads, row%c.queries
		own := func(t []float64) []float64 { return t[row*c.dim:][:c.dim] }
		key := func(t []float64, j int) []float64 {
			return t[((b*c.keyHeads+h/(c.heads/c.keyHeads))*c.keys+j)*c.dim:][:c.dim]
		}
		last := map[string]int{"": c.keys, "top left": i, "bottom right": i + c.keys - c.queries}[c.causal]
		p, top, sum := repeated(-inf, c.keys), -inf, 0.0
		for j := range min(last+1, c.keys) {
			if c.hideShape == nil || c.hide[broadcastAt(c.hideShape, b, h, i, j)] <= 0 {
				p[j] = scale * dotOf(own(c.q), key(c.k, j))
				if c.addShape != nil {
					p[j] += c.add[broadcastAt(c.addShape, b, h, i, j)]
				}
				top = max(top, p[j])
			}
		}
		for j := 0; j < c.keys && top > -inf; j++ {
			p[j] = math.Exp(p[j] - top)
			sum += p[j]
		}
		for j := 0; j < c.keys && top > -inf; j++ {
			if p[j] != 0 {
				addScaledTo(own(results[0]), key(c.v, j), p[j]/sum)
			}
		}
		for j, delta := 0, dotOf(own(c.upstream), own(results[0])); j < c.keys && top > -inf; j++ {
			dScore := scale * p[j] / sum * (dotOf(own(c.upstream), key(c.v, j)) - delta)
			if p[j] > 0 {
				addScaledTo(own(results[1]), key(c.k, j), dScore)
				addScaledTo(key(results[2], j), own(c.q), dScore)
				addScaledTo(key(results[3], j), own(c.upstream), p[j]/sum)
			}
		}
	}
	return results
}

func (c attentionCase) trial() trial {
	return trial{wrt: 3, upstream: [][]float64{c.upstream}, inputs: []gorgonia.Value{
		valueOf(c.dt, c.q, c.batch, c.heads, c.queries, c.dim),
		valueOf(c.dt, c.k, c.batch, c.keyHeads, c.keys, c.dim), valueOf(c.dt, c.v, c.batch, c.keyHeads, c.keys, c.dim),
	}, build: func(in []*node) []*node {
		opts := map[string][]ops.MaskOption{"top left": {ops.WithCausal()}, "bottom right": {ops.WithCausalBottomRight()}}[c.causal]
		if c.scale != 0 {
			opts = append(opts, ops.WithScale(c.scale))
		}
		if c.hideShape != nil {
			opts = append(opts, ops.WithMask(leaf(in[0].Graph(), "hide", valueOf(tensor.Float32, c.hide, c.hideShape...))))
		}
		if c.addShape != nil {
			opts = append(opts, ops.WithAdditiveMask(leaf(in[0].Graph(), "add", valueOf(value.Compute(c.dt), c.add, c.addShape...))))
		}
		return []*node{must(ops.Attention(in[0], in[1], in[2], opts...))}
	}}
}

// requireNear holds a result of sums to 1e-5 of its largest magnitude in float32, and to two units in the last
// place of that in half types. A result that is small only because its terms cancel is held to the terms' size, least.
func requireNear(t *testing.T, what string, dt tensor.Dtype, got, want []float64, least float64) {
	t.Helper()
	top := max(largest(want), least)
	allowed := map[tensor.Dtype]float64{tensor.Float64: 1e-13 * top, tensor.Float32: 1e-5 * top, half.Float16: 2 * ulp(dt, top), half.BFloat16: 2 * ulp(dt, top)}[dt]
	requireWithin(t, what, got, want, func(int) float64 { return allowed })
}

func (c attentionCase) check(t *testing.T, b backend) {
	t.Helper()
	if isHalf(c.dt) && b.lisp {
		return
	}
	o := c.trial().run(t, b)
	for i, want := range c.reference() {
		got := append(o.outputs, o.grads...)[i]
		requireNear(t, fmt.Sprint([]string{"out", "dq", "dk", "dv"}[i], " of ", c), c.dt, floats(got), want, truth(c.keys < 4 || c.queries < 4))
	}
}

// onEachGeneration also runs the kernels of older GPUs.
func onEachGeneration(t *testing.T, backends []backend, test func(t *testing.T, b backend)) {
	onEach(t, backends, func(t *testing.T, b backend) {
		test(t, b)
		if b.name == onGPUUnpooled.name {
			t.Run("sm80", func(t *testing.T) {
				defer get(internalGPU()).Pretend(8)()
				test(t, b)
			})
		}
	})
}

func TestAttentionAgainstTheReference(t *testing.T) {
	onEachGeneration(t, allBackends(), func(t *testing.T, b backend) {
		lengths, dims, cases := []int{1, 2, 7, 49, 64, 65}, []int{1, 3, 8, 20, 32, 64, 72}, seeds(b, 24)
		if b.name == onGPUUnpooled.name {
			lengths, dims, cases = append(lengths, 128, 200, 333), append(dims, 128, 130, 256), 160
		}
		for seed := range cases {
			r := seeded(seed)
			pick := func(from ...int) int { return from[r.IntN(len(from))] }
			c := attentionCase{
				dt: allTypes[seed%4], batch: pick(1, 2), keyHeads: pick(1, 2, 3), queries: pick(lengths...), keys: pick(lengths...), dim: pick(dims...),
				causal: []string{"", "top left", "bottom right"}[seed%3], scale: []float64{0, 0, 0, 0.05, -0.1}[seed%5],
			}
			c.heads = c.keyHeads * pick(1, 1, 2, 3)
			for _, shape := range []*[]int{&c.hideShape, &c.addShape} {
				if r.IntN(4) == 0 {
					*shape = []int{pick(1, c.batch), pick(1, c.heads), pick(1, c.queries), pick(1, c.keys, c.keys)}
				}
			}
			c.drawn(seed).check(t, b)
		}
	})
}

func TestAttentionOverManyTilesAndWideHeads(t *testing.T) {
	heavy(t)
	onEachGeneration(t, kernelBackends()[1:], func(t *testing.T, b backend) {
		cases := []attentionCase{
			{batch: 1, heads: 2, keyHeads: 1, queries: 530, keys: 530, dim: 16, causal: "top left"},
			{batch: 1, heads: 1, keyHeads: 1, queries: 50, keys: 600, dim: 256, causal: "bottom right"},
			{batch: 2, heads: 1, keyHeads: 1, queries: 100, keys: 515, dim: 9, hideShape: []int{2, 1, 100, 515}, addShape: []int{1, 1, 1, 515}},
		}
		if b.isa == nil {
			for _, dim := range []int{64, 128, 200} {
				cases = append(cases,
					attentionCase{batch: 1, heads: 2, keyHeads: 1, queries: 700, keys: 900, dim: dim, causal: "bottom right"},
					attentionCase{batch: 11, heads: 1, keyHeads: 1, queries: 130, keys: 70, dim: dim})
			}
		}
		for i, c := range cases {
			for _, c.dt = range allTypes {
				c.drawn(i).check(t, b)
			}
		}
	})
}

func TestAttentionIgnoresWhatIsHidden(t *testing.T) {
	onEachGeneration(t, kernelBackends(), func(t *testing.T, b backend) {
		for _, dt := range allTypes {
			// No query sees the last keys, nor the masked ones, and query 3 sees nothing.
			c := attentionCase{dt: dt, batch: 1, heads: 2, keyHeads: 1, queries: 20, keys: 30, dim: 8, causal: "top left"}.drawn(1)
			c.k[25*8], c.k[26*8+1], c.k[29*8+7] = nan, inf, -inf
			c.check(t, b)
			c.hideShape, c.hide = []int{1, 1, 20, 30}, make([]float64, 20*30)
			for i := range c.hide {
				c.hide[i] = truth(i%30 == 2 || i/30 == 3)
			}
			c.k[2*8] = nan
			c.check(t, b)
			o := c.trial().run(t, b)
			require.Equal(t, repeated(0, 24), slices.Concat(floats(o.outputs[0])[3*8:4*8], floats(o.grads[0])[3*8:4*8], floats(o.grads[1])[2*8:3*8]))

			// A row that is all the usual finite mask keeps its weights, and their gradient.
			c = attentionCase{dt: dt, batch: 1, heads: 1, keyHeads: 1, queries: 5, keys: 70, dim: 8, addShape: []int{1, 1, 5, 1}}.drawn(2)
			clear(c.q[:16])
			c.add[0], c.add[1], c.add[2] = -1e9, -math.MaxFloat32, -inf
			c.check(t, b)
			c.v[3*8], c.hideShape, c.hide = nan, []int{1, 1, 1, 70}, make([]float64, 70)
			c.hide[3] = 1 // on a GPU, the two passes then take different kernels
			c.check(t, b)
		}
	})
}

func TestAttentionKeepsNaNToItsRowAndTakesLargeScores(t *testing.T) {
	onEachGeneration(t, kernelBackends(), func(t *testing.T, b backend) {
		for _, dt := range allTypes {
			c := attentionCase{dt: dt, batch: 1, heads: 1, keyHeads: 1, queries: 4, keys: 300, dim: 8, scale: 1}.drawn(3)
			clear(c.q)
			c.q[0], c.q[8], c.q[16], c.k[290*8], c.k[5*8] = nan, 200, -200, 50, -50
			got := floats(c.trial().run(t, b).outputs[0])
			requireNear(t, fmt.Sprint(c), dt, got[:24], slices.Concat(repeated(nan, 8), c.v[290*8:][:8], c.v[5*8:][:8]), 0)
		}
	})
}

func TestAttentionGivesEachGradientAlone(t *testing.T) {
	onEach(t, append(fastest(), planned), func(t *testing.T, b backend) {
		for _, dt := range []tensor.Dtype{tensor.Float32, half.BFloat16} {
			c := attentionCase{dt: dt, batch: 1, heads: 2, keyHeads: 1, queries: 9, keys: 70, dim: 12}.drawn(4)
			for i, want := range c.reference() {
				if i == 0 {
					continue
				}
				alone := c.trial()
				build := alone.build
				alone.wrt, alone.inputs[0], alone.inputs[i-1] = 1, alone.inputs[i-1], alone.inputs[0]
				alone.build = func(in []*node) []*node {
					in = slices.Clone(in)
					in[0], in[i-1] = in[i-1], in[0]
					return build(in)
				}
				requireNear(t, fmt.Sprint("gradient ", i), dt, floats(alone.run(t, b).grads[0]), want, 0)
			}
		}
	})
}

func TestAttentionAgainstTheNativeGraph(t *testing.T) {
	r, causal := seeded(5), make([]float64, 2*3*5*6)
	for i := range causal {
		causal[i] = -1e30 * truth(i%6 > i/6%5)
	}
	onEach(t, []backend{plainTape, planned, onGPU}, func(t *testing.T, b backend) {
		for _, dt := range floatTypes {
			checkGradient(t, b,
				func(in ...*node) (*node, error) { return ops.Attention(in[0], in[1], in[2], ops.WithCausal()) },
				func(in ...*node) (*node, error) {
					return native.Attention(in[0], in[1], in[2], 0.5, leaf(in[0].Graph(), "mask", valueOf(tensor.Float64, causal, 2, 3, 5, 6)))
				},
				varied(randomValue(r, dt, 1, 2, 3, 5, 4)), varied(randomValue(r, dt, 1, 2, 3, 6, 4)), varied(randomValue(r, dt, 1, 2, 3, 6, 4)))
		}
		// Of one tensor on itself, and with a native op that overwrites the output.
		checkGradient(t, b, func(in ...*node) (*node, error) {
			return gorgonia.Neg(must(gorgonia.Reshape(must(ops.Attention(in[0], in[0], in[0])), tensor.Shape{6, 4})))
		}, nil, varied(randomValue(r, tensor.Float64, 1, 1, 2, 3, 4)))
	})
}

func TestAttentionsMemoryIsLinearInTheSequence(t *testing.T) {
	bytes := func(seq int) int {
		x := zeros(1, 1, seq, 8)
		get(gorgonia.Grad(must(gorgonia.Sum(must(ops.Attention(x, x, x)))), x))
		vm := get(ops.NewMachine(x.Graph()))
		return vm.(interface{ Bytes() int }).Bytes()
	}
	require.LessOrEqual(t, bytes(10240), 10*bytes(1024))
}
