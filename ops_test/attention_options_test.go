package ops_test

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/ops"
)

// optionCase is attention under any options, with any shapes of k and v.
type optionCase struct {
	scoreOptions
	keyBatch, keyHeads, dim, valueDim int
	q, k, v, upstream                 []float64
	dLSE                              []float64 // nil to leave out that result
}

func (c optionCase) String() string {
	return fmt.Sprint(c.scoreOptions, " keys=", []int{c.keyBatch, c.keyHeads, c.dim, c.valueDim}, " lse=", c.dLSE != nil)
}

func (c optionCase) rows() int { return c.batch * c.heads * c.queries }

// keyAt numbers the key that a row sees in column j.
func (c optionCase) keyAt(row, j int) int {
	b, h, _ := c.place(row)
	return (b%c.keyBatch*c.keyHeads+h/(c.heads/c.keyHeads))*c.keys + j
}

// filledFinitely draws the tensors.
func (c optionCase) filledFinitely(r *rand.Rand, lse bool) optionCase {
	draw := func(n int) []float64 { return rounded(c.dt, normals(r, n, 1)) }
	keys := c.keyBatch * c.keyHeads * c.keys
	c.q, c.upstream, c.k, c.v = draw(c.rows()*c.dim), draw(c.rows()*c.valueDim), draw(keys*c.dim), draw(keys*c.valueDim)
	if lse {
		c.dLSE = draw(c.rows())
	}
	return c
}

// filled also puts NaN and Inf in each key that no query sees.
func (c optionCase) filled(r *rand.Rand, lse bool) optionCase {
	c = c.filledFinitely(r, lse)
	seen := make([]bool, c.keyBatch*c.keyHeads*c.keys)
	for row := range c.rows() {
		for j := range c.keys {
			seen[c.keyAt(row, j)] = seen[c.keyAt(row, j)] || c.sees(row, j)
		}
	}
	for key, isSeen := range seen {
		if !isSeen {
			c.k[key*c.dim+r.IntN(c.dim)], c.v[key*c.valueDim+r.IntN(c.valueDim)] = pickFrom(r, nan, inf), pickFrom(r, nan, -inf)
		}
	}
	return c
}

func drawOptionCase(r *rand.Rand, dt tensor.Dtype, lengths ...int) optionCase {
	c := optionCase{scoreOptions: drawOptions(r, dt, lengths...), dim: pickFrom(r, 1, 8, 20)}
	c.keyBatch, c.keyHeads, c.valueDim = pickFrom(r, 1, c.batch, c.batch), pickFrom(r, 1, min(2, c.heads), c.heads), pickFrom(r, c.dim, c.dim, 3, 70)
	return c.filled(r, r.IntN(3) == 0)
}

// reference gives the results, and then the gradients.
func (c optionCase) reference() []expected {
	out, lse := newExpected("out", len(c.upstream)), newExpected("lse", c.rows())
	dq, dk, dv := newExpected("dq", len(c.q)), newExpected("dk", len(c.k)), newExpected("dv", len(c.v))
	factors, grads := c.dropoutFactors(), c.newParameterGrads()
	for row := range c.rows() {
		query, upstream := c.q[row*c.dim:][:c.dim], c.upstream[row*c.valueDim:][:c.valueDim]
		s := c.softMax(row, func(j int) float64 { return dotOf(query, c.k[c.keyAt(row, j)*c.dim:]) })
		lse.values[row], lse.terms[row] = s.lse, 1
		dp, dLSE := make([]float64, len(s.keys)), 0.0
		for n, j := range s.keys {
			at, factor := c.keyAt(row, j)*c.valueDim, factors[row*c.keys+j]
			dp[n] = factor * dotOf(upstream, c.v[at:])
			for d, u := range upstream {
				out.add(row*c.valueDim+d, factor*s.p[n]*c.v[at+d], 0)
				dv.add(at+d, factor*s.p[n]*u, 0)
			}
		}
		if c.dLSE != nil {
			dLSE = c.dLSE[row]
		}
		grads.backward(row, s, dp, dLSE, func(n int, plus, minus float64) {
			at := c.keyAt(row, s.keys[n]) * c.dim
			for d, q := range query {
				dq.add(row*c.dim+d, plus*c.k[at+d], minus*c.k[at+d])
				dk.add(at+d, plus*q, minus*q)
			}
		})
	}
	results := []expected{out}
	if c.dLSE != nil {
		results = append(results, lse)
	}
	return slices.Concat(results, []expected{dq, dk, dv}, grads.list())
}

func (c optionCase) trial() trial {
	inputs := append([]gorgonia.Value{
		valueOf(c.dt, c.q, c.batch, c.heads, c.queries, c.dim),
		valueOf(c.dt, c.k, c.keyBatch, c.keyHeads, c.keys, c.dim), valueOf(c.dt, c.v, c.keyBatch, c.keyHeads, c.keys, c.valueDim),
	}, c.parameters()...)
	run := trial{inputs: inputs, wrt: len(inputs), upstream: [][]float64{c.upstream}}
	if c.dLSE != nil {
		run.upstream = append(run.upstream, c.dLSE)
	}
	run.build = func(in []*node) []*node {
		opts := append(c.options(in[0].Graph(), in[3:]), ops.WithScale(c.scale))
		if c.dLSE == nil {
			return []*node{must(ops.Attention(in[0], in[1], in[2], opts...))}
		}
		out, lse, err := ops.AttentionWithLSE(in[0], in[1], in[2], opts...)
		return []*node{must(out, err), lse}
	}
	return run
}

func (c optionCase) check(t *testing.T, b backend) {
	t.Helper()
	if isHalf(c.dt) && b.lisp {
		return
	}
	o := c.trial().run(t, b)
	for i, want := range c.reference() {
		dt := c.dt
		if want.name == "lse" {
			dt = value.Compute(dt)
		}
		want.require(t, c, dt, slices.Concat(o.outputs, o.grads)[i])
	}
}

func TestAttentionTakesEveryOption(t *testing.T) {
	onEachGeneration(t, allBackends(), func(t *testing.T, b backend) {
		for seed := range seeds(b, 48) {
			drawOptionCase(seeded(seed), allTypes[seed%4], 1, 2, 7, 17, 50).check(t, b)
		}
	})
}

// longOptionCases span several blocks of keys.
func longOptionCases() (cases []optionCase) {
	r := seeded(2)
	for i, o := range []scoreOptions{
		{queries: 700, keys: 700, ids: packedIDs(r, 2*700, 200), causal: topLeft},
		{queries: 600, keys: 600, ids: packedIDs(r, 2*600, 300), limit: 2, rate: 0.25, sinks: []float64{1, 4}},
		{queries: 330, keys: 801, window: []int{280, -1}, causal: bottomRight, rate: 0.5, biasShape: []int{1, 1, 1, 801}},
		{queries: 640, keys: 530, window: []int{70, 33}, biasShape: []int{1, 2, 640, 530}, hideShape: []int{2, 1, 1, 530}},
	} {
		o.dt, o.batch, o.heads, o.scale = allTypes[i], 2, 2, 0.5
		if o.biasShape != nil {
			o.bias = rounded(o.dt, normals(r, kernel.Product(o.biasShape), 1))
		}
		if o.hideShape != nil {
			o.hide = normals(r, kernel.Product(o.hideShape), 1)
		}
		cases = append(cases, optionCase{scoreOptions: o, keyBatch: 1 + i/2, keyHeads: 1 + i%2, dim: 4, valueDim: 3}.filled(r, i == 1))
	}
	return cases
}

func TestAttentionSkipsTiles(t *testing.T) {
	heavy(t)
	cases := longOptionCases()
	onEachGeneration(t, kernelBackends()[1:], func(t *testing.T, b backend) {
		for _, c := range cases {
			c.check(t, b)
		}
	})
}

// The fastest kernels of a GPU take half types in tiles of 64 and 128 rows.
func TestAttentionWithinBoundsAtTheEdgesOfTiles(t *testing.T) {
	onEachGeneration(t, []backend{onGPUUnpooled}, func(t *testing.T, b backend) {
		for seed := range 60 {
			r := seeded(seed)
			o := drawOptions(r, halfTypes[seed%2], 1, 63, 64, 65, 127, 129, 256, 390)
			o.scale, o.limit, o.rate, o.hide, o.add, o.bias = 0.25, 0, 0, nil, nil, nil
			c := optionCase{scoreOptions: o, keyBatch: pickFrom(r, 1, o.batch, o.batch, o.batch), keyHeads: pickFrom(r, 1, o.heads), dim: pickFrom(r, 8, 20, 64, 72, 128)}
			c.valueDim = pickFrom(r, c.dim, c.dim, 16, 128)
			if seed%3 == 0 {
				c.filled(r, seed%2 == 0).check(t, b)
			} else {
				c.filledFinitely(r, false).check(t, b) // garbage would send the forward pass to other kernels
			}
		}
	})
}

// withOptions leaves only some of the options that go score by score, for each set of which a GPU may have kernels of their own.
func (o scoreOptions) withOptions(r *rand.Rand, set int) scoreOptions {
	mask := func(present bool) (shape []int, values []float64) {
		if !present {
			return nil, nil
		}
		shape = []int{pickFrom(r, 1, o.batch), pickFrom(r, 1, o.heads), pickFrom(r, 1, o.queries, o.queries), pickFrom(r, 1, o.keys, o.keys, o.keys)}
		return shape, rounded(o.dt, normals(r, kernel.Product(shape), 1))
	}
	o.hideShape, o.hide = mask(set&1 != 0)
	o.addShape, o.add = mask(set&2 != 0)
	o.biasShape, o.bias = mask(set&4 != 0)
	o.limit, o.rate = truth(set&8 != 0)*pickFrom(r, 2.0, 10, 50), truth(set&16 != 0)*pickFrom(r, 0.25, 0.2)
	return o
}

func TestAttentionsOptionsAtTheEdgesOfTiles(t *testing.T) {
	onEachGeneration(t, []backend{onGPUUnpooled}, func(t *testing.T, b backend) {
		for seed := range 96 {
			r := seeded(seed)
			o := drawOptions(r, append(halfTypes[:2:2], tensor.Float32)[seed%3], 1, 63, 64, 127, 129, 256, 390).withOptions(r, seed%32)
			o.scale = 0.25
			c := optionCase{scoreOptions: o, keyBatch: pickFrom(r, 1, o.batch, o.batch, o.batch), keyHeads: pickFrom(r, 1, o.heads), dim: pickFrom(r, 8, 64, 72)}
			c.valueDim = pickFrom(r, c.dim, c.dim, 16)
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				if seed%5 == 0 {
					c.filled(r, seed%2 == 0).check(t, b)
				} else {
					c.filledFinitely(r, seed%5 == 1).check(t, b)
				}
			})
		}
	})
}

// inBlocks sets two thirds of a mask's blocks of 128×128 to one of two values.
func inBlocks(r *rand.Rand, values []float64, shape []int, first, second float64) {
	const side = 128
	queries, keys, kinds := shape[2], shape[3], map[[3]int]int{}
	for i := range values {
		block := [3]int{i / keys / queries, i / keys % queries / side, i % keys / side}
		if _, ok := kinds[block]; !ok {
			kinds[block] = r.IntN(3)
		}
		values[i] = []float64{first, second, values[i]}[kinds[block]]
	}
}

// A GPU skips the tiles that a mask hides, and does not read it where it has no effect.
func TestAttentionUnderMasksOfWholeTiles(t *testing.T) {
	onEach(t, []backend{onGPUUnpooled}, func(t *testing.T, b backend) {
		for seed := range 24 {
			r := seeded(seed)
			o := drawOptions(r, halfTypes[seed%2], 300, 640, 901)
			o.heads, o.scale, o.sinks = 2, 0.25, nil
			o = o.withOptions(r, []int{1, 3, 9, 17, 5, 27}[seed/2%6])
			inBlocks(r, o.hide, o.hideShape, 1, 0)
			if o.add != nil {
				inBlocks(r, o.add, o.addShape, -inf, 0)
			}
			c := optionCase{scoreOptions: o, keyBatch: o.batch, keyHeads: pickFrom(r, 1, 2), dim: 8, valueDim: 8 + seed/12*64}
			t.Run(fmt.Sprint(seed), func(t *testing.T) { c.filledFinitely(r, false).check(t, b) })
		}
	})
}

func TestAMaskChangesFromRunToRun(t *testing.T) {
	const keys = 384
	onEach(t, []backend{planned, onGPU}, func(t *testing.T, b backend) {
		g, values := gorgonia.NewGraph(), make([]float64, keys)
		for j := range values {
			values[j] = float64(j / 128)
		}
		hide := leaf(g, "hide", valueOf(tensor.Float32, nil, keys))
		x, v := leaf(g, "x", valueOf(halfTypes[0], nil, 1, 1, keys, 1)), leaf(g, "v", valueOf(halfTypes[0], values, 1, 1, keys, 1))
		out := must(ops.Attention(x, x, v, ops.WithMask(hide)))
		vm := b.start(t, g, nil)
		defer func() { require.NoError(t, vm.Close()) }()
		for _, visible := range []int{0, 2, 1, 2, 0} {
			hidden := repeated(1, keys)
			clear(hidden[visible*128:][:128])
			vm.Reset()
			require.NoError(t, gorgonia.Let(hide, valueOf(tensor.Float32, hidden, keys)))
			require.NoError(t, vm.RunAll())
			require.Equal(t, repeated(float64(visible), keys), floats(out.Value()))
		}
	})
}

// Tensor cores round their sums towards 0, which would show in a long sum of positive terms.
func TestAttentionInFloat32DoesNotDrift(t *testing.T) {
	onEach(t, fastest(), func(t *testing.T, b backend) {
		for _, sizes := range [][2]int{{3, 40000}, {40000, 3}} {
			c := attentionCase{dt: tensor.Float32, batch: 1, heads: 1, keyHeads: 1, queries: sizes[0], keys: sizes[1], dim: 8}.drawn(1)
			for _, values := range [][]float64{c.v, c.upstream} {
				for i, x := range values {
					values[i] = max(x, -x)
				}
			}
			o, want := c.trial().run(t, b), c.reference()
			requireNear(t, fmt.Sprint("out of ", c), c.dt, floats(o.outputs[0]), want[0], 0)
			requireNear(t, fmt.Sprint("dv of ", c), c.dt, floats(o.grads[2]), want[3], 0)
		}
	})
}

// There are more tiles than a GPU has multiprocessors, and many blocks of keys add to each query's gradient.
func TestAttentionRepeatsItsBitsOnAGPU(t *testing.T) {
	onEach(t, []backend{onGPU}, func(t *testing.T, b backend) {
		for i, dim := range []int{64, 128, 128, 64} {
			r := seeded(i)
			o := scoreOptions{dt: halfTypes[i%2], batch: 2, heads: 12, queries: 1500, keys: 1500, scale: 0.125, causal: topLeft, ids: packedIDs(r, 2*1500, 500)}
			if i >= 2 {
				o.ids, o.rate, o.hideShape, o.hide = nil, 0.25, []int{2, 1, 1500, 1500}, normals(r, 2*1500*1500, 1)
				inBlocks(r, o.hide, o.hideShape, 1, 0)
			}
			c := optionCase{scoreOptions: o, keyBatch: 2, keyHeads: 6 + i%2*6, dim: dim, valueDim: dim}.filledFinitely(r, false)
			first, second, onHost := c.trial().run(t, b), c.trial().run(t, b), c.trial().run(t, planned)
			for j, v := range slices.Concat(first.outputs, first.grads) {
				require.True(t, slices.Equal(floats(v), floats(slices.Concat(second.outputs, second.grads)[j])), "result %d of %v", j, c)
				requireNear(t, fmt.Sprint("result ", j, " of ", c), c.dt, floats(v), floats(slices.Concat(onHost.outputs, onHost.grads)[j]), 0)
			}
		}
	})
}

// A GPU holds the gradient of so many scores in two turns.
func TestABiasGetsItsGradientFromAFewHeadsAtATime(t *testing.T) {
	heavy(t)
	onEach(t, []backend{onGPUUnpooled}, func(t *testing.T, b backend) {
		r := seeded(1)
		o := scoreOptions{dt: halfTypes[0], batch: 3, heads: 2, queries: 3400, keys: 3400, scale: 0.5, window: []int{9, 3}, biasShape: []int{1, 2, 1, 3400}}
		o.bias = rounded(o.dt, normals(r, 2*3400, 1))
		for _, o.limit = range []float64{0, 2} { // a cap takes other kernels
			optionCase{scoreOptions: o, keyBatch: 3, keyHeads: 1, dim: 8, valueDim: 8}.filledFinitely(r, false).check(t, b)
		}
	})
}

// With so many heads, a GPU adds each entry of the batch straight to the gradient.
func TestABiasOfManyHeadsGetsItsGradient(t *testing.T) {
	onEach(t, []backend{onGPU}, func(t *testing.T, b backend) {
		r := seeded(1)
		o := scoreOptions{dt: halfTypes[1], batch: 3, heads: 72, queries: 21, keys: 131, scale: 0.5, causal: bottomRight, biasShape: []int{1, 72, 21, 131}}
		o.bias = rounded(o.dt, normals(r, kernel.Product(o.biasShape), 1))
		optionCase{scoreOptions: o, keyBatch: 3, keyHeads: 36, dim: 8, valueDim: 8}.filledFinitely(r, false).check(t, b)
	})
}

func TestAttentionsOptionsGiveTheSameBitsOnAnyThreads(t *testing.T) {
	heavy(t)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, c := range longOptionCases() {
		var first [][]float64
		for _, threads := range []int{1, 7} {
			runtime.GOMAXPROCS(threads)
			o := c.trial().run(t, planned)
			for i, v := range slices.Concat(o.outputs, o.grads) {
				if threads == 1 {
					first = append(first, floats(v))
				}
				require.True(t, slices.Equal(first[i], floats(v)), "result %d of %v", i, c)
			}
		}
	}
}

func TestGarbageInVReachesOnlyTheQueriesThatSeeIt(t *testing.T) {
	onEachGeneration(t, kernelBackends(), func(t *testing.T, b backend) {
		for _, dt := range allTypes {
			o := scoreOptions{dt: dt, batch: 1, heads: 1, queries: 12, keys: 12, scale: 0.5, window: []int{2, 0}}
			c := optionCase{scoreOptions: o, keyBatch: 1, keyHeads: 1, dim: 4, valueDim: 4}.filled(seeded(3), false)
			c.v[1*4+2], c.v[6*4] = nan, -inf
			want := c.reference()[0]
			require.Equal(t, -inf, want.values[8*4])
			want.require(t, c, dt, c.trial().run(t, b).outputs[0])
		}
	})
}

func TestNaNInOneDocumentSparesTheGradientsOfAnother(t *testing.T) {
	onEachGeneration(t, []backend{onGPUUnpooled}, func(t *testing.T, b backend) {
		for _, dt := range allTypes {
			o := scoreOptions{dt: dt, batch: 1, heads: 1, queries: 6, keys: 6, scale: 0.5, ids: []int{0, 0, 0, 1, 1, 1}}
			c := optionCase{scoreOptions: o, keyBatch: 1, keyHeads: 1, dim: 8, valueDim: 8}.filledFinitely(seeded(3), false)
			want := c.reference()[1:]
			c.k[4*8] = nan
			for i, got := range c.trial().run(t, b).grads {
				requireNear(t, fmt.Sprint(want[i].name, " of ", c), dt, floats(got)[:3*8], want[i].values[:3*8], 1)
			}
		}
	})
}

func TestExtremeSinks(t *testing.T) {
	onEach(t, fastest(), func(t *testing.T, b backend) {
		o := scoreOptions{dt: tensor.Float32, batch: 1, heads: 4, queries: 3, keys: 5, scale: 0.5, sinks: []float64{-inf, -1e30, 1e4, 60}}
		optionCase{scoreOptions: o, keyBatch: 1, keyHeads: 1, dim: 4, valueDim: 4}.filled(seeded(4), true).check(t, b)
		o.checkSoftMax(t, b, seeded(4), false)
	})
}

func TestDocumentsChangeFromRunToRun(t *testing.T) {
	onEach(t, []backend{plainTape, planned, simulated, onGPU}, func(t *testing.T, b backend) {
		g := gorgonia.NewGraph()
		ids := leaf(g, "ids", labelsOf([]int32{0, 0, 0, 0}, 4))
		x := leaf(g, "x", valueOf(tensor.Float32, nil, 1, 1, 4, 1))
		v := leaf(g, "v", valueOf(tensor.Float32, []float64{1, 3, 8, 12}, 1, 1, 4, 1))
		out := must(ops.Attention(x, x, v, ops.WithDocuments(ids)))
		vm := b.start(t, g, nil)
		defer func() { require.NoError(t, vm.Close()) }()
		run := func(documents ...int32) error {
			vm.Reset()
			require.NoError(t, gorgonia.Let(ids, labelsOf(documents, 4)))
			return vm.RunAll()
		}
		require.NoError(t, run(5, 5, 2, 2))
		require.Equal(t, []float64{2, 2, 10, 10}, floats(out.Value()))
		require.ErrorContains(t, run(5, 2, 2, 5), "ops.WithDocuments: id 5 comes back at position 3 of row 0")
		require.NoError(t, run(7, 7, 7, 7))
		require.Equal(t, []float64{6, 6, 6, 6}, floats(out.Value()))
	})
}

func TestEachDropoutOfAGraphDrawsAfresh(t *testing.T) {
	g := gorgonia.NewGraph()
	identity := make([]float64, 64)
	for i := range 8 {
		identity[9*i] = 1
	}
	x, v := leaf(g, "x", valueOf(tensor.Float32, nil, 1, 1, 8, 8)), leaf(g, "v", valueOf(tensor.Float32, identity, 1, 1, 8, 8))
	drop := ops.WithDropout(0.5, dropoutSeed(g))
	all := []*node{must(ops.Attention(x, x, v, drop)), must(ops.ScaledSoftMax(x, 1, drop)), must(ops.Attention(x, x, v, drop))}
	require.NoError(t, get(ops.NewMachine(g)).RunAll())
	for i, y := range all {
		require.NotEqual(t, floats(y.Value()), floats(all[(i+1)%3].Value()))
	}
}

func TestAttentionsOptionsAgainstTheNativeGraph(t *testing.T) {
	r := seeded(5)
	o := scoreOptions{dt: tensor.Float64, batch: 2, heads: 3, queries: 6, keys: 6, window: []int{2, 1}, ids: []int{0, 0, 0, 0, 1, 1, 4, 3, 3, 3, 3, 3}}
	dense := make([]float64, kernel.Product(o.shape()))
	for i := range dense {
		dense[i] = -1e30 * truth(!o.sees(i/6, i%6))
	}
	draw := func(shape ...int) gorgonia.Value { return randomValue(r, tensor.Float64, 1, shape...) }
	onEach(t, []backend{plainTape, planned, onGPU}, func(t *testing.T, b backend) {
		checkGradient(t, b,
			func(in ...*node) (*node, error) {
				return ops.Attention(in[0], in[1], in[2], append(o.options(in[0].Graph(), nil), ops.WithScoreBias(in[3]))...)
			},
			func(in ...*node) (*node, error) {
				mask := must(gorgonia.Add(in[3], leaf(in[0].Graph(), "mask", valueOf(tensor.Float64, dense, o.shape()...))))
				return native.Attention(in[0], in[1], in[2], 0.5, mask)
			},
			allVaried([]gorgonia.Value{draw(2, 3, 6, 4), draw(2, 3, 6, 4), draw(2, 3, 6, 4), draw(2, 3, 6, 6)})...)

		// Finite differences alone, of all the options at once, through both results.
		all := o
		all.limit, all.rate, all.bias, all.sinks = 1.5, 0.25, []float64{}, []float64{}
		checkGradient(t, b, func(in ...*node) (*node, error) {
			out, lse, err := ops.AttentionWithLSE(in[0], in[1], in[2], all.options(in[0].Graph(), in[3:])...)
			if err != nil {
				return nil, err
			}
			return ops.Mul(must(gorgonia.Tanh(out)), must(ops.Reshape(lse, []int{2, 3, 6, 1})))
		}, nil, allVaried([]gorgonia.Value{draw(2, 3, 6, 4), draw(1, 1, 6, 4), draw(1, 1, 6, 2), draw(3, 1, 6), draw(3)})...)
	})
}

// Only a learnt bias can tell the model to copy the value two places back.
func TestAPositionBiasIsLearnt(t *testing.T) {
	const seq = 8
	g, r := gorgonia.NewGraph(), seeded(6)
	values := normals(r, 16*seq, 1)
	targets := make([]float64, len(values))
	for i := range targets {
		if i%seq >= 2 {
			targets[i] = values[i-2]
		}
	}
	x, v := leaf(g, "x", valueOf(tensor.Float32, nil, 16, 1, seq, 1)), leaf(g, "v", valueOf(tensor.Float32, values, 16, 1, seq, 1))
	bias, sinks := leaf(g, "bias", valueOf(tensor.Float32, nil, seq, seq)), leaf(g, "sinks", valueOf(tensor.Float32, nil, 1))
	out := must(ops.Attention(x, x, v, ops.WithWindow(3, 0), ops.WithScoreBias(bias), ops.WithSinks(sinks)))
	loss := must(gorgonia.Mean(must(gorgonia.Square(must(gorgonia.Sub(out, leaf(g, "targets", valueOf(tensor.Float32, targets, 16, 1, seq, 1))))))))
	get(gorgonia.Grad(loss, bias, sinks))
	vm, solver := get(ops.NewMachine(g)), gorgonia.NewAdamSolver(gorgonia.WithLearnRate(0.2))
	for range 100 {
		require.NoError(t, vm.RunAll())
		require.NoError(t, solver.Step(gorgonia.NodesToValueGrads(gorgonia.Nodes{bias, sinks})))
		vm.Reset()
	}
	require.Less(t, floats(loss.Value())[0], 0.01)
}
