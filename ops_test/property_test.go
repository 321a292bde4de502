package ops_test

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/ops"
)

var draws = flag.Int("draws", 40, "how many random cases of each op to try")

// dice draws the parts of a case.
type dice struct {
	*rand.Rand
	dt tensor.Dtype
}

func oneOf[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

// size is small, or near the length of a vector or a tile.
func (d dice) size(most int) int {
	return min(max(oneOf(d, 1, 2, 4, 8, 16, 32, 64, 128, 256, 2048)+d.IntN(3)-1, 1), 1+d.IntN(2*most), most)
}

func (d dice) shape(leastRank int) []int {
	shape := mappedInts(leastRank+d.IntN(5-leastRank), func(int) int { return 1 + d.IntN(4) })
	shape[len(shape)-1] = d.size(300)
	long := d.IntN(len(shape))
	if d.IntN(3) == 0 || kernel.Product(shape) == 1 {
		shape[long] = 1 + d.size(70)
	}
	return shape
}

// spoil now and then replaces a few elements of v by special values.
func (d dice) spoil(v gorgonia.Value, specials ...float64) gorgonia.Value {
	b := value.Storage(v).As(value.TypeOf(v.Dtype()))
	for range oneOf(d, 0, 1, 3) {
		b.SetFloat(d.IntN(b.Len), oneOf(d, specials...))
	}
	return v
}

// disguise gives v as it is, as a lazy transpose, or as some columns of a wider tensor.
func (d dice) disguise(v gorgonia.Value) gorgonia.Value {
	shape := v.Shape()
	if _, isTensor := v.(*tensor.Dense); !isTensor || slices.Contains(shape, 1) || d.IntN(3) == 0 {
		return v
	}
	last, elements := len(shape)-1, kernel.Elements[byte](packed(v))
	size, transposed := len(elements)/v.Size(), last > 0 && d.IntN(2) == 0
	stored, place := shape.Clone(), func(i int) int { return i/shape[last]*(shape[last]+3) + 1 + i%shape[last] }
	stored[last] += 3
	if transposed {
		stored, place = slices.Concat(shape[last:], shape[:last]), func(i int) int { return i%shape[last]*(v.Size()/shape[last]) + i/shape[last] }
	}
	spec := value.Spec{Dtype: v.Dtype(), Shape: stored}
	memory := spec.NewHost()
	poison(memory)
	for i := range v.Size() {
		copy(kernel.Elements[byte](memory)[place(i)*size:], elements[i*size:][:size])
	}
	whole := spec.Wrap(memory).(*tensor.Dense)
	if transposed {
		return get(whole, whole.T(append(mappedInts(last, func(i int) int { return i + 1 }), 0)...))
	}
	return get(whole.Slice(append(make([]tensor.Slice, last), gorgonia.S(1, 1+shape[last]))...)).(*tensor.Dense)
}

// withBounds pairs an op's results with their true values and bounds, of which there may be more.
func withBounds(got []gorgonia.Value, want, bounds [][]float64) (results []bounded) {
	for i, v := range got {
		results = append(results, bounded{v, want[i], bounds[i]})
	}
	return results
}

func (o outcome) results() []gorgonia.Value { return slices.Concat(o.outputs, o.grads) }

// withoutRounding is a property that checks its results itself, since they are exact or take only a few steps.
func withoutRounding(check func(t *testing.T, b backend, d dice)) func(*testing.T, backend, dice) []bounded {
	return func(t *testing.T, b backend, d dice) []bounded {
		check(t, b, d)
		return nil
	}
}

// properties each draw a case and run it.
var properties = map[string]func(t *testing.T, b backend, d dice) []bounded{
	"softmax family": func(t *testing.T, b backend, d dice) []bounded {
		shape, op := d.shape(1), oneOf(d, family...)
		x := d.spoil(randomValue(d.Rand, d.dt, 2, shape...), nan, inf, -inf, 6e4, -6e4)
		c, lines := op.trial(x, d.IntN(2*len(shape))-len(shape))
		t.Log(op.name, d.dt, lines)
		before := floats(x)
		got := c.run(t, b)
		requireSame(t, before, floats(x))
		outputs, dx := op.reference.along(lines, before, c.upstream)
		ofOutputs, ofDX := arithmeticOf(d.dt, b).familyBounds(op).along(lines, before, c.upstream)
		return withBounds(got.results(), append(outputs, dx), append(ofOutputs, ofDX))
	},
	"sparsemax": sparseMaxProperty,
	"scaled softmax": func(t *testing.T, b backend, d dice) []bounded {
		c := randomMaskCase(d.Rand, d.dt, d.shape(2))
		d.spoil(c.x, nan, 1e3, -1e3)
		t.Log(c)
		run := c.trial()
		y, dx := c.reference(0, floats(c.x), run.upstream[0])
		ofY, ofDX := arithmeticOf(d.dt, b).maskedBounds(c, run.upstream[0])
		return withBounds(run.run(t, b).results(), [][]float64{y, dx}, [][]float64{ofY, ofDX})
	},
	"cross-entropy": func(t *testing.T, b backend, d dice) []bounded {
		c := randomLoss(d.Rand, d.dt, d.shape(1))
		c.inPlace = d.IntN(2) == 0
		if c.lse == nil && c.cap == 0 {
			d.spoil(c.logits, nan, 64, -64)
		}
		t.Log(c)
		got, want := c.trial().run(t, b), c.want()
		ofOutputs, dx := arithmeticOf(d.dt, b).lossBounds(c)
		outputs := withBounds(got.outputs, [][]float64{want.loss, want.zLoss, want.lse}, ofOutputs[:])
		return append(outputs, bounded{got.grads[0], want.dx, errorsOf(dx)})
	},
	"linear cross-entropy": func(t *testing.T, b backend, d dice) []bounded {
		c := randomLinearLoss(d.Rand, d.dt, d.size(20), d.shape(2)...)
		t.Log(c.lossCase, "hidden", c.hidden)
		want, rows, classes := c.want(), len(c.labels), c.classes()
		return withBounds(c.trial().run(t, b).results(), [][]float64{
			want.loss,
			product(rows, c.hidden, classes, want.dx, classes, 1, c.w, c.hidden, 1),
			product(classes, c.hidden, rows, want.dx, 1, classes, c.x, c.hidden, 1),
			product(1, classes, rows, []float64{1}, 0, 0, want.dx, classes, 1),
		}, arithmeticOf(d.dt, b).linearLossBounds(c))
	},
	"divergence": func(t *testing.T, b backend, d dice) []bounded {
		shape := d.shape(2)
		student, teacher := d.spoil(randomValue(d.Rand, d.dt, 2, shape...), 20, -20), d.spoil(randomValue(d.Rand, d.dt, 2, shape...), nan, -inf, 20)
		weights, scale := rounded(value.Compute(d.dt), normals(d.Rand, kernel.Product(shape[:len(shape)-1]), 1)), oneOf(d, 1, 0.5)
		t.Log(d.dt, shape, "scale", scale)
		o := trial{inputs: []gorgonia.Value{student, teacher}, wrt: 2, upstream: [][]float64{weights}, build: divergenceOf(ops.WithReduction(ops.ReduceNone), ops.WithLogitScale(scale))}.run(t, b)
		losses, dStudent, dTeacher := divergenceReference(floats(student), floats(teacher), weights, scale)
		bounds := arithmeticOf(d.dt, b).divergenceBounds(floats(student), floats(teacher), weights, scale)
		return withBounds(o.results(), [][]float64{losses, dStudent, dTeacher}, bounds[:])
	},
	"divergence with options":    divergenceProperty,
	"linear divergence":          linearDivergenceProperty,
	"linear loss with its parts": linearPartsProperty,
	"target gradient":            withoutRounding(verifyTargetGradient),
	"DPO":                        withoutRounding(verifyDPO),
	"GRPO":                       withoutRounding(verifyGRPO),
	"segments": withoutRounding(func(t *testing.T, b backend, d dice) {
		randomSegments(d.Rand, d.dt, []int{0, d.size(70), d.size(70)}, []int{d.size(140), 1 + d.size(140)}).verify(t, []backend{b})
	}),
	"attention": func(t *testing.T, b backend, d dice) []bounded {
		c := attentionCase{
			dt: d.dt, batch: 1 + d.IntN(2), keyHeads: 1 + d.IntN(2), queries: d.size(70), keys: d.size(140), dim: 1 + d.size(70),
			scale: oneOf(d, 0, 0.125), causal: oneOf(d, "", "top left", "bottom right"),
		}
		c.heads = c.keyHeads * (1 + d.IntN(2))
		if c.causal == "bottom right" {
			c.keys = max(c.keys, c.queries)
		}
		c.hideShape, c.addShape = oneOf(d, nil, []int{c.batch, 1, 1, c.keys}), oneOf(d, nil, []int{1, c.heads, c.queries, c.keys})
		c = c.drawn(d.Int())
		t.Log(c)
		want, bounds := c.reference(), arithmeticOf(d.dt, b).attentionBounds(c)
		return withBounds(c.trial().run(t, b).results(), want[:], bounds[:])
	},
	"block": func(t *testing.T, b backend, d dice) []bounded {
		op, seed, rows, width := oneOf(d, blockOps...), d.Int(), d.size(40), 2+2*d.size(300)
		inputs := op.inputs(seed, d.dt, rows, width)
		d.spoil(inputs[0], nan, 30, -30)
		t.Log(op.name, d.dt, rows, width)
		var in [][]float64
		for _, v := range inputs {
			in = append(in, floats(v))
		}
		dy := rounded(d.dt, normals(d.Rand, len(in[0]), 1))
		o := trial{inputs: inputs, wrt: len(inputs), upstream: [][]float64{dy}, build: func(in []*node) []*node { return []*node{must(op.fused(in...))} }}.run(t, b)
		for i, v := range inputs {
			requireSame(t, in[i], floats(v))
		}
		return withBounds(o.results(), op.reference(in, dy, rows, width), arithmeticOf(d.dt, b).blockBounds(op, in, dy, rows, width))
	},
	"cast and reshape": withoutRounding(func(t *testing.T, b backend, d dice) {
		x, to := d.spoil(randomValue(d.Rand, d.dt, 100, d.shape(1)...), nan, inf, -inf, 1e-7, 7e4), oneOf(d, allTypes...)
		dy := dyadic(1, x.Size())
		o := trial{inputs: []gorgonia.Value{x}, upstream: [][]float64{dy}, build: one(func(x *node) (*node, error) {
			return ops.Cast(must(ops.Reshape(x, []int{-1, 1})), to)
		})}.run(t, b)
		requireSame(t, rounded(to, floats(x)), floats(o.outputs[0]))
		requireSame(t, dy, floats(o.grads[0]))
	}),
	"dropout": withoutRounding(func(t *testing.T, b backend, d dice) {
		x, seed, rate := d.spoil(randomValue(d.Rand, d.dt, 1, d.shape(1)...), nan, inf), d.Int(), oneOf(d, 0.5, 0.75)
		o := trial{inputs: []gorgonia.Value{x, gorgonia.NewI(seed)}, upstream: [][]float64{repeated(1, x.Size())}, build: func(in []*node) []*node {
			return []*node{must(ops.Dropout(in[0], rate, in[1]))}
		}}.run(t, b)
		factors := keptByDropout(x.Size(), rate, uint64(seed), 0)
		requireSame(t, factors, floats(o.grads[0]))
		requireSame(t, mapped(floats(x), func(i int, v float64) float64 { return map[bool]float64{true: v * factors[i]}[factors[i] != 0] }), floats(o.outputs[0]))
	}),
}

// drawCase runs the case of a property that a seed gives, in the type that it gives.
func drawCase(t *testing.T, b backend, property string, seed int) []bounded {
	t.Helper()
	b.disguise = dice{Rand: seeded(-seed)}.disguise
	return properties[property](t, b, dice{seeded(seed), allTypes[seed%len(allTypes)]})
}

func TestEveryOpOnRandomShapesViewsTypesOptionsAndSpecialValues(t *testing.T) {
	onEach(t, append(kernelBackends(), planned, simulated), func(t *testing.T, b backend) {
		for _, name := range slices.Sorted(maps.Keys(properties)) {
			largestShares := make([]float64, len(allTypes))
			for seed := range seeds(b, *draws) {
				t.Run(fmt.Sprint(name, " ", seed), func(t *testing.T) {
					for i, r := range drawCase(t, b, name, seed) {
						require.Len(t, floats(r.got), len(r.want))
						at, share := r.worst()
						require.LessOrEqual(t, share, 1.0, "result %d, element %d: got %v, want %v within %v", i, at, floats(r.got)[at], r.want[at], r.bounds[at])
						largestShares[seed%len(allTypes)] = max(largestShares[seed%len(allTypes)], share)
					}
				})
			}
			t.Logf("%s: %d draws; in %v an error took at most %.3f of its bound", name, seeds(b, *draws), allTypes, largestShares)
		}
	})
}

// skewed is set with one kernel's results too large by a share.
func skewed[T simd.Float](set simd.Set[T], name string, share T) *simd.Set[T] {
	skew := func(right func(*simd.Tile[T]), lines func(*simd.Tile[T]) int) func(*simd.Tile[T]) {
		return func(t *simd.Tile[T]) {
			right(t)
			if t.Out == nil {
				for i := range lines(t) {
					t.Acc[i] += share * t.Acc[i]
				}
				return
			}
			for i := range t.Rows * t.Cols {
				at := i/t.Cols*t.Stride + i%t.Cols
				t.Out[at] += share * t.Out[at]
			}
		}
	}
	k := reflect.ValueOf(&set).Elem().FieldByName(name).Addr().Interface().(*simd.Kernel[T])
	*k = simd.Kernel[T]{
		Rows:    skew(k.Rows, func(t *simd.Tile[T]) int { return t.Rows }),
		Columns: skew(k.Columns, func(t *simd.Tile[T]) int { return t.Cols }),
	}
	return &set
}

// Each fault is smaller than the fixed tolerances of the other tests, and in a half type is a small part of one unit.
func TestErrorBoundsCatchAKernelThatIsSlightlyWrong(t *testing.T) {
	shares := []float64{4e-6, 2e-14, 0x1p-13, 0x1p-10} // for each of allTypes
	for _, c := range []struct{ property, kernel string }{
		{"softmax family", "ExpStore"}, {"softmax family", "Product"}, {"softmax family", "ExpAffine"},
		{"sparsemax", "Excess"}, {"sparsemax", "Kept"},
		{"scaled softmax", "Affine"}, {"scaled softmax", "KeptProduct"},
		{"cross-entropy", "Affine"}, {"cross-entropy", "Tanh"}, {"linear cross-entropy", "Affine"},
		{"divergence", "Combine"}, {"divergence", "Gap"}, {"divergence with options", "Combine"}, {"linear divergence", "Combine"},
		{"attention", "ExpStore"}, {"attention", "ExpAffine"},
		{"block", "Affine"}, {"block", "GELU"}, {"block", "GELUGrad"}, {"block", "SwiGLU"}, {"block", "SwiGLUGrad"},
	} {
		for first, dt := range allTypes {
			t.Run(fmt.Sprint(c.property, " ", c.kernel, " ", dt), func(t *testing.T) {
				isa := *fastest()[0].isa
				isa.Float32, isa.Float64 = skewed(*isa.Float32, c.kernel, float32(shares[first])), skewed(*isa.Float64, c.kernel, shares[first])
				defer cpu.Force(isa)()
				for seed := first; seed < 400; seed += len(allTypes) {
					for _, r := range drawCase(t, plainTape, c.property, seed) {
						if _, share := r.worst(); share > 1 {
							t.Log("caught by seed", seed)
							return
						}
					}
				}
				t.Error("no draw caught it")
			})
		}
	}
}

// Arguments that are drawn apart seldom fit. Then the op must say so by name, and otherwise it must run.
func TestEveryOpRunsOrRefusesAnyArguments(t *testing.T) {
	calls := map[string]func(a, b, c *node, n int) (*node, error){
		"SoftMax":            func(a, _, _ *node, n int) (*node, error) { return ops.SoftMax(a, n) },
		"SparseMax":          func(a, _, _ *node, n int) (*node, error) { return ops.SparseMax(a, n) },
		"LogSumExp":          func(a, _, _ *node, n int) (*node, error) { return ops.LogSumExp(a, n) },
		"ScaledSoftMax":      func(a, b, _ *node, n int) (*node, error) { return ops.ScaledSoftMax(a, float64(n), ops.WithMask(b)) },
		"CrossEntropy":       func(a, b, _ *node, _ int) (*node, error) { return ops.CrossEntropy(a, b) },
		"KLDivergence":       func(a, b, _ *node, _ int) (*node, error) { return ops.KLDivergence(a, b) },
		"LinearCrossEntropy": func(a, b, c *node, _ int) (*node, error) { return ops.LinearCrossEntropy(a, b, c) },
		"JSDivergence": func(a, b, c *node, n int) (*node, error) {
			return ops.JSDivergence(a, b, float64(n)/2, ops.WithLabels(c))
		},
		"LinearJSDivergence": func(a, b, c *node, n int) (*node, error) { return ops.LinearJSDivergence(a, b, c, b, float64(n)/2) },
		"SegmentMatMul":      func(a, b, c *node, _ int) (*node, error) { return ops.SegmentMatMul(a, b, c) },
		"Attention":          func(a, b, c *node, _ int) (*node, error) { return ops.Attention(a, b, c) },
		"LayerNorm":          func(a, b, c *node, n int) (*node, error) { return ops.LayerNorm(a, b, c, float64(n)) },
		"SwiGLU":             func(a, b, _ *node, _ int) (*node, error) { return ops.SwiGLU(a, b) },
		"Add":                func(a, b, _ *node, _ int) (*node, error) { return ops.Add(a, b) },
		"GELU":               func(a, _, _ *node, _ int) (*node, error) { return ops.GELU(a) },
		"Dropout":            func(a, b, _ *node, n int) (*node, error) { return ops.Dropout(a, float64(n)/2, b) },
		"Rotary":             func(a, _, _ *node, n int) (*node, error) { return ops.Rotary(a, 100, n) },
		"RotaryAt":           func(a, b, c *node, _ int) (*node, error) { return ops.RotaryAt(a, b, c) },
		"DocumentPositions":  func(a, _, _ *node, _ int) (*node, error) { return ops.DocumentPositions(a) },
		"GeGLUTanh":          func(a, b, _ *node, _ int) (*node, error) { return ops.GeGLUTanh(a, b) },
		"SplitHeads":         func(a, _, _ *node, n int) (*node, error) { return ops.SplitHeads(a, n) },
		"MergeHeads":         func(a, _, _ *node, _ int) (*node, error) { return ops.MergeHeads(a) },
		"Reshape":            func(a, _, _ *node, n int) (*node, error) { return ops.Reshape(a, []int{n, -1}) },
		"Cast":               func(a, b, _ *node, _ int) (*node, error) { return ops.Cast(a, b.Dtype()) },
	}
	for name, call := range calls {
		built := 0
		for seed := range 50 * *draws {
			d, g := dice{seeded(seed), allTypes[seed%4]}, gorgonia.NewGraph()
			side, rank := 1+d.IntN(2), d.IntN(5)
			ranks := oneOf(d, []int{rank, rank, rank}, []int{2, 1, 1}, []int{2, 2, 1}, []int{2, 3, 1}, []int{rank, d.IntN(4), d.IntN(4)})
			argument := func(i int) *node {
				spec := value.Spec{Dtype: oneOf(d, d.dt, d.dt, d.dt, tensor.Int, tensor.Int, tensor.Float32, tensor.Bool)}
				spec.Shape = mappedInts(ranks[i], func(int) int { return oneOf(d, side, side, side, side, side, 3) })
				return leaf(g, fmt.Sprint(i), spec.Wrap(spec.NewHost()))
			}
			_, err := call(argument(0), argument(1), argument(2), d.IntN(5)-2)
			if err == nil {
				built, err = built+1, gorgonia.NewTapeMachine(g).RunAll()
			}
			if err != nil {
				require.ErrorContains(t, err, "ops."+name+": ", "seed %d", seed)
				require.NotContains(t, err.Error(), "internal error", "seed %d", seed)
			}
		}
		require.Positive(t, built, name)
	}
}
