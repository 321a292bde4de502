package ops_test

import (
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
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// linearLossCase is a lossCase whose logits are x·wᵀ + bias.
type linearLossCase struct {
	lossCase
	x, w, bias []float64 // bias may be nil
	hidden     int
	limit      int
}

// randomLinearLoss has logits that every type holds exactly, so that the reference need not round them.
func randomLinearLoss(r *rand.Rand, dt tensor.Dtype, hidden int, shape ...int) linearLossCase {
	c := linearLossCase{hidden: hidden, limit: 32 << 20}
	for c.labels == nil {
		c.lossCase = randomLoss(r, dt, shape)
	}
	coarse := func(n int, step float64) []float64 {
		return mapped(make([]float64, n), func(int, float64) float64 { return step * float64(r.IntN(5)-2) })
	}
	rows, classes := len(c.labels), c.classes()
	c.x, c.w = coarse(rows*hidden, 0.5), coarse(classes*hidden, 0.25)
	logits := product(rows, classes, hidden, c.x, hidden, 1, c.w, 1, hidden)
	if r.IntN(2) == 0 {
		c.bias = coarse(classes, 0.125)
		logits = mapped(logits, func(i int, v float64) float64 { return v + c.bias[i%classes] })
	}
	c.logits = valueOf(dt, logits, shape...)
	if c.lse != nil {
		c.lse = c.want().lse
	}
	return c
}

func (c linearLossCase) inputs() []gorgonia.Value {
	dt := c.logits.Dtype()
	in := []gorgonia.Value{valueOf(dt, c.x, append(slices.Clone(c.rowShape()), c.hidden)...), valueOf(dt, c.w, c.classes(), c.hidden)}
	if c.bias != nil {
		in = append(in, valueOf(dt, c.bias, c.classes()))
	}
	return in
}

func (c linearLossCase) build(in ...*node) (*node, error) {
	g, dt, opts := in[0].Graph(), in[0].Dtype(), append(c.options(), ops.WithScratchLimit(c.limit))
	if c.weights != nil {
		opts = append(opts, ops.WithClassWeights(leaf(g, "weights", valueOf(dt, c.weights, c.classes()))))
	}
	if c.lse != nil {
		opts = append(opts, ops.WithLSE(leaf(g, "lse", valueOf(value.Compute(dt), c.lse, c.rowShape()...))))
	}
	if len(in) > 2 {
		opts = append(opts, ops.WithBias(in[2]))
	}
	return ops.LinearCrossEntropy(in[0], in[1], leaf(g, "labels", c.lossCase.trial().inputs[1]), opts...)
}

func (c linearLossCase) trial() trial {
	run := trial{inputs: c.inputs(), wrt: len(c.inputs()), build: func(in []*node) []*node { return []*node{must(c.build(in...))} }}
	if c.upstream != nil {
		run.upstream = [][]float64{c.upstream}
	}
	return run
}

func (c linearLossCase) verify(t *testing.T, b backend) outcome {
	t.Helper()
	got, want, dt := c.trial().run(t, b), c.want(), c.logits.Dtype()
	rows, classes, what := len(c.labels), c.classes(), fmt.Sprint(c.lossCase, " hidden=", c.hidden, " limit=", c.limit)
	requireClose(t, what, value.Compute(dt), floats(got.outputs[0]), want.loss)
	for i, grad := range [][]float64{
		product(rows, c.hidden, classes, want.dx, classes, 1, c.w, c.hidden, 1),
		product(classes, c.hidden, rows, want.dx, 1, classes, c.x, c.hidden, 1),
		product(1, classes, rows, []float64{1}, 0, 0, want.dx, classes, 1),
	}[:len(got.grads)] {
		requireClose(t, fmt.Sprint(what, ", gradient ", i), dt, floats(got.grads[i]), grad)
	}
	return got
}

func TestLinearCrossEntropyWithRandomOptions(t *testing.T) {
	shapes := [][]int{{7}, {1, 3}, {6, 10}, {2, 3, 37}, {30, 300}}
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		for seed := range seeds(b, 80) {
			randomLinearLoss(seeded(seed), allTypes[seed%4], 1+seed%19, shapes[seed/4%len(shapes)]...).verify(t, b)
		}
	})
}

// These limits lead to tiles by rows, by classes, and by both.
func TestLinearCrossEntropyUnderEveryLimit(t *testing.T) {
	onEach(t, append(kernelBackends(), simulated), func(t *testing.T, b backend) {
		for seed := range 8 {
			c := randomLinearLoss(seeded(seed), allTypes[seed%4], 24, 200, 333)
			if seed/4%2 == 0 {
				c.labels = mappedInts(200, func(i int) int { return 1 + i })
				c.lse = nil
			}
			for _, c.limit = range []int{8 << 10, 24 << 10, 70 << 10, 110 << 10, 300 << 10} {
				c.verify(t, b)
			}
		}
	})
}

// Where float32 sums of a half gradient do not fit, the first of two traversals spares the second some or all of its logits.
func TestLinearCrossEntropyInTwoTraversals(t *testing.T) {
	for _, size := range []struct {
		what                         string
		rows, hidden, classes, limit int
	}{
		{"the weights' gradient holds every class but the odd ones", 40, 96, 531, 32 << 10},
		{"each tile lies where its own result goes", 64, 64, 512, 24 << 10},
		{"the gap before the tiles grows", 120, 57, 777, 64 << 10},
		{"a CPU stashes in scratch memory too", 520, 208, 264, 250 << 10},
		{"a GPU stashes in scratch memory too", 1300, 400, 520, 1400 << 10},
	} {
		backends := append(fastest(), simulated)
		if size.rows > 1024 {
			backends = []backend{onGPUUnpooled}
		}
		onEach(t, backends, func(t *testing.T, b backend) {
			for seed, ignoresSome := range []bool{false, true} {
				c := randomLinearLoss(seeded(seed), half.BFloat16, size.hidden, size.rows, size.classes)
				c.limit, c.upstream, c.reduction, c.lse, c.ignore = size.limit, nil, ops.ReduceSum, nil, -100
				c.labels = mappedInts(size.rows, func(row int) int { return row * 7 % size.classes })
				for row := 0; ignoresSome && row < size.rows; row += 9 {
					c.labels[row] = c.ignore
				}
				if ignoresSome && size.rows > 1024 {
					c.limit += 1024 * size.hidden * 2 // for the kept rows of x
				}
				t.Log(size.what)
				c.verify(t, b)
			}
		})
	}
}

func TestLinearCrossEntropyAgainstNativeGraphAndFiniteDifferences(t *testing.T) {
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for seed := range 16 {
			c := randomLinearLoss(seeded(seed), allTypes[seed%4], 5, 2, 3, 11)
			c.lse, c.weights, c.ignore = nil, nil, -100
			oneHot := mapped(make([]float64, 6*11), func(i int, _ float64) float64 { return truth(c.labels[i/11] == i%11) })
			inputs := c.inputs()
			checkGradient(t, b, c.build, func(in ...*node) (*node, error) {
				logits := must(native.Linear(in[0], in[1], append(in, nil)[2]))
				return native.CrossEntropy(logits, leaf(logits.Graph(), "targets", valueOf(tensor.Float64, oneHot, 2, 3, 11)), native.Loss{
					LabelSmoothing: c.smoothing, ZLoss: c.zLoss, SoftCap: c.cap, LogitScale: c.scale, Reduction: c.reduction, OneHot: true,
				})
			}, allVaried(inputs)...)
		}
	})
}

// Each row adds 2^-9 to the gradient, which would be lost on a bfloat16 sum that had reached 1.
func TestChunksRoundAHalfGradientOnce(t *testing.T) {
	const rows, classes = 2048, 512
	c := linearLossCase{x: repeated(1, rows*8), w: repeated(0, classes*8), bias: repeated(0, classes), hidden: 8}
	c.lossCase = lossCase{lossSpec: defaultLoss(make([]int, rows)...), logits: valueOf(half.BFloat16, nil, rows, classes)}
	c.reduction = ops.ReduceSum
	onEach(t, fastest(), func(t *testing.T, b backend) {
		for _, c.limit = range []int{12 << 10, 24 << 10, 200 << 10, 400 << 10} {
			got := c.verify(t, b)
			require.Equal(t, []float64{4, 4}, []float64{floats(got.grads[1])[classes*8-1], floats(got.grads[2])[1]})
		}
	})
}

// Each row adds 2^-9 to the gradient, and so many rows give a sum that no half type holds.
func TestAMasterWeightGetsItsGradientUnrounded(t *testing.T) {
	const rows, classes, hidden = 2049, 512, 8
	run := func(limit int) trial {
		return trial{
			inputs: []gorgonia.Value{
				valueOf(half.BFloat16, repeated(1, rows*hidden), rows, hidden), valueOf(tensor.Float32, nil, classes, hidden), valueOf(half.BFloat16, nil, classes),
			}, wrt: 3,
			build: func(in []*node) []*node {
				labels := leaf(in[0].Graph(), "labels", labelsOf(make([]int, rows), rows))
				return []*node{must(ops.LinearCrossEntropy(in[0], in[1], labels, ops.WithBias(in[2]), ops.WithReduction(ops.ReduceSum), ops.WithScratchLimit(limit)))}
			},
		}
	}
	onEach(t, append(fastest(), dualTape, planned, simulated), func(t *testing.T, b backend) {
		for _, limit := range []int{24 << 10, 1100 << 10, 4 << 20} {
			got := run(limit).run(t, b)
			require.InEpsilon(t, rows*math.Log(classes), floats(got.outputs[0])[0], 1e-5)
			require.Equal(t, repeated(rows/512.0, (classes-1)*hidden), floats(got.grads[1])[hidden:])
			require.Equal(t, repeated(4, classes-1), floats(got.grads[2])[1:])
		}
	})
	require.Equal(t, rows*classes*(3*hidden+1), counted(t, run(1100<<10)).products)
}

// counting notes the multiplications, and the scratch memory, that a device is asked for.
type counting struct {
	*simulator
	products, scratch int
}

func (c *counting) Run(op string, call kernel.Call) error {
	switch call := call.(type) {
	case kernel.Procedure:
		return call.Run(c, op)
	case kernel.MatMul:
		c.products += call.M * call.N * call.K
	case kernel.SegmentMatMul, kernel.SegmentWeightGrad:
		c.products++
	}
	return c.simulator.Run(op, call)
}

func (c *counting) WithScratch(bytes int, use func(kernel.Buffer) error) error {
	c.scratch = max(c.scratch, bytes)
	return c.simulator.WithScratch(bytes, use)
}

func counted(t *testing.T, run trial) *counting {
	t.Helper()
	device := &counting{simulator: newSimulator()}
	run.once = true
	run.run(t, backend{start: func(t *testing.T, g *gorgonia.ExprGraph, _ gorgonia.Nodes) gorgonia.VM {
		return newMachine(t, machine.NewDevice(device), g, machine.Config{})
	}})
	return device
}

func TestNoProductIsWasted(t *testing.T) {
	const rows, kept, hidden, classes = 200, 150, 24, 333
	for _, want := range []struct {
		dt                   tensor.Dtype
		upstream             []float64
		limit, wrt, products int
	}{
		{tensor.Float32, nil, 24 << 10, 2, 3},
		{tensor.Float32, nil, 24 << 10, 1, 2},
		{tensor.Float32, []float64{2}, 24 << 10, 2, 4},
		{half.BFloat16, nil, 1 << 20, 2, 3},
		{half.BFloat16, nil, 8 << 10, 2, 4},
	} {
		c := linearLossCase{x: dyadic(1, rows*hidden), w: dyadic(2, classes*hidden), hidden: hidden, limit: want.limit}
		c.lossCase = lossCase{lossSpec: defaultLoss(mappedInts(rows, func(i int) int { return -100 * int(truth(i%4 == 0)) })...),
			logits: valueOf(want.dt, nil, rows, classes), upstream: want.upstream}
		run := c.trial()
		run.wrt = want.wrt
		device := counted(t, run)
		require.Equal(t, want.products*kept*hidden*classes, device.products, "%+v", want)
		require.LessOrEqual(t, device.scratch, want.limit)
	}

	segments := segmentCase{lengths: []int{2}, weights: 1, in: 2, out: 2}
	require.Equal(t, 2, counted(t, trial{
		inputs: []gorgonia.Value{valueOf(tensor.Float32, nil, 2, 2), valueOf(tensor.Float32, nil, 1, 2, 2)}, upstream: [][]float64{dyadic(1, 4)},
		build: func(in []*node) []*node { return []*node{must(segments.build(in[0], in[1]))} },
	}).products, "the weights' gradient was not asked for")
}

func TestAStashSparesItsProduct(t *testing.T) {
	const hidden, classes = 64, 512
	for rows, products := range map[int]float64{64: 3, 128: 3.5} {
		c := linearLossCase{x: dyadic(1, rows*hidden), w: dyadic(2, classes*hidden), hidden: hidden, limit: 56 << 10}
		c.lossCase = lossCase{lossSpec: defaultLoss(make([]int, rows)...), logits: valueOf(half.BFloat16, nil, rows, classes)}
		device := counted(t, c.trial())
		require.Equal(t, int(products*hidden*classes)*rows, device.products)
		require.LessOrEqual(t, device.scratch, c.limit)
	}
}

func TestLinearCrossEntropyNeverHoldsTheLogits(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	const rows, hidden, classes, limit = 2048, 8, 8192, 4 << 20
	g, params := gorgonia.NewGraph(), nn.NewParams(tensor.Float32, 1)
	loss := must(nn.LinearCrossEntropyLoss{
		Output: get(nn.NewLinear(params, "l", hidden, classes)), Labels: leaf(g, "y", labelsOf(make([]int, rows), rows)),
		Options: []ops.LossOption{ops.WithScratchLimit(limit)},
	}.Forward(leaf(g, "x", randomValue(seeded(1), tensor.Float32, 1, rows, hidden))))
	get(gorgonia.Grad(loss, params.Nodes(g)...))
	vm := gorgonia.NewTapeMachine(g)
	step := func() { vm.Reset(); require.NoError(t, vm.RunAll()) }
	require.Less(t, allocatedBy(step), limit+1<<20)
	require.Less(t, min(allocatedBy(step), allocatedBy(step)), 256<<10)
}

func TestLinearCrossEntropyOnHardInputs(t *testing.T) {
	onEach(t, append(kernelBackends(), simulated), func(t *testing.T, b backend) {
		c := linearLossCase{x: []float64{nan, inf, 1, 1}, w: []float64{1, 1, 2, 0}, hidden: 2, limit: 1 << 20}
		run := func(labels ...int) ([]float64, error) {
			c.lossCase = lossCase{lossSpec: defaultLoss(labels...), logits: valueOf(tensor.Float32, nil, 2, 2)}
			got, err := c.trial().try(t, b)
			if err != nil {
				return nil, err
			}
			return slices.Concat(floats(got.outputs[0]), floats(got.grads[0]), floats(got.grads[1])), nil
		}
		require.InDeltaSlice(t, []float64{0.693147, 0, 0, 0.5, -0.5, -0.5, -0.5, 0.5, 0.5}, get(run(-100, 0)), 1e-6, "an ignored row may hold anything")
		require.Equal(t, repeated(0, 9), get(run(-100, -100)))
		require.ErrorContains(t, errorOf(run(-100, 2)), "ops.LinearCrossEntropy: label 2 in row 1 is outside [0, 2)")
	})
}

func TestLinearCrossEntropyLayerTrainsAsTheUnfusedOneDoes(t *testing.T) {
	m := newLanguageModel(tensor.Float64)
	wantLoss, want := m.evaluate(t, plainTape, m.nativeLoss(9))
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		g := gorgonia.NewGraph()
		ids, labels := batchOf(9)
		loss, grads := m.evaluate(t, b, must(nn.Sequential{
			m.embed, nn.Reshape{To: tensor.Shape{9, -1}}, m.hidden, nn.Tanh{},
			nn.LinearCrossEntropyLoss{Output: m.output, Labels: leaf(g, "labels", labelsOf(labels, 9))},
		}.Forward(leaf(g, "ids", labelsOf(ids, 9, modelContext)))))
		requireClose(t, "loss and gradients", tensor.Float64, append(grads, loss), append(slices.Clone(want), wantLoss))
	})
}

// A GPU cuts such products in two, and the logits' rows are padded.
func TestLinearLossOfAnOddNumberOfClasses(t *testing.T) {
	const rows, hidden, classes = 5, 16, 1029
	onEach(t, fastest(), func(t *testing.T, b backend) {
		for _, dt := range allTypes {
			r := seeded(1)
			inputs := []gorgonia.Value{
				randomValue(r, dt, 1, rows, hidden), randomValue(r, dt, 0.25, classes, hidden), randomValue(r, dt, 0.25, classes),
				labelsOf([]int{0, 1023, 1024, classes - 1, 7}, rows),
			}
			got := trial{inputs: inputs, wrt: 3, build: func(in []*node) []*node {
				return []*node{must(ops.LinearCrossEntropy(in[0], in[1], in[3], ops.WithBias(in[2]), ops.WithLabelSmoothing(0.1)))}
			}}.run(t, b)
			for i, v := range inputs[:3] {
				inputs[i] = valueOf(tensor.Float64, floats(v), v.Shape()...)
			}
			want := trial{inputs: inputs, wrt: 3, build: func(in []*node) []*node {
				return []*node{must(ops.CrossEntropy(must(native.Linear(in[0], in[1], in[2])), in[3], ops.WithLabelSmoothing(0.1)))}
			}}.run(t, plainTape)
			requireNear(t, "the loss", dt, floats(got.outputs[0]), floats(want.outputs[0]), 0)
			for i, g := range got.grads {
				requireNear(t, fmt.Sprint(dt, " gradient ", i), dt, floats(g), floats(want.grads[i]), 0)
			}
		}
	})
}
