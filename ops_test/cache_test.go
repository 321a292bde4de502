package ops_test

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// pagedCase is some sequences, to be put through a cache.
type pagedCase struct {
	dt, stored           tensor.Dtype
	heads, keyHeads, dim int
	window               int
	scale, limit         float64
	sinks                []float64
	lengths              []int
	q, k, v              [][][]float64 // by sequence and position, with the heads side by side
}

type pagedToken struct{ sequence, position int }

func drawPagedCase(r *rand.Rand, dt tensor.Dtype, lengths ...int) pagedCase {
	d := dice{r, dt}
	c := pagedCase{dt: dt, stored: dt, keyHeads: 1 + d.IntN(2), dim: oneOf(d, 1, 5, 16, 24, 64, 80), lengths: lengths}
	c.heads, c.window, c.limit = c.keyHeads*oneOf(d, 1, 3, 7), oneOf(d, 0, 0, 1, 5, 64, 270), oneOf(d, 0, 0, 2.0)
	c.scale = oneOf(d, 1, 2.0) / math.Sqrt(float64(c.dim))
	if dt != tensor.Float64 {
		c.stored = oneOf(d, dt, dt, tensor.Float32, half.BFloat16)
	}
	if d.IntN(3) == 0 {
		c.sinks = rounded(dt, normals(r, c.heads, 1))
	}
	c.drawTokens(r)
	return c
}

func (c *pagedCase) drawTokens(r *rand.Rand) {
	draw := func(heads int) (sequences [][][]float64) {
		for _, length := range c.lengths {
			sequences = append(sequences, slices.Collect(slices.Chunk(rounded(c.dt, normals(r, length*heads*c.dim, 1)), heads*c.dim)))
		}
		return sequences
	}
	c.q, c.k, c.v = draw(c.heads), draw(c.keyHeads), draw(c.keyHeads)
}

func (c pagedCase) String() string {
	return fmt.Sprint(c.dt, " in ", c.stored, ", heads ", c.heads, c.keyHeads, c.dim, ", window ", c.window, ", cap ", c.limit, ", sinks ", c.sinks != nil)
}

// reference has a sequence's results, token by token.
func (c pagedCase) reference(sequence int) (out []float64) {
	keys, values := rounded(c.stored, slices.Concat(c.k[sequence]...)), rounded(c.stored, slices.Concat(c.v[sequence]...))
	for position, queries := range c.q[sequence] {
		for head := range c.heads {
			at := func(j int) int { return (j*c.keyHeads + head/(c.heads/c.keyHeads)) * c.dim }
			sum, total := make([]float64, c.dim), 0.0
			if c.sinks != nil {
				total = math.Exp(c.sinks[head])
			}
			for j := position; j >= 0 && (c.window == 0 || j > position-c.window); j-- {
				score := c.scale * dotOf(queries[head*c.dim:][:c.dim], keys[at(j):][:c.dim])
				if c.limit > 0 {
					score = c.limit * math.Tanh(score/c.limit)
				}
				total += math.Exp(score)
				addScaledTo(sum, values[at(j):][:c.dim], math.Exp(score))
			}
			out = append(out, mapped(sum, func(_ int, v float64) float64 { return v / total })...)
		}
	}
	return out
}

func (c pagedCase) pagesEach() int { return (slices.Max(c.lengths) + ops.PageSize - 1) / ops.PageSize }

func (c pagedCase) newCache() *ops.KVCache {
	return get(ops.NewKVCache(c.stored, len(c.lengths)*c.pagesEach(), c.keyHeads, c.dim))
}

// run stores the sequences in runs of some width, in a random order, with padding, and in random pages.
// It returns the results of each sequence.
func (c pagedCase) run(t *testing.T, b backend, r *rand.Rand, cache *ops.KVCache, width int) [][]float64 {
	t.Helper()
	g := gorgonia.NewGraph()
	heads := func(name string, n int) (input, split *node) {
		input = unbound(g, name, c.dt, 1, width, n*c.dim)
		return input, must(ops.SplitHeads(input, n))
	}
	qIn, q := heads("q", c.heads)
	kIn, k := heads("k", c.keyHeads)
	vIn, v := heads("v", c.keyHeads)
	at := ops.Places{
		Positions: unbound(g, "positions", tensor.Int, 1, width), Sequences: unbound(g, "sequences", tensor.Int, 1, width),
		Pages: leaf(g, "pages", labelsOf(r.Perm(len(c.lengths)*c.pagesEach()), len(c.lengths), c.pagesEach())),
	}
	opts := []ops.MaskOption{ops.WithScale(c.scale), ops.WithScoreCap(c.limit), ops.WithWindow(c.window-1, 0)}
	if c.sinks != nil {
		opts = append(opts, ops.WithSinks(leaf(g, "sinks", valueOf(c.dt, c.sinks, c.heads))))
	}
	out := must(ops.MergeHeads(must(ops.CachedAttention(q, k, v, cache, at, opts...))))
	vm := b.start(t, g, nil)
	defer func() { require.NoError(t, vm.Close()) }()

	results := make([][]float64, len(c.lengths))
	for tokens := range slices.Chunk(c.shuffled(r, width), width) {
		for input, from := range map[*node][][][]float64{qIn: c.q, kIn: c.k, vIn: c.v} {
			values := repeated(nan, input.Shape().TotalSize())
			for i, token := range tokens {
				if token.sequence >= 0 {
					copy(values[i*input.Shape()[2]:], from[token.sequence][token.position])
				}
			}
			require.NoError(t, gorgonia.Let(input, valueOf(c.dt, values, input.Shape()...)))
		}
		require.NoError(t, gorgonia.Let(at.Positions, labelsOf(mappedInts(width, func(i int) int { return tokens[i].position }), 1, width)))
		require.NoError(t, gorgonia.Let(at.Sequences, labelsOf(mappedInts(width, func(i int) int { return tokens[i].sequence }), 1, width)))
		vm.Reset()
		require.NoError(t, vm.RunAll())
		for i, row := range slices.Collect(slices.Chunk(floats(out.Value()), c.heads*c.dim)) {
			if sequence := tokens[i].sequence; sequence >= 0 {
				results[sequence] = append(results[sequence], row...)
			} else {
				require.Equal(t, repeated(0, len(row)), row, "padding")
			}
		}
	}
	return results
}

// shuffled interleaves pieces of the sequences and padding, up to a multiple of width.
func (c pagedCase) shuffled(r *rand.Rand, width int) (tokens []pagedToken) {
	padding, done := pagedToken{-1, -7}, make([]int, len(c.lengths))
	for !slices.Equal(done, c.lengths) {
		s := r.IntN(len(done))
		for n := oneOf(dice{Rand: r}, 1, 1, 1, 9, 100); n > 0 && done[s] < c.lengths[s]; n-- {
			tokens = append(tokens, pagedToken{s, done[s]})
			done[s]++
		}
		if r.IntN(8) == 0 {
			tokens = append(tokens, padding)
		}
	}
	for len(tokens)%width != 0 {
		tokens = append(tokens, padding)
	}
	return tokens
}

func TestCachedAttentionAgainstTheReference(t *testing.T) {
	onEach(t, append(kernelBackends(), planned), func(t *testing.T, b backend) {
		for seed := range 16 {
			r := seeded(seed)
			c := drawPagedCase(r, allTypes[seed%len(allTypes)], 1+r.IntN(70), 65, 3+seed/13*290)
			for sequence, got := range c.run(t, b, r, c.newCache(), 1+r.IntN(50)) {
				requireNear(t, c.String(), c.dt, got, c.reference(sequence), 0)
			}
		}
	})
}

func TestCachedAttentionHasTheSameBitsInAnyBatchOnAnyThreadsAndInUsedPages(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for seed := range 5 {
			if isSlower(b) && seed > 1 {
				break
			}
			r := seeded(100 + seed)
			c := drawPagedCase(r, allTypes[seed%len(allTypes)], 530, 20)
			runtime.GOMAXPROCS(1)
			cache := c.newCache()
			want := c.run(t, b, r, cache, 600)

			spoilt := c
			spoilt.lengths = slices.Repeat([]int{c.pagesEach() * ops.PageSize}, 2)
			spoilt.q = slices.Repeat([][][]float64{make([][]float64, spoilt.lengths[0])}, 2) // what is missing is NaN
			spoilt.k, spoilt.v = spoilt.q, spoilt.q
			for _, width := range []int{1, 19} {
				spoilt.run(t, b, r, cache, 400)
				runtime.GOMAXPROCS(2 + width%3)
				for sequence, got := range c.run(t, b, r, cache, width) {
					require.True(t, slices.Equal(want[sequence], got), "%v in runs of %d", c, width)
				}
			}
		}
	})
}

// With no table of pages, each entry of the batch has its share of the cache.
func TestCachedAttentionAgainstTheNativeGraph(t *testing.T) {
	const batch, heads, length, dim, prompt = 2, 2, 70, 4, 66
	r, shape := seeded(1), []int{batch, heads, length, dim}
	qkv := []gorgonia.Value{randomValue(r, tensor.Float64, 1, shape...), randomValue(r, tensor.Float64, 1, shape...), randomValue(r, tensor.Float64, 1, shape...)}
	future := valueOf(tensor.Float64, mapped(make([]float64, batch*heads*length*length), func(i int, _ float64) float64 {
		return -1e9 * float64(min(max(i%length-i/length%length, 0), 1))
	}), batch, heads, length, length)
	onEach(t, []backend{plainTape, planned, simulated, onGPU}, func(t *testing.T, b backend) {
		cache := get(ops.NewKVCache(tensor.Float64, 5, heads, dim))
		for _, piece := range [][2]int{{0, prompt}, {prompt, length}} {
			g, n := gorgonia.NewGraph(), piece[1]-piece[0]
			q, k, v := leaf(g, "q", clone(qkv[0])), leaf(g, "k", clone(qkv[1])), leaf(g, "v", clone(qkv[2]))
			cut := func(x *node) *node { return must(ops.Slice(x, 2, piece[0], piece[1])) }
			positions := leaf(g, "positions", labelsOf(mappedInts(batch*n, func(i int) int { return piece[0] + i%n }), batch, n))
			got := must(ops.CachedAttention(cut(q), cut(k), cut(v), cache, ops.Places{Positions: positions}, ops.WithCausal()))
			want := cut(must(native.Attention(q, k, v, 0.5, leaf(g, "future", future))))
			vm := b.start(t, g, nil)
			require.NoError(t, vm.RunAll())
			require.NoError(t, vm.Close())
			requireClose(t, "attention", tensor.Float64, floats(got.Value()), floats(want.Value()))
		}
	})
}

func TestCachedAttentionRefusesBadArguments(t *testing.T) {
	g := gorgonia.NewGraph()
	x, positions := unbound(g, "x", tensor.Float32, 2, 2, 3, 4), unbound(g, "positions", tensor.Int, 2, 3)
	at, fresh := ops.Places{Positions: positions}, func() *ops.KVCache { return get(ops.NewKVCache(tensor.Float32, 2, 2, 4)) }
	longer, used := unbound(g, "longer", tensor.Float32, 2, 2, 5, 4), fresh()
	require.Error(t, errorOf(ops.CachedAttention(x, x, x, used, ops.Places{})))
	must(ops.CachedAttention(x, x, x, used, at))
	for message, err := range map[string]error{
		"q is nil":                               errorOf(ops.CachedAttention(nil, x, x, fresh(), at)),
		"the cache is nil":                       errorOf(ops.CachedAttention(x, x, x, nil, at)),
		"this graph uses the cache already":      errorOf(ops.CachedAttention(x, x, x, used, at)),
		"Positions is nil":                       errorOf(ops.CachedAttention(x, x, x, fresh(), ops.Places{})),
		"q has shape [2 2 3 4], and v [2 2 5 4]": errorOf(ops.CachedAttention(x, longer, longer, fresh(), at)),
		"Positions is int [2 3]; want [2 5]":     errorOf(ops.CachedAttention(longer, longer, longer, fresh(), at)),
		"Sequences has type float32":             errorOf(ops.CachedAttention(x, x, x, fresh(), ops.Places{Positions: positions, Sequences: x})),
		"Pages is int [3 1]":                     errorOf(ops.CachedAttention(x, x, x, fresh(), ops.Places{Positions: positions, Pages: unbound(g, "p", tensor.Int, 3, 1)})),
		"k has 2 heads of size 4, and the cache": errorOf(ops.CachedAttention(x, x, x, get(ops.NewKVCache(tensor.Float32, 2, 1, 4)), at)),
		"q has type float32, and the cache":      errorOf(ops.CachedAttention(x, x, x, get(ops.NewKVCache(tensor.Float64, 2, 2, 4)), at)),
		"the cache has 1 pages for a batch of 2": errorOf(ops.CachedAttention(x, x, x, get(ops.NewKVCache(tensor.Float32, 1, 2, 4)), at)),
		"it takes no mask":                       errorOf(ops.CachedAttention(x, x, x, fresh(), at, ops.WithMask(x))),
		"sinks is float32 [2 2 3 4]":             errorOf(ops.CachedAttention(x, x, x, fresh(), at, ops.WithSinks(x))),
	} {
		require.ErrorContains(t, err, "ops.CachedAttention: "+message)
	}
	require.ErrorContains(t, errorOf(ops.NewKVCache(tensor.Int, 1, 1, 1)), "ops.NewKVCache: the type is int")
	require.ErrorContains(t, errorOf(ops.NewKVCache(tensor.Float32, 0, 1, 1)), "are 0, 1 and 1")
	require.ErrorContains(t, errorOf(ops.NewKVCache(tensor.Float32, math.MaxInt/2, 8, 8)), "ops.NewKVCache: ")
}

func TestCachedAttentionRefusesBadPlaces(t *testing.T) {
	run := func(b backend, position, sequence int, pages ...int) error {
		g := gorgonia.NewGraph()
		x := leaf(g, "x", valueOf(tensor.Float32, []float64{1, 2}, 1, 1, 1, 2))
		must(ops.CachedAttention(x, x, x, get(ops.NewKVCache(tensor.Float32, 3, 1, 2)), ops.Places{
			Positions: leaf(g, "positions", labelsOf([]int{position}, 1, 1)), Sequences: leaf(g, "sequences", labelsOf([]int{sequence}, 1, 1)),
			Pages: leaf(g, "pages", labelsOf(pages, 1, 2)),
		}))
		return b.start(t, g, nil).RunAll()
	}
	onEach(t, []backend{planned, onGPU}, func(t *testing.T, b backend) {
		require.NoError(t, run(b, 63, 0, 2, -1))
		require.ErrorContains(t, run(b, 64, 0, 2, -1), "ops.CachedAttention: page -1, entry 1 of sequence 0, is outside [0, 3)")
		require.ErrorContains(t, run(b, 64, 0, 3, 1), "page 3, entry 0")
		require.ErrorContains(t, run(b, 128, 0, 0, 1), "position 128 in row 0 is outside [0, 128)")
		require.ErrorContains(t, run(b, -1, 0, 0, 1), "position -1")
		require.ErrorContains(t, run(b, 0, 1, 0, 1), "sequence 1 in row 0 is outside [0, 1)")
	})
}

// These heads suit a GPU's tensor cores, and the longer sequence has three of its spans.
func TestCachedAttentionOfHalfTypesAcrossSpans(t *testing.T) {
	onEach(t, fastest(), func(t *testing.T, b backend) {
		for i, sizes := range []struct{ group, dim, window int }{{4, 64, 0}, {3, 128, 530}, {1, 40, 7}, {2, 256, 0}, {16, 96, 100}} {
			if i > 0 && !usesGPU(b) {
				break
			}
			r := seeded(i)
			c := pagedCase{dt: []tensor.Dtype{half.BFloat16, half.Float16}[i%2], keyHeads: 1 + (i+1)%2, dim: sizes.dim, window: sizes.window, lengths: []int{1100 - i/3*500, 70}}
			c.stored, c.heads, c.scale, c.limit = c.dt, sizes.group*c.keyHeads, 2/math.Sqrt(float64(c.dim)), float64(i%3)
			c.drawTokens(r)
			// No earlier token may see this value, nor any that comes a window later.
			spoilt := c.lengths[1] - 20
			c.v[1][spoilt][0] = nan
			cache := c.newCache()
			want := c.run(t, b, r, cache, 1300)
			requireNear(t, c.String(), c.dt, want[0], c.reference(0), 0)
			requireNear(t, c.String(), c.dt, want[1], c.reference(1), 1)
			for _, width := range []int{3, 40, 90} {
				for sequence, got := range c.run(t, b, r, cache, width) {
					same := slices.EqualFunc(want[sequence], got, func(x, y float64) bool { return x == y || x != x && y != y })
					require.True(t, same, "%v in runs of %d", c, width)
				}
			}
		}
	})
}

// A GPU lengthens its spans from position 16,384 on, and again from 32,768. Eight tokens then have more records than it merges at once.
func TestCachedAttentionLateInALongSequence(t *testing.T) {
	const length, dim = 32790, 64
	onEach(t, []backend{onGPU}, func(t *testing.T, b backend) {
		for _, dt := range []tensor.Dtype{half.Float16, tensor.Float32} {
			r := seeded(1)
			q, k, v := rounded(dt, normals(r, length*dim, 0.7)), rounded(dt, normals(r, length*dim, 1)), rounded(dt, normals(r, length*dim, 1))
			cache := get(ops.NewKVCache(dt, length/ops.PageSize+1, 1, dim))
			attend := func(from, to int) []float64 {
				g := gorgonia.NewGraph()
				piece := func(name string, x []float64) *node {
					return leaf(g, name, valueOf(dt, x[from*dim:to*dim], 1, 1, to-from, dim))
				}
				positions := leaf(g, "positions", labelsOf(mappedInts(to-from, func(i int) int { return from + i }), 1, to-from))
				out := must(ops.CachedAttention(piece("q", q), piece("k", k), piece("v", v), cache, ops.Places{Positions: positions}, ops.WithScale(1)))
				vm := b.start(t, g, nil)
				require.NoError(t, errors.Join(vm.RunAll(), vm.Close()))
				return floats(out.Value())
			}
			whole := attend(0, length)
			for _, piece := range [][2]int{{16383, 16384}, {16384, 16385}, {16379, 16390}, {32760, 32775}, {length - 1, length}} {
				require.Equal(t, whole[piece[0]*dim:piece[1]*dim], attend(piece[0], piece[1]), "%v at %v", dt, piece)
				sum, total := make([]float64, dim), 0.0
				for j := range piece[1] {
					weight := math.Exp(dotOf(q[(piece[1]-1)*dim:][:dim], k[j*dim:][:dim]))
					addScaledTo(sum, v[j*dim:][:dim], weight)
					total += weight
				}
				requireNear(t, fmt.Sprint(dt, " at ", piece), dt, whole[(piece[1]-1)*dim:][:dim], mapped(sum, func(_ int, s float64) float64 { return s / total }), 0)
			}
		}
	})
}
