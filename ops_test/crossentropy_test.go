package ops_test

import (
	"fmt"
	"math"
	"math/bits"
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
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// lossCase is a cross-entropy to run.
type lossCase struct {
	lossSpec
	logits         gorgonia.Value
	upstream       []float64 // nil makes the loss the cost itself
	lse            []float64
	parts, inPlace bool
	wideLabels     bool // probabilities are float32 where the logits are half
}

func (s lossSpec) options() []ops.LossOption {
	opts := []ops.LossOption{
		ops.WithLabelSmoothing(s.smoothing), ops.WithLogitScale(s.scale), ops.WithZLoss(s.zLoss),
		ops.WithSoftCap(s.cap), ops.WithReduction(s.reduction),
	}
	if s.labels != nil {
		opts = append(opts, ops.WithIgnoreIndex(s.ignore))
	}
	return opts
}

func (c lossCase) classes() int { return c.logits.Shape()[c.logits.Shape().Dims()-1] }

func (c lossCase) rowShape() []int { return c.logits.Shape()[:c.logits.Shape().Dims()-1] }

// allOptions adds those that are nodes.
func (c lossCase) allOptions(x *node) []ops.LossOption {
	g, dt, opts := x.Graph(), x.Dtype(), c.options()
	if c.weights != nil {
		opts = append(opts, ops.WithClassWeights(leaf(g, "weights", valueOf(dt, c.weights, c.classes()))))
	}
	if c.lse != nil {
		opts = append(opts, ops.WithLSE(leaf(g, "lse", valueOf(value.Compute(dt), c.lse, c.rowShape()...))))
	}
	if c.inPlace {
		opts = append(opts, ops.WithInPlaceBackward())
	}
	return opts
}

func (c lossCase) build(in []*node) ([]*node, error) {
	opts := c.allOptions(in[0])
	if c.parts {
		parts, err := ops.CrossEntropyParts(in[0], in[1], opts...)
		return []*node{parts.Loss, parts.ZLoss, parts.LSE}, err
	}
	loss, err := nn.CrossEntropyLoss{Labels: in[1], Options: opts}.Forward(in[0])
	return []*node{loss}, err
}

func (c lossCase) trial() trial {
	if c.inPlace {
		return c.trialOf(clone(c.logits))
	}
	return c.trialOf(c.logits)
}

func (c lossCase) trialOf(logits gorgonia.Value) trial {
	var labels gorgonia.Value
	switch {
	case c.labels == nil && c.wideLabels:
		labels = valueOf(value.Compute(logits.Dtype()), c.probabilities, logits.Shape()...)
	case c.labels == nil:
		labels = valueOf(logits.Dtype(), c.probabilities, logits.Shape()...)
	case len(c.rowShape()) == 0:
		labels = gorgonia.NewI(c.labels[0])
	default:
		labels = labelsOf(c.labels, c.rowShape()...)
	}
	t := trial{inputs: []gorgonia.Value{logits, labels}, build: func(in []*node) []*node {
		outputs, err := c.build(in)
		must(outputs[0], err)
		return outputs
	}}
	if c.upstream != nil {
		t.upstream = [][]float64{c.upstream}
	}
	return t
}

func (c lossCase) want() lossResult {
	upstream := c.upstream
	if upstream == nil {
		upstream = []float64{1}
	}
	return c.reference(floats(c.logits), c.classes(), upstream)
}

func (c lossCase) String() string {
	return fmt.Sprintf("%v %v smoothing=%v scale=%v z=%v cap=%v reduction=%v weights=%v probabilities=%v lse=%v inPlace=%v direct=%v",
		c.logits.Dtype(), c.logits.Shape(), c.smoothing, c.scale, c.zLoss, c.cap, c.reduction,
		c.weights != nil, c.labels == nil, c.lse != nil, c.inPlace, c.upstream == nil)
}

func (c lossCase) verify(t *testing.T, b backend, adjust ...func(*trial)) outcome {
	t.Helper()
	run := c.trial()
	for _, change := range adjust {
		change(&run)
	}
	got, want, dt := run.run(t, b), c.want(), c.logits.Dtype()
	what := fmt.Sprintf("%v, plan %v, offline %v", c, run.plan, run.offline)
	for i, part := range [][]float64{want.loss, want.zLoss, want.lse}[:len(got.outputs)] {
		require.Equal(t, value.Compute(dt), got.outputs[i].Dtype())
		requireClose(t, fmt.Sprint(what, ", output ", i), value.Compute(dt), floats(got.outputs[i]), part)
	}
	requireLossGradient(t, what, dt, floats(got.grads[0]), want.dx)
	return got
}

func requireLossGradient(t *testing.T, what string, dt tensor.Dtype, got, want []float64) {
	t.Helper()
	if !isHalf(dt) {
		requireClose(t, what+", gradient", dt, got, want)
		return
	}
	relative, twoUnits := map[tensor.Dtype]float64{half.Float16: 1e-3, half.BFloat16: 8e-3}[dt], 2*ulp(dt, largest(want))
	if largest(want) < 1e-14 { // all is zero, so there is no scale; grad.Compare has the same rule
		twoUnits = 1e-6
	}
	requireWithin(t, what+", gradient", got, want, func(i int) float64 { return min(1e-4+relative*math.Abs(want[i]), twoUnits) })
}

// exact draws numbers in [0, 1) that every float type holds.
func exact(r *rand.Rand, n int) []float64 {
	return mapped(make([]float64, n), func(int, float64) float64 { return float64(r.IntN(128)) / 128 })
}

func randomLoss(r *rand.Rand, dt tensor.Dtype, shape []int) lossCase {
	choose := func(values ...float64) float64 { return values[r.IntN(len(values))] }
	c := lossCase{logits: randomValue(r, dt, 3, shape...), parts: r.IntN(2) == 0, inPlace: r.IntN(2) == 0}
	c.lossSpec = lossSpec{
		smoothing: choose(0, 0, 0.1, 1), scale: choose(1, 1, 0.7, -2), zLoss: choose(0, 0.01), cap: choose(0, 0, 4, 30),
		reduction: ops.Reduction(r.IntN(3)), ignore: int(choose(-100, 0)),
	}
	rows, classes := kernel.Product(c.rowShape()), c.classes()
	if r.IntN(4) == 0 {
		// Each row adds up to about 1, and on purpose not exactly.
		c.probabilities = mapped(exact(r, rows*classes), func(_ int, v float64) float64 { return math.Ldexp(v, 2-bits.Len(uint(classes))) })
		c.wideLabels = r.IntN(2) == 0
		if !c.wideLabels {
			c.probabilities = rounded(dt, c.probabilities)
		}
	} else {
		for row := range rows {
			c.labels = append(c.labels, r.IntN(classes))
			if row%3 == 1 {
				c.labels[row] = c.ignore
			}
		}
	}
	if r.IntN(2) == 0 {
		c.weights = exact(r, classes)
	}
	if c.reduction == ops.ReduceNone {
		c.upstream = floats(randomValue(r, dt, 1, rows))
	} else if r.IntN(2) == 0 {
		c.upstream = []float64{-1.5}
	}
	if c.scale == 1 && c.cap == 0 && r.IntN(2) == 0 {
		c.lse = c.want().lse
	}
	return c
}

func TestCrossEntropyWithRandomOptions(t *testing.T) {
	shapes := [][]int{{7}, {1, 3}, {5, 2}, {6, 10}, {2, 3, 37}, {4, 513}, {3, 4099}, {300, 70}}
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		for seed := range seeds(b, 320) {
			randomLoss(seeded(seed), allTypes[seed%4], shapes[seed/4%len(shapes)]).verify(t, b)
		}
	})
}

func TestCrossEntropyOfLongRowsWithRandomOptions(t *testing.T) {
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for seed := range 48 {
			randomLoss(seeded(seed), allTypes[seed%4], []int{1 + seed%3, 70001}).verify(t, b)
		}
	})
}

func TestCrossEntropyBeyondTheCache(t *testing.T) {
	heavy(t)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(streamingWorkers))
	onEach(t, kernelBackends()[1:], func(t *testing.T, b backend) {
		r := seeded(1)
		c := lossCase{lossSpec: defaultLoss(r.Perm(140)...), logits: randomValue(r, tensor.Float32, 2, 140, 50257)}
		c.verify(t, b)
		c.inPlace = true
		c.verify(t, b)
		c.inPlace, c.smoothing, c.upstream = false, 0.1, []float64{3}
		c.verify(t, b)
	})
}

// gridCases are the options of the grid, without data.
func gridCases() (cases []lossCase) {
	for i := range 1 << 6 {
		on := func(bit int) bool { return i>>bit&1 == 1 }
		c := lossCase{lossSpec: defaultLoss(), parts: on(0), inPlace: on(1)}
		c.reduction, c.smoothing, c.zLoss = ops.ReduceNone, 0.9*truth(on(3)), 1e-2*truth(on(4))
		if on(2) {
			c.lse = []float64{}
		}
		if on(5) {
			c.scale = 0.7
		}
		cases = append(cases, c)
	}
	return cases
}

func TestCrossEntropyGrid(t *testing.T) {
	heavy(t)
	for _, dt := range append([]tensor.Dtype{tensor.Float32}, halfTypes...) {
		rowCounts := []int{13}
		if *large && isHalf(dt) {
			rowCounts = append(rowCounts, 4*1024, 4*4096)
		} else if *large {
			rowCounts = append(rowCounts, 1024, 4096)
		}
		for _, rows := range rowCounts {
			for _, classes := range []int{50257, 128256} {
				t.Run(fmt.Sprintf("%v-%dx%d", dt, rows, classes), func(t *testing.T) { testGrid(t, dt, rows, classes) })
			}
		}
	}
}

// testGrid repeats a few rows of logits, so that the reference costs the same
// for any number of rows. Ten rows are ignored.
func testGrid(t *testing.T, dt tensor.Dtype, rows, classes int) {
	const distinct = 3
	r := seeded(rows)
	sample := randomValue(r, dt, 2, distinct, classes)
	logits := tensor.New(tensor.Of(dt), tensor.WithShape(rows, classes))
	rowOf := func(v gorgonia.Value, row int) kernel.Buffer { return section(v, row*classes, classes) }
	labels, upstream := make([]int, rows), floats(randomValue(r, dt, 1, rows))
	for row := range rows {
		copy(kernel.Elements[byte](rowOf(logits, row)), kernel.Elements[byte](rowOf(sample, row%distinct)))
		labels[row] = r.IntN(classes)
	}
	ignored := r.Perm(rows - 1)[:10]
	for _, row := range ignored {
		labels[row] = -100
	}
	checked := slices.Concat(r.Perm(rows)[:13], []int{ignored[0], rows - 1})
	lse := lossCase{lossSpec: defaultLoss(0, 0, 0), logits: sample}.want().lse

	backends := kernelBackends()
	if rows > 100 || isHalf(dt) {
		backends = fastest()
	}
	type key struct {
		row                     int
		smoothing, scale, zLoss float64
	}
	references := map[key]lossResult{}
	reference := func(spec lossSpec, row int) lossResult {
		k := key{row, spec.smoothing, spec.scale, spec.zLoss}
		if _, known := references[k]; !known {
			spec.labels = labels[row : row+1]
			references[k] = spec.reference(floatsIn(rowOf(logits, row)), classes, upstream[row:row+1])
		}
		return references[k]
	}
	onEach(t, backends, func(t *testing.T, b backend) {
		for _, c := range gridCases() {
			c.logits, c.labels, c.upstream = logits, labels, upstream
			if c.lse != nil {
				c.lse = mapped(upstream, func(row int, _ float64) float64 { return lse[row%distinct] })
			}
			if c.lse != nil && c.scale != 1 {
				g := gorgonia.NewGraph()
				_, err := c.build([]*node{leaf(g, "x", logits), leaf(g, "y", labelsOf(labels, rows))})
				require.ErrorContains(t, err, "cannot go with logit scale 0.7")
				continue
			}
			run := c.trialOf(logits)
			if c.inPlace && b.isa != nil { // a device overwrites only its own copy
				run.inputs[0] = clone(logits)
			}
			run.once = true
			run.inspect = func(got outcome) {
				for _, row := range checked {
					want, what := reference(c.lossSpec, row), fmt.Sprint(c, ", row ", row)
					for i, part := range [][]float64{want.loss, want.zLoss, want.lse}[:len(got.outputs)] {
						requireClose(t, what, tensor.Float32, floatsIn(packed(got.outputs[i]).Slice(row, 1)), part)
					}
					requireLossGradient(t, what, dt, floatsIn(rowOf(got.grads[0], row)), want.dx)
				}
			}
			run.run(t, b)
		}
	})
}

func TestCrossEntropyAgainstNativeGraphAndFiniteDifferences(t *testing.T) {
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for seed := range 60 {
			dt := allTypes[seed%4]
			c := randomLoss(seeded(seed), dt, [][]int{{6, 10}, {2, 3, 37}}[seed/4%2])
			c.lse, c.ignore = nil, -100
			targets := c.probabilities
			for _, y := range c.labels {
				targets = append(targets, mapped(make([]float64, c.classes()), func(i int, _ float64) float64 { return truth(i == y) })...)
			}
			checkGradient(t, b, func(in ...*node) (*node, error) {
				outputs, err := c.build(in)
				return outputs[0], err
			}, func(in ...*node) (*node, error) {
				o := native.Loss{
					LabelSmoothing: c.smoothing, ZLoss: c.zLoss, SoftCap: c.cap, LogitScale: c.scale,
					Reduction: c.reduction, OneHot: c.labels != nil,
				}
				if c.weights != nil {
					o.ClassWeights = leaf(in[0].Graph(), "weights", valueOf(tensor.Float64, c.weights, c.classes()))
				}
				return native.CrossEntropy(in[0], leaf(in[0].Graph(), "targets", valueOf(tensor.Float64, targets, c.logits.Shape()...)), o)
			}, varied(c.logits), fixed(c.trial().inputs[1]))
		}
	})
}

func TestCrossEntropyOnHardInputs(t *testing.T) {
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for i, upstream := range slices.Repeat([][]float64{nil, {1}}, 2) {
			dt := []tensor.Dtype{tensor.Float32, half.BFloat16}[i/2]
			run := func(spec lossSpec, logits []float64, rows int) (loss float64, dx []float64) {
				got := lossCase{lossSpec: spec, logits: valueOf(dt, logits, rows, len(logits)/rows), upstream: upstream}.verify(t, b)
				return floats(got.outputs[0])[0], floats(got.grads[0])
			}

			loss, _ := run(defaultLoss(1), []float64{0, 0, 0}, 1)
			require.InEpsilon(t, math.Log(3), loss, 1e-7)

			_, dx := run(defaultLoss(0), []float64{8, 0, 0}, 1)
			require.InEpsilon(t, rounded(dt, []float64{-6.7047e-4})[0], dx[0], 1e-4, "a confident row keeps its gradient")

			lastOfMany := repeated(-inf, 100_000)
			lastOfMany[len(lastOfMany)-1] = 5
			loss, dx = run(defaultLoss(len(lastOfMany)-1), lastOfMany, 1)
			require.Zero(t, loss)
			require.Equal(t, []float64{0, 0}, []float64{slices.Min(dx), slices.Max(dx)})

			loss, dx = run(defaultLoss(-100, 0, -100), []float64{nan, inf, 0, 0, -inf, -inf}, 3)
			require.InEpsilon(t, math.Ln2, loss, 1e-7, "the mean counts only kept rows")
			require.Equal(t, []float64{0, 0, -0.5, 0.5, 0, 0}, dx)

			loss, dx = run(defaultLoss(-100, -100), []float64{1, 2, nan, 4}, 2)
			require.Equal(t, repeated(0, 5), append(dx, loss))

			weightless := defaultLoss(0, 0)
			weightless.weights = []float64{0, 1}
			loss, dx = run(weightless, []float64{1, 2, -inf, 4}, 2)
			require.Equal(t, repeated(0, 5), append(dx, loss))

			zeroTimesInf := lossSpec{scale: 1, probabilities: []float64{0.5, 0, 0.5}}
			loss, _ = run(zeroTimesInf, []float64{1, -inf, 1}, 1)
			require.InEpsilon(t, math.Ln2, loss, 1e-7)

			together := defaultLoss(2, -100, 0)
			together.weights, together.smoothing = []float64{0.25, 1, 2}, 0.25
			run(together, []float64{1, 2, 3, 4, 5, 6, 0, -1, 1}, 3)

			far := defaultLoss(0, 2)
			far.smoothing = 0.5
			run(far, []float64{-1e7, -1e7 + 1, -1e7 - 2, 1e7, 1e7 + 3, 1e7 + 1}, 2)

			spoiled := defaultLoss(0, 1, 1, 0, 1)
			spoiled.reduction = ops.ReduceSum
			loss, dx = run(spoiled, []float64{1, nan, 0, 0, 1, nan, inf, 0, -inf, -inf}, 5)
			require.True(t, math.IsNaN(loss))
			require.Equal(t, []float64{0.5, -0.5}, dx[2:4], "NaN stays in its row")
		}
	})
}

func TestLabelsOfEveryTypeChangeBetweenRuns(t *testing.T) {
	makers := []func(a, b int) gorgonia.Value{
		func(a, b int) gorgonia.Value { return labelsOf([]int{a, b}, 2) },
		func(a, b int) gorgonia.Value { return labelsOf([]int32{int32(a), int32(b)}, 2) },
		func(a, b int) gorgonia.Value { return labelsOf([]int64{int64(a), int64(b)}, 2) },
	}
	onEach(t, []backend{plainTape, simulated, onGPU}, func(t *testing.T, b backend) {
		for _, labels := range makers {
			g := gorgonia.NewGraph()
			logits := randomValue(seeded(1), tensor.Float64, 1, 2, 5)
			x, y := leaf(g, "x", logits), leaf(g, "y", labels(0, 0))
			loss := must(ops.CrossEntropy(x, y))
			grads, err := gorgonia.Grad(loss, x)
			require.NoError(t, err)
			vm := b.start(t, g, nil)
			for _, next := range [][]int{{4, 1}, {5, -1}, {0, -1}, {-100, 3}} {
				require.NoError(t, gorgonia.Let(y, labels(next[0], next[1])))
				err := vm.RunAll()
				vm.Reset()
				switch {
				case next[0] == 5:
					require.ErrorContains(t, err, "ops.CrossEntropy: label 5 in row 0 is outside [0, 5)")
				case next[1] == -1:
					require.ErrorContains(t, err, "ops.CrossEntropy: label -1 in row 1 is outside [0, 5)")
				default:
					require.NoError(t, err)
					want := defaultLoss(next...).reference(floats(logits), 5, []float64{1})
					requireClose(t, "loss", tensor.Float64, floats(loss.Value()), want.loss)
					requireClose(t, "gradient", tensor.Float64, floats(grads[0].Value()), want.dx)
				}
			}
			require.NoError(t, vm.Close())
		}
	})
}

func TestLoggedPartsHaveNoGradient(t *testing.T) {
	onEach(t, machineBackends(), func(t *testing.T, b backend) {
		c := lossCase{lossSpec: defaultLoss(1, 0), logits: randomValue(seeded(1), tensor.Float64, 1, 2, 3), upstream: []float64{2}, parts: true}
		c.zLoss = 0.5
		run := c.trial()
		run.upstream = [][]float64{{2}, {3}, {4, 5}}
		requireClose(t, "gradient", tensor.Float64, floats(run.run(t, b).grads[0]), c.want().dx)
	})
}

func TestCrossEntropyOfVeryManyShortRows(t *testing.T) {
	onEach(t, fastest(), func(t *testing.T, b backend) {
		for seed, classes := range []int{2, 7, 8, 10, 100} {
			c := randomLoss(seeded(seed), allTypes[seed%4], []int{9001, classes})
			c.verify(t, b)
			c.lossSpec, c.upstream, c.lse = defaultLoss(mappedInts(9001, func(i int) int { return i % classes })...), nil, nil
			c.reduction = ops.ReduceSum
			c.verify(t, b)
			c.labels[8999], c.labels[5000] = -1, classes
			_, err := c.trial().try(t, b)
			require.ErrorContains(t, err, fmt.Sprintf("label %d in row 5000 is outside", classes))
		}
	})
}
