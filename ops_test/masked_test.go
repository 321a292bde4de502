package ops_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

const (
	topLeft = iota + 1
	bottomRight
)

// maskCase is a scaled softmax to run.
type maskCase struct {
	x, hide, add gorgonia.Value
	scale        float64
	causal       int
	upstream     []float64 // random if nil
}

// randomMask hides about a share of its places. A float one is above 0 only just, or below it.
func randomMask(r *rand.Rand, dt tensor.Dtype, share float64, shape ...int) gorgonia.Value {
	spec := value.Spec{Dtype: dt, Shape: shape}
	b := spec.NewHost()
	for i := range b.Len {
		switch hides := r.Float64() < share; {
		case dt == tensor.Bool:
			kernel.Elements[uint8](b)[i] = uint8(truth(hides))
		case dt == tensor.Uint8:
			kernel.Elements[uint8](b)[i] = uint8(truth(hides)) * uint8(1+r.IntN(255))
		case hides && dt == tensor.Float64:
			b.SetFloat(i, 1e-300)
		case hides:
			b.SetFloat(i, 0x1p-20)
		default:
			b.SetFloat(i, -float64(r.IntN(2)))
		}
	}
	return spec.Wrap(b)
}

// expanded reads a mask at a place of the scores.
func expanded(mask gorgonia.Value, shape []int) func(i int) float64 {
	if mask == nil {
		return func(int) float64 { return 0 }
	}
	b, sizes := packed(mask), mask.Shape()
	return func(i int) float64 {
		at, stride := 0, 1
		for back := 1; back <= len(sizes); back++ {
			size, along := sizes[len(sizes)-back], shape[len(shape)-back]
			at, stride, i = at+i%along%size*stride, stride*size, i/along
		}
		if b.Type == kernel.Uint8 {
			return float64(kernel.Elements[uint8](b)[at])
		}
		return b.Float(at)
	}
}

// hidden tells whether a place of the scores is.
func (c maskCase) hidden() func(i int) bool {
	shape := c.x.Shape()
	mask, keys, queries := expanded(c.hide, shape), shape[len(shape)-1], shape[max(len(shape)-2, 0)]
	return func(i int) bool {
		query, key := i/keys%queries, i%keys
		return mask(i) > 0 || c.causal == topLeft && key > query || c.causal == bottomRight && key > query+keys-queries
	}
}

// reference gives the output and the gradient of the rows that begin at element start.
func (c maskCase) reference(start int, x, dy []float64) (y, dx []float64) {
	hidden, add, keys := c.hidden(), expanded(c.add, c.x.Shape()), c.x.Shape()[c.x.Shape().Dims()-1]
	y, dx = make([]float64, len(x)), make([]float64, len(x))
	for row := 0; row < len(x); row += keys {
		var places []int
		var z, upstream []float64
		for i := row; i < row+keys; i++ {
			if v := c.scale*x[i] + add(start+i); !hidden(start+i) && v != -inf {
				places, z, upstream = append(places, i), append(z, v), append(upstream, dy[i])
			}
		}
		if len(places) == 0 {
			continue
		}
		p, dz := softMaxReference(1)(z, [][]float64{upstream})
		for j, i := range places {
			y[i], dx[i] = p[0][j], c.scale*dz[j]
		}
	}
	return y, dx
}

func (c maskCase) build(x *node) (*node, error) {
	layer := nn.ScaledSoftMax{Scale: c.scale}
	if c.hide != nil {
		layer.Options = append(layer.Options, ops.WithMask(leaf(x.Graph(), "hide", c.hide)))
	}
	if c.add != nil {
		layer.Options = append(layer.Options, ops.WithAdditiveMask(leaf(x.Graph(), "add", c.add)))
	}
	if c.causal != 0 {
		layer.Options = append(layer.Options, []ops.MaskOption{topLeft: ops.WithCausal(), bottomRight: ops.WithCausalBottomRight()}[c.causal])
	}
	if c.scale == 0 {
		return ops.ScaledSoftMax(x, 0, layer.Options...)
	}
	return layer.Forward(x)
}

func (c maskCase) trial() trial {
	if c.upstream == nil {
		c.upstream = floats(randomValue(seeded(9), c.x.Dtype(), 1, c.x.Size()))
	}
	return trial{inputs: []gorgonia.Value{c.x}, build: one(c.build), upstream: [][]float64{c.upstream}}
}

func (c maskCase) String() string {
	describe := func(v gorgonia.Value) string {
		if v == nil {
			return "none"
		}
		return fmt.Sprint(v.Dtype(), v.Shape())
	}
	return fmt.Sprintf("%s scale=%v causal=%d mask=%s additive=%s", describe(c.x), c.scale, c.causal, describe(c.hide), describe(c.add))
}

func (c maskCase) verify(t *testing.T, b backend, adjust ...func(*trial)) outcome {
	t.Helper()
	run := c.trial()
	for _, change := range adjust {
		change(&run)
	}
	got := run.run(t, b)
	c.check(t, fmt.Sprintf("%v, plan %v, offline %v", c, run.plan, run.offline), 0, floats(c.x), run.upstream[0], got)
	return got
}

func (c maskCase) check(t *testing.T, what string, start int, x, dy []float64, got outcome) {
	t.Helper()
	y, dx := c.reference(start, x, dy)
	if dt := c.x.Dtype(); isHalf(dt) {
		sensitivity := softMaxSensitivity(dt, y, dy)
		requireHalfSoftMax(t, what, got, y, dx, func(i int) float64 { return math.Abs(c.scale) * sensitivity(i) })
	} else {
		requireClose(t, what, dt, floats(got.outputs[0]), y)
		requireClose(t, what+", gradient", dt, floats(got.grads[0]), dx)
	}
	hidden, gotY, gotDX := c.hidden(), floats(got.outputs[0]), floats(got.grads[0])
	for i := range x {
		if (gotY[i] != 0 || gotDX[i] != 0) && hidden(start+i) {
			require.Failf(t, "a hidden place leaks", "%s, element %d: probability %v, gradient %v", what, i, gotY[i], gotDX[i])
		}
	}
}

func randomMaskCase(r *rand.Rand, dt tensor.Dtype, shape []int) maskCase {
	c := maskCase{x: randomValue(r, dt, 1, shape...), scale: []float64{1, 1.5, 0.125, -1, 0}[r.IntN(5)]}
	broadcastable := func() (sizes []int) {
		for _, d := range shape[r.IntN(len(shape)):] {
			sizes = append(sizes, []int{1, d, d}[r.IntN(3)])
		}
		return sizes
	}
	if len(shape) > 1 {
		c.causal = r.IntN(3)
	}
	if r.IntN(3) > 0 {
		c.hide = randomMask(r, append([]tensor.Dtype{tensor.Bool, tensor.Uint8}, allTypes...)[r.IntN(6)], 0.3, broadcastable()...)
	}
	if r.IntN(3) == 0 {
		sizes := broadcastable()
		c.add = valueOf([]tensor.Dtype{dt, value.Compute(dt)}[r.IntN(2)], mapped(normals(r, kernel.Product(sizes), 1), func(_ int, v float64) float64 {
			return map[bool]float64{true: -inf, false: v}[v < -1]
		}), sizes...)
	}
	return c
}

var maskShapes = [][]int{{9}, {1, 1}, {5, 3}, {3, 5}, {2, 40, 17}, {2, 3, 19, 70}, {2, 2, 2, 3, 33}, {130, 130}, {3, 2100}, {2, 2, 5003}}

func TestScaledSoftMaxWithRandomOptions(t *testing.T) {
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		for seed := range seeds(b, 240) {
			randomMaskCase(seeded(seed), allTypes[seed%4], maskShapes[seed/4%len(maskShapes)]).verify(t, b)
		}
	})
}

func TestScaledSoftMaxHasNoLimitOnRowLength(t *testing.T) {
	heavy(t)
	onEach(t, fastest(), func(t *testing.T, b backend) {
		for seed := range 8 {
			randomMaskCase(seeded(seed), allTypes[seed%4], []int{2, 1<<19 + 5}).verify(t, b)
		}
		maskCase{x: randomValue(seeded(1), half.BFloat16, 2, 1, 1<<20), scale: 1}.verify(t, b)
	})
}

func attentionCases(r *rand.Rand, x gorgonia.Value) (cases []maskCase) {
	shape := x.Shape()
	mask := randomMask(r, tensor.Bool, 0.25, shape[0], 1, shape[2], shape[3])
	for _, scale := range []float64{1, 3} {
		cases = append(cases, maskCase{x: x, scale: scale}, maskCase{x: x, scale: scale, hide: mask}, maskCase{x: x, scale: scale, causal: topLeft})
	}
	return cases
}

// tiled repeats a prime number of draws, so that no two rows are alike.
func tiled(r *rand.Rand, dt tensor.Dtype, shape ...int) gorgonia.Value {
	spec := value.Spec{Dtype: dt, Shape: shape}
	b, period := spec.NewHost(), kernel.Elements[byte](packed(randomValue(r, dt, 1, 100_003)))
	for rest := kernel.Elements[byte](b); len(rest) > 0; {
		rest = rest[copy(rest, period):]
	}
	return spec.Wrap(b)
}

// testAttentionGrid checks the first, the last and some other matrices of each case.
func testAttentionGrid(t *testing.T, b backend, shape ...int) {
	size, matrices := shape[2]*shape[3], shape[0]*shape[1]
	for _, dt := range halfTypes {
		r := seeded(1)
		x, dy := tiled(r, dt, shape...), tiled(r, dt, shape...)
		for _, c := range attentionCases(r, x) {
			g := gorgonia.NewGraph()
			in, upstream := leaf(g, "x", x), leaf(g, "dy", dy)
			y := must(c.build(in))
			dx := get(gorgonia.Backpropagate(gorgonia.Nodes{y}, gorgonia.Nodes{upstream}, gorgonia.Nodes{in}))[0]
			vm := b.startKeeping(t, g, y, dx)
			require.NoError(t, vm.RunAll())
			for _, matrix := range append(r.Perm(matrices)[:1<<19/size], 0, matrices-1) {
				part := func(v gorgonia.Value) gorgonia.Value {
					return value.Spec{Dtype: dt, Shape: tensor.Shape{size}}.Wrap(section(v, matrix*size, size))
				}
				got := outcome{[]gorgonia.Value{part(y.Value())}, []gorgonia.Value{part(dx.Value())}}
				c.check(t, fmt.Sprint(c, ", matrix ", matrix), matrix*size, floats(part(x)), floats(part(dy)), got)
			}
			require.NoError(t, vm.Close())
		}
	}
}

func TestAttentionGrid(t *testing.T) {
	heavy(t)
	onEach(t, kernelBackends()[1:], func(t *testing.T, b backend) { testAttentionGrid(t, b, 32, 12, 128, 128) })
}

func TestLargeAttentionGrid(t *testing.T) {
	heavy(t)
	onEach(t, []backend{onGPUUnpooled}, func(t *testing.T, b backend) { testAttentionGrid(t, b, 64, 16, 1024, 1024) })
}

func TestScaledSoftMaxAgainstNativeGraphAndFiniteDifferences(t *testing.T) {
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for seed := range 24 {
			r, dt := seeded(seed), allTypes[seed%4]
			c := maskCase{x: randomValue(r, dt, 1, 2, 3, 5, 19), scale: []float64{1, 3}[seed/4%2], causal: seed % 3}
			c.hide, c.add = randomMask(r, tensor.Bool, 0.3, 2, 1, 5, 19), randomValue(r, value.Compute(dt), 1, 3, 1, 19)
			for row := range 10 { // the native graph needs something visible
				kernel.Elements[uint8](packed(c.hide))[row*19] = 0
			}
			hidden, add := c.hidden(), expanded(c.add, c.x.Shape())
			whole := valueOf(tensor.Float64, mapped(floats(c.x), func(i int, _ float64) float64 {
				return map[bool]float64{true: -inf, false: add(i)}[hidden(i)]
			}), c.x.Shape()...)
			checkGradient(t, b,
				func(in ...*node) (*node, error) { return c.build(in[0]) },
				func(in ...*node) (*node, error) {
					return native.ScaledSoftMax(in[0], c.scale, leaf(in[0].Graph(), "mask", whole))
				},
				varied(c.x))
		}
	})
}

func TestWhatAHiddenPlaceHoldsHasNoEffect(t *testing.T) {
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for seed := range 32 {
			r, dt := seeded(seed), allTypes[seed%4]
			c := randomMaskCase(r, dt, []int{2, 21, 75})
			clean, x, hidden := c.verify(t, b), floats(c.x), c.hidden()
			c.upstream = c.trial().upstream[0]
			for i := range x {
				if hidden(i) {
					x[i], c.upstream[i] = []float64{nan, inf, -inf, 6e4}[r.IntN(4)], []float64{nan, inf}[r.IntN(2)]
				}
			}
			c.x = valueOf(dt, x, c.x.Shape()...)
			got := c.trial().run(t, b)
			requireSame(t, floats(clean.outputs[0]), floats(got.outputs[0]))
			requireSame(t, floats(clean.grads[0]), floats(got.grads[0]))
		}
	})
}

func TestScaledSoftMaxOnHardInputs(t *testing.T) {
	hide := tensor.New(tensor.WithShape(5, 3), tensor.WithBacking([]uint8{0, 0, 1, 1, 1, 1, 0, 0, 1, 0, 0, 1, 0, 0, 1}))
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		eachPlan(t, false, func(adjust func(*trial)) {
			for _, dt := range allTypes {
				x := valueOf(dt, []float64{-3e4, -3e4, 0, 1, 2, 3, -inf, -inf, 5, nan, 1, 2, inf, 1, 2}, 5, 3)
				got := maskCase{x: x, hide: hide, scale: 2}.verify(t, b, adjust)
				requireSame(t, []float64{.5, .5, 0, 0, 0, 0, 0, 0, 0, nan, nan, 0, nan, nan, 0}, floats(got.outputs[0]))
			}
		})
	})
}

func TestMasksGivenAsMinusInfinity(t *testing.T) {
	heavy(t)
	cases := []maskCase{
		{x: randomValue(seeded(1), tensor.Float32, 1, 2048, 2048), scale: 1, causal: topLeft},
		{x: randomValue(seeded(1), tensor.Float32, 1, 8, 10, 22, 204), scale: 1, hide: randomMask(seeded(2), tensor.Bool, 0.5, 1, 10, 1, 204)},
	}
	onEach(t, fastest(), func(t *testing.T, b backend) {
		for _, c := range cases {
			hidden, once := c.hidden(), func(run *trial) { run.once = true }
			x := valueOf(tensor.Float32, mapped(floats(c.x), func(i int, v float64) float64 {
				if hidden(i) {
					return -inf
				}
				return v
			}), c.x.Shape()...)
			masked := c.verify(t, b, once)
			for _, plan := range []ops.Plan{ops.PlanAuto, ops.PlanOnline} {
				plain := softMaxOp.verify(t, b, x, -1, once, func(run *trial) { run.plan = plan })
				require.False(t, slices.ContainsFunc(slices.Concat(floats(plain.outputs[0]), floats(plain.grads[0])), math.IsNaN))
				requireClose(t, "the two forms", tensor.Float32, floats(plain.outputs[0]), floats(masked.outputs[0]))
			}
		}
	})
}

func TestAMaskChangesBetweenRuns(t *testing.T) {
	onEach(t, []backend{plainTape, simulated, onGPU}, func(t *testing.T, b backend) {
		g := gorgonia.NewGraph()
		mask := unbound(g, "mask", tensor.Bool, 2)
		y := must(ops.ScaledSoftMax(leaf(g, "x", valueOf(half.Float16, nil, 2)), 1, ops.WithMask(mask)))
		vm := b.start(t, g, nil)
		for _, first := range []bool{true, false} {
			require.NoError(t, gorgonia.Let(mask, tensor.New(tensor.WithBacking([]bool{first, !first}))))
			require.NoError(t, vm.RunAll())
			require.Equal(t, []float64{truth(!first), truth(first)}, floats(y.Value()))
			vm.Reset()
		}
		require.NoError(t, vm.Close())
	})
}

func TestMaskOptionsKeepOpsApart(t *testing.T) {
	g := gorgonia.NewGraph()
	x, m := unbound(g, "x", tensor.Float32, 2, 3), unbound(g, "m", tensor.Float32, 3)
	distinct := map[*node]bool{must(ops.ScaledSoftMax(x, 1)): true, must(ops.ScaledSoftMax(x, 1+1e-12)): true}
	for _, opt := range []ops.MaskOption{ops.WithMask(m), ops.WithAdditiveMask(m), ops.WithCausal(), ops.WithCausalBottomRight()} {
		distinct[must(ops.ScaledSoftMax(x, 1, opt))] = true
	}
	require.Len(t, distinct, 6)
}
