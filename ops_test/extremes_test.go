package ops_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/dist"
	"github.com/fusegrad/fusegrad/ops/half"
)

// largestFinite has the types whose range is as wide as that of the arithmetic on them.
var largestFinite = map[tensor.Dtype]float64{tensor.Float32: math.MaxFloat32, tensor.Float64: math.MaxFloat64, half.BFloat16: 0x1.fep127}

func timesPowerOfTwo(values []float64, exponent int) []float64 {
	return mapped(values, func(_ int, v float64) float64 { return math.Ldexp(v, exponent) })
}

// adamWSteps gives weights that start at 1 after a step on each gradient.
func adamWSteps(t *testing.T, solver *nn.AdamW, dt tensor.Dtype, start func(w *node) gorgonia.VM, gradients [][]float64) []float64 {
	t.Helper()
	g, n := gorgonia.NewGraph(), len(gradients[0])
	w, slopes := leaf(g, "w", valueOf(dt, repeated(1, n), n)), leaf(g, "slopes", valueOf(dt, nil, n))
	get(gorgonia.Grad(must(gorgonia.Sum(must(gorgonia.HadamardProd(slopes, w)))), w))
	vm := start(w)
	for _, gradient := range gradients {
		require.NoError(t, gorgonia.Let(slopes, valueOf(dt, gradient, n)))
		train(t, vm, solver, gorgonia.Nodes{w}, 1)
	}
	require.NoError(t, vm.Close())
	return floats(w.Value())
}

func onEachSolverDevice(t *testing.T, test func(t *testing.T, start func(w *node) gorgonia.VM)) {
	t.Helper()
	onEach(t, kernelBackends()[:len(kernelBackends())-1], func(t *testing.T, b backend) {
		test(t, func(w *node) gorgonia.VM { return b.start(t, w.Graph(), gorgonia.Nodes{w}) })
	})
	onEachDevice(t, func(t *testing.T, d *machine.Device) {
		test(t, func(w *node) gorgonia.VM { return newMachine(t, d, w.Graph(), machine.Config{Keep: gorgonia.Nodes{w}}) })
	})
}

func TestAdamWOnGradientsWhoseSquaresOverflow(t *testing.T) {
	sizes := map[tensor.Dtype][]float64{tensor.Float32: {1e18, 1e20, 1e25, 8e37}, tensor.Float64: {1e25, 1e153, 1e200, 3e307}}
	onEachSolverDevice(t, func(t *testing.T, start func(w *node) gorgonia.VM) {
		for _, dt := range floatTypes {
			for _, size := range sizes[dt] {
				for _, clip := range []float64{1, 0} {
					solver := nn.NewAdamW(0.1)
					solver.WeightDecay, solver.ClipNorm = 0, clip
					got := adamWSteps(t, solver, dt, start, [][]float64{{3 * size, -4 * size}})
					require.InDeltaSlice(t, []float64{0.9, 1.1}, got, 1e-6, "%v, size %v, ClipNorm %v", dt, size, clip)
				}
			}
		}
	})
}

func TestLengthOfGradientsOfAnySize(t *testing.T) {
	exponents := map[tensor.Dtype][]int{tensor.Float32: {-140, -80, -68, 0, 70, 125}, tensor.Float64: {-1040, -600, -520, 0, 520, 1010}}
	check := func(t *testing.T, d kernel.Device) {
		for dt, exponents := range exponents {
			for _, exponent := range exponents {
				host := packed(valueOf(dt, timesPowerOfTwo(slices.Repeat([]float64{3, -4}, 1600), exponent), 3200))
				require.NoError(t, d.Use(func() error {
					x := get(d.Alloc(host.Type, host.Len))
					require.NoError(t, d.Upload(x, host))
					length := get(kernel.Length(func(scale float64) (sum float64, err error) {
						err = d.Run("", kernel.SumSquares{X: []kernel.Buffer{x}, Scale: scale, Total: &sum})
						return sum, err
					}))
					require.InEpsilon(t, math.Ldexp(200, exponent), length, 1e-12, "%v at 2^%d", dt, exponent)
					return d.Free(x)
				}))
			}
		}
	}
	t.Run(simulated.name, func(t *testing.T) { check(t, newSimulator()) })
	t.Run(onGPU.name, func(t *testing.T) {
		openGPU(t)
		check(t, get(internalGPU()))
	})
}

// With no epsilon, a weight's steps do not depend on the scale of its gradients. These fall, or rise, by so much
// that second moments leave the range of the type and come back, beside others that stay within it.
func TestAdamWDoesNotDependOnTheScaleOfGradients(t *testing.T) {
	const n, steps = 2100, 12
	exponents := map[tensor.Dtype][]int{tensor.Float32: {0, 66, 120, -66, -100}, tensor.Float64: {0, 514, 1000, -514, -900}}
	onEachSolverDevice(t, func(t *testing.T, start func(w *node) gorgonia.VM) {
		for _, dt := range floatTypes {
			var plain, scaled [][]float64
			for step := range steps {
				gradient := rounded(dt, timesPowerOfTwo(normals(seeded(step), n, 1), -min(step, steps-1-step)*2))
				gradient[1] = 0
				plain = append(plain, gradient)
				scaled = append(scaled, mapped(gradient, func(i int, v float64) float64 { return math.Ldexp(v, exponents[dt][i%5]) }))
			}
			run := func(gradients [][]float64) []float64 {
				return adamWSteps(t, &nn.AdamW{LearningRate: 0.01, Beta1: 0.25, Beta2: 0.125}, dt, start, gradients)
			}
			want := run(plain)
			require.Equal(t, 1.0, want[1], "a weight with no gradient stays")
			requireNear(t, fmt.Sprint(dt), dt, run(scaled), want, 0)
		}
	})
}

// With no epsilon a norm does not depend on the scale of a row, and its gradient is inversely proportional to it.
func TestNormsOfRowsWhoseSquaresLeaveTheirType(t *testing.T) {
	exponents := map[tensor.Dtype][]int{
		tensor.Float32: {0, 60, 66, 100, 126, -66, -100}, half.BFloat16: {0, 60, 66, 100, 126, -66, -100}, tensor.Float64: {0, 66, 508, 514, 1022, -520, -900},
	}
	norms := map[string]func(in []*node, epsilon float64) (*node, error){
		"RMSNorm":   func(in []*node, epsilon float64) (*node, error) { return ops.RMSNorm(in[0], in[1], epsilon) },
		"LayerNorm": func(in []*node, epsilon float64) (*node, error) { return ops.LayerNorm(in[0], in[1], nil, epsilon) },
	}
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for name, norm := range norms {
			for dt, exponents := range exponents {
				for _, width := range []int{5, 64, 2056} {
					rows, r := len(exponents), seeded(width)
					x := rounded(dt, mapped(make([]float64, rows*width), func(int, float64) float64 { return 7*r.Float64() - 3.5 }))
					gain, dy := randomValue(r, dt, 1, width), rounded(dt, normals(r, len(x), 64))
					byRow := func(values []float64) []float64 {
						return mapped(values, func(i int, v float64) float64 { return math.Ldexp(v, exponents[i/width]) })
					}
					run := func(x []float64, epsilon float64) outcome {
						return trial{inputs: []gorgonia.Value{valueOf(dt, x, rows, width), gain}, wrt: 2, upstream: [][]float64{dy}, build: func(in []*node) []*node {
							return []*node{must(norm(in, epsilon))}
						}}.run(t, b)
					}
					got, want, what := run(byRow(x), 0), run(x, 0), fmt.Sprint(name, " ", dt, " ", width)
					requireNear(t, what, dt, floats(got.outputs[0]), floats(want.outputs[0]), 0)
					requireNear(t, what+" dx", dt, byRow(floats(got.grads[0])), floats(want.grads[0]), 0)
					requireNear(t, what+" dGain", dt, floats(got.grads[1]), floats(want.grads[1]), 0)
					// An epsilon is nothing beside a large row.
					large := floats(run(byRow(x), 1e-5).outputs[0])[width : 5*width]
					requireNear(t, what+" with epsilon", dt, large, floats(want.outputs[0])[width:5*width], 0)
				}
			}
		}
	})
}

func TestLayerNormOfAConstantRowIsZeroAtAnySize(t *testing.T) {
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for _, epsilon := range []float64{1e-5, 1e-35} {
			x := valueOf(tensor.Float32, []float64{0, 0, 1e20, 1e20, -3e38, -3e38}, 3, 2)
			got := trial{inputs: []gorgonia.Value{x, valueOf(tensor.Float32, []float64{1, 1}, 2)}, upstream: [][]float64{repeated(1, 6)}, build: func(in []*node) []*node {
				return []*node{must(ops.LayerNorm(in[0], in[1], nil, epsilon))}
			}}.run(t, b)
			requireSame(t, repeated(0, 6), floats(got.outputs[0]))
			requireSame(t, repeated(0, 6), floats(got.grads[0]))
		}
	})
}

// overflowingRows are enough for the sum of their losses to overflow, where the mean does not.
const overflowingRows = 12

// maskedByLowest is a smoothed loss with all classes but the last two at the lowest finite number.
func maskedByLowest(dt tensor.Dtype, classes int) lossCase {
	const rows = overflowingRows
	row := append(repeated(-largestFinite[dt], classes-2), 1, 2)
	c := lossCase{lossSpec: defaultLoss(slices.Repeat([]int{classes - 2}, rows)...), logits: valueOf(dt, slices.Repeat(row, rows), rows, classes)}
	c.smoothing = 0.25
	return c
}

// requireLossAtAnySize takes the true loss from its caller, because the reference overflows.
func (c lossCase) requireLossAtAnySize(t *testing.T, got gorgonia.Value, want float64) {
	t.Helper()
	require.False(t, math.IsInf(want, 0))
	requireNear(t, c.String(), value.Compute(c.logits.Dtype()), floats(got), []float64{want}, 0)
}

func TestLabelSmoothingBesideTheLowestFiniteNumber(t *testing.T) {
	const rows = overflowingRows
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for dt, most := range largestFinite {
			for _, classes := range []int{5, 300, 4099} {
				for _, plan := range []ops.Plan{ops.PlanAuto, ops.PlanOnline, ops.PlanSplit, ops.PlanThreePass} {
					check := func(c lossCase, want float64) {
						run := c.trial()
						run.plan = plan
						got := run.run(t, b)
						c.requireLossAtAnySize(t, got.outputs[0], want)
						requireLossGradient(t, c.String(), dt, floats(got.grads[0]), c.want().dx)
					}
					c := maskedByLowest(dt, classes)
					want := most * c.smoothing * (float64(classes-2) / float64(classes))
					check(c, want)

					c.weights = repeated(0.5, classes)
					check(c, want)

					c = maskedByLowest(dt, classes)
					c.labels, c.probabilities = nil, slices.Repeat(append(repeated(0, classes-1), 1), rows)
					check(c, want)

					// A row that is all masked is uniform.
					c = maskedByLowest(dt, classes)
					c.logits = valueOf(dt, repeated(-most, rows*classes), rows, classes)
					check(c, math.Log(float64(classes)))
				}
			}
			// Even a logit's distance from the maximum overflows.
			c := lossCase{lossSpec: defaultLoss(0), logits: valueOf(dt, []float64{-most, most}, 1, 2)}
			c.smoothing, c.scale = 0.5, 0.5
			got := c.trial().run(t, b)
			c.requireLossAtAnySize(t, got.outputs[0], 0.75*most)
			requireLossGradient(t, c.String(), dt, floats(got.grads[0]), []float64{-0.375, 0.375})
		}
	})
}

func TestLinearAndShardedLossesBesideTheLowestFiniteNumber(t *testing.T) {
	const rows, classes, hidden = overflowingRows, 40, 8
	onRanks(t, []int{2}, func(w *dist.World) {
		all := meshes(w)
		onEach(t, rankBackends(fastest()), func(t *testing.T, b backend) {
			for _, dt := range []tensor.Dtype{tensor.Float32, tensor.Float64, half.BFloat16} {
				c := maskedByLowest(dt, classes)
				want, labels := largestFinite[dt]*c.smoothing*((classes-2.0)/classes), labelsOf(c.labels, rows)
				linear := linearLossCase{lossCase: c, x: repeated(1, rows*hidden), w: repeated(0, classes*hidden), bias: floats(c.logits)[:classes], hidden: hidden, limit: 1 << 20}
				c.requireLossAtAnySize(t, linear.trial().run(t, b).outputs[0], want)
				for _, m := range all {
					p, in := get(m.Partition(c.logits.Shape(), dist.Spec{"dp", "tp"})), linear.inputs()
					got := trial{inputs: []gorgonia.Value{get(p.Shard(c.logits)), cut(m, labels, "dp")}, build: func(in []*node) []*node {
						return []*node{must(p.CrossEntropy(in[0], in[1], c.options()...))}
					}}.run(t, b)
					c.requireLossAtAnySize(t, got.outputs[0], want)
					requireShard(t, "the gradient", p, got.grads[0], valueOf(dt, c.want().dx, rows, classes))

					got = trial{inputs: []gorgonia.Value{cut(m, in[0], "dp"), cut(m, in[1], "tp"), cut(m, in[2], "tp"), cut(m, labels, "dp")}, wrt: 3, build: func(in []*node) []*node {
						return []*node{must(p.LinearCrossEntropy(in[0], in[1], in[3], append(c.options(), ops.WithBias(in[2]))...))}
					}}.run(t, b)
					c.requireLossAtAnySize(t, got.outputs[0], want)
				}
			}
		})
	})
}

func TestNestedLogSumExpOfARowOfMinusInfinity(t *testing.T) {
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		for _, dt := range allTypes {
			for _, width := range []int{2, 70, 2100} {
				if isHalf(dt) && b.lisp {
					continue
				}
				x := valueOf(dt, slices.Concat(repeated(-inf, width), normals(seeded(1), width, 1), repeated(-inf, width)), 3, width)
				for axis, x := range []gorgonia.Value{transposed(x), x} {
					got := trial{inputs: []gorgonia.Value{x}, build: one(func(x *node) (*node, error) {
						return ops.LogSumExp(must(ops.LogSumExp(x, axis)), 0)
					})}.run(t, b)
					y, dx := logSumExpReference(floats(x), [][]float64{{1}})
					requireClose(t, "the result", value.Compute(dt), floats(got.outputs[0]), y[0])
					requireClose(t, fmt.Sprint(dt, width, axis), dt, floats(got.grads[0]), dx)
				}
			}
		}
	})
}

func TestActivationsHaveTheirLimitsAtTheInfinities(t *testing.T) {
	const repeats = 23 // so that each value visits whole vectors and a ragged end
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for _, dt := range allTypes {
			most := 65504.0
			if dt != half.Float16 {
				most = largestFinite[dt]
			}
			x := slices.Repeat([]float64{-inf, -most, most, inf, nan}, repeats)
			n := len(x)
			run := func(op blockOp, inputs ...gorgonia.Value) []gorgonia.Value {
				return trial{inputs: inputs, wrt: len(inputs), upstream: [][]float64{repeated(-0.5, n)}, build: func(in []*node) []*node {
					return []*node{must(op.fused(in...))}
				}}.run(t, b).results()
			}
			got := slices.Concat(run(blockOps[2], valueOf(dt, x, n)), run(blockOps[3], valueOf(dt, x, n), valueOf(dt, repeated(0.25, n), n)))
			for i, want := range [][]float64{
				{0, 0, most, inf, nan}, {0, 0, -0.5, -0.5, nan}, // GELU and its gradient
				{0, 0, most / 4, inf, nan}, {0, 0, -0.125, -0.125, nan}, {0, 0, -most / 2, -inf, nan}, // SwiGLU and its two
			} {
				requireWithin(t, fmt.Sprint(dt, " result ", i), floats(got[i]), slices.Repeat(want, repeats), func(int) float64 { return 0 })
			}
		}
	})
}
