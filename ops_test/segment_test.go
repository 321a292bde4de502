package ops_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad"
	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// segmentCase is a segment GEMM to run.
type segmentCase struct {
	dt                   tensor.Dtype
	lengths, indices     []int // indices may be nil
	weights, in, out     int
	columnMajor, offsets bool
	extra                []ops.SegmentOption
}

func (c segmentCase) rows() (n int) {
	for _, length := range c.lengths {
		n += length
	}
	return n
}

func (c segmentCase) weightOf(segment int) int {
	if c.indices == nil {
		return segment
	}
	return c.indices[segment]
}

func (c segmentCase) weightShape() []int {
	if c.columnMajor {
		return []int{c.weights, c.out, c.in}
	}
	return []int{c.weights, c.in, c.out}
}

// indexValue takes each of the three types by turns.
func indexValue(values []int) gorgonia.Value {
	narrow, wide := make([]int32, len(values)), make([]int64, len(values))
	for i, v := range values {
		narrow[i], wide[i] = int32(v), int64(v)
	}
	return []gorgonia.Value{labelsOf(values, len(values)), labelsOf(narrow, len(values)), labelsOf(wide, len(values))}[len(values)%3]
}

func (c segmentCase) build(x, weights *node) (*node, error) {
	bounds, opts := c.lengths, slices.Clone(c.extra)
	if c.offsets {
		bounds, opts = []int{0}, append(opts, ops.WithOffsets())
		for i, length := range c.lengths {
			bounds = append(bounds, bounds[i]+length)
		}
	}
	if c.indices != nil {
		opts = append(opts, ops.WithWeightIndices(leaf(x.Graph(), "indices", indexValue(c.indices))))
	}
	if c.columnMajor {
		opts = append(opts, ops.WithColumnMajor())
	}
	return ops.SegmentMatMul(x, weights, leaf(x.Graph(), "segments", indexValue(bounds)), opts...)
}

func (c segmentCase) reference(x, w, dy []float64) (y, dx, dw []float64) {
	down, across := c.out, 1
	if c.columnMajor {
		down, across = 1, c.in
	}
	dw, size, start := make([]float64, len(w)), c.in*c.out, 0
	for i, rows := range c.lengths {
		xs, dys, at := x[start*c.in:], dy[start*c.out:], c.weightOf(i)*size
		y = append(y, product(rows, c.out, c.in, xs, c.in, 1, w[at:], down, across)...)
		dx = append(dx, product(rows, c.in, c.out, dys, c.out, 1, w[at:], across, down)...)
		for j, v := range product(c.in, c.out, rows, xs, 1, c.in, dys, c.out, 1) {
			dw[at+j/c.out*down+j%c.out*across] += v
		}
		start += rows
	}
	return y, dx, dw
}

// gpuBackends gives each choice of kernels that matters on b.
func (c segmentCase) gpuBackends(t *testing.T, b backend) []string {
	t.Helper()
	if strings.HasPrefix(b.name, onGPU.name) && isHalf(c.dt) && isHopper(t) {
		return []string{"sm80", "sm90"}
	}
	return []string{"auto"}
}

// verify uses numbers whose sums are exact in float32, so each result must be the true one, rounded once.
func (c segmentCase) verify(t *testing.T, backends []backend) {
	t.Helper()
	x, w, dy := dyadic(1, c.rows()*c.in), dyadic(2, c.weights*c.in*c.out), dyadic(3, c.rows()*c.out)
	y, dx, dw := c.reference(x, w, dy)
	onEach(t, backends, func(t *testing.T, b backend) {
		for _, name := range c.gpuBackends(t, b) {
			c := c
			c.extra = append(slices.Clone(c.extra), ops.WithGPUBackend(name))
			got := trial{
				inputs: []gorgonia.Value{valueOf(c.dt, x, c.rows(), c.in), valueOf(c.dt, w, c.weightShape()...)}, wrt: 2, upstream: [][]float64{dy},
				build: func(in []*node) []*node { return []*node{must(c.build(in[0], in[1]))} },
			}.run(t, b)
			for i, v := range append(got.outputs, got.grads...) {
				what := fmt.Sprintf("%s, result %d of %.150s", name, i, fmt.Sprint(c.dt, c.weightShape(), c.columnMajor, c.lengths, c.indices))
				requireWithin(t, what, floats(v), rounded(c.dt, [][]float64{y, dx, dw}[i]), func(int) float64 { return 0 })
			}
		}
	})
}

func randomSegments(r *rand.Rand, dt tensor.Dtype, lengths, sizes []int) segmentCase {
	choose := func(values []int) int { return values[r.IntN(len(values))] }
	c := segmentCase{dt: dt, in: choose(sizes), out: choose(sizes), columnMajor: r.IntN(2) == 0, offsets: r.IntN(2) == 0}
	for range 1 + r.IntN(6) {
		c.lengths = append(c.lengths, choose(lengths))
	}
	c.lengths[r.IntN(len(c.lengths))] += 2
	c.weights = len(c.lengths) + 1
	if r.IntN(2) == 0 {
		c.weights = 2 + r.IntN(3)
		for range c.lengths {
			c.indices = append(c.indices, r.IntN(c.weights))
		}
	}
	return c
}

func TestSegmentMatMulOnRaggedEmptyAndOddSizes(t *testing.T) {
	lengths := []int{0, 0, 1, 3, 7, 18, 19, 64, 65, 130}
	for seed := range 64 {
		sizes := [][]int{{1, 3, 17, 67, 130, 259}, {8, 24, 64, 136, 264}}[seed/4%2]
		randomSegments(seeded(seed), allTypes[seed%4], lengths, sizes).verify(t, kernelBackends())
	}
}

func TestSegmentMatMulOnEveryMachine(t *testing.T) {
	for seed := range 8 {
		randomSegments(seeded(seed), allTypes[seed%4], []int{0, 1, 5}, []int{3, 8}).verify(t, machineBackends())
	}
}

func TestSegmentMatMulWhereTheWorkIsCutUp(t *testing.T) {
	r := seeded(1)
	many := segmentCase{weights: 40, in: 16, out: 24}
	for range 2100 {
		many.lengths, many.indices = append(many.lengths, r.IntN(3)), append(many.indices, r.IntN(39))
	}
	oneLong := segmentCase{lengths: []int{5, 2500, 0, 70, 9}, indices: []int{2, 2, 0, 1, 2}, weights: 4, in: 136, out: 72}
	thrifty := oneLong
	thrifty.extra = []ops.SegmentOption{ops.WithSegmentScratchLimit(100 << 10)}
	for i, c := range []segmentCase{
		many, oneLong, thrifty,
		{lengths: []int{3, 11}, weights: 2, in: 1096, out: 1112},
		{lengths: []int{2, 7}, weights: 2, in: 1099, out: 1110},
		{lengths: []int{140}, weights: 1, in: 600, out: 528},
	} {
		for j, dt := range []tensor.Dtype{floatTypes[i%2], halfTypes[i%2]} {
			c.dt, c.columnMajor = dt, (i/2+j)%2 == 0
			c.verify(t, kernelBackends())
		}
	}
}

// A block of the tensor-core kernels takes several tiles here, and loads one while it finishes another.
func TestSegmentMatMulWithMoreTilesThanBlocks(t *testing.T) {
	r := seeded(2)
	c := segmentCase{weights: 330, in: 40, out: 264}
	for range 300 {
		c.lengths, c.indices = append(c.lengths, []int{0, 1, 17, 33, 70}[r.IntN(5)]), append(c.indices, r.IntN(c.weights))
	}
	onEach(t, []backend{onGPUUnpooled}, func(t *testing.T, b backend) {
		for i, dt := range halfTypes {
			c.dt, c.columnMajor = dt, i == 0
			c.verify(t, []backend{b})
			// Blocks go in pairs for the gradient of weights this deep.
			segmentCase{dt: dt, columnMajor: i == 0, lengths: []int{70, 0, 730}, weights: 3, in: 264, out: 136}.verify(t, []backend{b})
		}
	})
}

// The smallest cards of compute capability 8 have 99 KiB.
func TestSegmentMatMulInLittleSharedMemory(t *testing.T) {
	d := gpuToPretendWith(t)
	defer d.PretendNoTMA()()
	defer d.PretendShared(99 << 10)()
	for i, in := range []int{136, 131} {
		segmentCase{dt: halfTypes[i], lengths: []int{200, 0, 70}, weights: 3, in: in, out: 264}.verify(t, []backend{onGPUUnpooled})
	}
}

func TestSegmentMatMulAgainstNativeGraphAndFiniteDifferences(t *testing.T) {
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for seed := range 24 {
			r := seeded(seed)
			c := randomSegments(r, allTypes[seed%4], []int{0, 2, 3, 14, 31}, []int{3, 8, 16, 19})
			indices := mappedInts(len(c.lengths), c.weightOf)
			checkGradient(t, b, func(in ...*node) (*node, error) { return c.build(in[0], in[1]) },
				func(in ...*node) (*node, error) {
					if c.columnMajor {
						return native.SegmentMatMul(in[0], must(gorgonia.Transpose(in[1], 0, 2, 1)), c.lengths, indices)
					}
					return native.SegmentMatMul(in[0], in[1], c.lengths, indices)
				},
				varied(randomValue(r, c.dt, 0.25, c.rows(), c.in)), varied(randomValue(r, c.dt, 0.25, c.weightShape()...)))
		}
	})
}

func mappedInts(n int, f func(i int) int) []int {
	values := make([]int, n)
	for i := range values {
		values[i] = f(i)
	}
	return values
}

func TestNaNStaysInItsSegment(t *testing.T) {
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		c := segmentCase{dt: half.Float16, lengths: []int{3, 2, 3}, weights: 4, in: 8, out: 16}
		x, w, dy := dyadic(1, 8*8), dyadic(2, 4*8*16), dyadic(3, 8*16)
		copy(x[3*8:], repeated(nan, 2*8))
		copy(dy[3*16:], repeated(nan, 2*16))
		copy(w[3*8*16:], repeated(nan, 8*16))
		y, dx, dw := c.reference(x, w, dy)
		for _, name := range c.gpuBackends(t, b) {
			c.extra = []ops.SegmentOption{ops.WithGPUBackend(name)}
			got := trial{
				inputs: []gorgonia.Value{valueOf(c.dt, x, 8, 8), valueOf(c.dt, w, 4, 8, 16)}, wrt: 2, upstream: [][]float64{dy},
				build: func(in []*node) []*node { return []*node{must(c.build(in[0], in[1]))} },
			}.run(t, b)
			requireSame(t, slices.Concat(y, dx, dw), slices.Concat(floats(got.outputs[0]), floats(got.grads[0]), floats(got.grads[1])))
		}
	})
}

func TestSegmentsChangeBetweenRunsAndAreChecked(t *testing.T) {
	steps := []struct {
		bounds, indices []int
		message         string
	}{
		{[]int{1, 3, 0}, []int{1, 0, 2}, ""},
		{[]int{1, 2, 0}, []int{0, 0, 0}, "the segments cover rows [0, 3), and x has rows [0, 4)"},
		{[]int{4, 4, 4}, []int{0, 0, 0}, "the segments cover rows [0, 12)"},
		{[]int{3, -1, 2}, []int{0, 0, 0}, "segment 1 has length -1; want 0 to 4"},
		{[]int{1 << 62, 1 << 62, 4}, []int{0, 0, 0}, "segment 0 has length 4611686018427387904"},
		{[]int{2, 2, 0}, []int{0, 0, 3}, "weight index 3 of segment 2 is outside [0, 3)"},
		{[]int{0, 4, 0}, []int{0, 2, 1}, ""},
		{[]int{1, 2, 3, 4}, []int{0, 0, 0}, "the segments cover rows [1, 4)"},
		{[]int{0, 3, 2, 4}, []int{0, 0, 0}, "offsets 1 and 2 are -1 apart"},
	}
	onEach(t, []backend{plainTape, simulated, onGPUUnpooled}, func(t *testing.T, b backend) {
		for _, dt := range []tensor.Dtype{tensor.Float32, half.Float16} {
			for offsets, opts := range [][]ops.SegmentOption{nil, {ops.WithOffsets()}} {
				g := gorgonia.NewGraph()
				x, w, dy := dyadic(1, 4*8), dyadic(2, 3*8*8), dyadic(3, 4*8)
				bounds, indices, weights := unbound(g, "bounds", tensor.Int, 3+offsets), unbound(g, "indices", tensor.Int, 3), leaf(g, "w", valueOf(dt, w, 3, 8, 8))
				y := must(ops.SegmentMatMul(leaf(g, "x", valueOf(dt, x, 4, 8)), weights, bounds, append(opts, ops.WithWeightIndices(indices))...))
				dw := get(gorgonia.Backpropagate(gorgonia.Nodes{y}, gorgonia.Nodes{leaf(g, "dy", valueOf(dt, dy, 4, 8))}, gorgonia.Nodes{weights}))[0]
				vm := b.start(t, g, nil)
				for _, step := range steps {
					if len(step.bounds) != 3+offsets {
						continue
					}
					require.NoError(t, gorgonia.Let(bounds, labelsOf(step.bounds, len(step.bounds))))
					require.NoError(t, gorgonia.Let(indices, labelsOf(step.indices, 3)))
					vm.Reset()
					if step.message != "" {
						require.ErrorContains(t, vm.RunAll(), "ops.SegmentMatMul: "+step.message)
						continue
					}
					require.NoError(t, vm.RunAll())
					wantY, _, wantDW := segmentCase{lengths: step.bounds, indices: step.indices, in: 8, out: 8}.reference(x, w, dy)
					requireSame(t, append(wantY, wantDW...), append(floats(y.Value()), floats(dw.Value())...))
				}
				require.NoError(t, vm.Close())
			}
		}
	})
}

func TestTheToleranceOfAFloat16Product(t *testing.T) {
	c := segmentCase{dt: half.Float16, lengths: []int{3, 99, 10}, weights: 3, in: 1024, out: 128}
	x, w := randomValue(seeded(1), c.dt, 1, 112, 1024), randomValue(seeded(2), c.dt, 1, 3, 1024, 128)
	dy := floats(randomValue(seeded(3), c.dt, 1, 112*128))
	y, dx, dw := c.reference(floats(x), floats(w), dy)
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		got := trial{inputs: []gorgonia.Value{x, w}, wrt: 2, upstream: [][]float64{dy}, once: true,
			build: func(in []*node) []*node { return []*node{must(c.build(in[0], in[1]))} }}.run(t, b)
		finding := grad.Compare("y, dx and dw", slices.Concat(floats(got.outputs[0]), floats(got.grads[0]), floats(got.grads[1])),
			slices.Concat(y, dx, dw), grad.Tolerance{Absolute: 1e-3, Relative: 1e-3})
		require.True(t, finding.OK(), finding.String())
	})
}
