package ops_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/dist"
	"github.com/fusegrad/fusegrad/ops/half"
)

// logProbabilities are those of a row, after the scale and the cap.
func (c lossCase) logProbabilities(logits []float64) []float64 {
	z := mapped(logits, func(_ int, x float64) float64 {
		if c.cap != 0 {
			return c.cap * math.Tanh(c.scale*x/c.cap)
		}
		return c.scale * x
	})
	s := statsOf(z)
	return mapped(z, func(_ int, v float64) float64 { return s.logP(v) })
}

func (c lossCase) wantPredictions() (kept float64, likeliest []int32, entropy []float64) {
	for logits := range slices.Chunk(floats(c.logits), c.classes()) {
		class, sum := -1, 0.0
		if c.labels == nil || c.labels[len(entropy)] != c.ignore {
			kept++
			sum = total(mapped(c.logProbabilities(logits), func(_ int, logP float64) float64 { return -math.Exp(logP) * max(logP, -1e300) }))
			scaled := mapped(logits, func(_ int, x float64) float64 { return c.scale * x })
			class = slices.Index(scaled, slices.Max(scaled))
		}
		likeliest, entropy = append(likeliest, int32(class)), append(entropy, sum)
	}
	return kept, likeliest, entropy
}

func listOf(parts ops.LossParts, err error) []*node {
	return []*node{must(parts.Loss, err), parts.ZLoss, parts.LSE, parts.Kept, parts.Entropy, parts.Likeliest}
}

// requireParts checks what listOf lists.
func (c lossCase) requireParts(t *testing.T, got []gorgonia.Value) {
	t.Helper()
	want := c.want()
	kept, likeliest, entropy := c.wantPredictions()
	for i, part := range [][]float64{want.loss, want.zLoss, want.lse, {kept}} {
		requireClose(t, fmt.Sprint(c, ", part ", i), got[i].Dtype(), floats(got[i]), part)
	}
	requireNear(t, fmt.Sprint(c, ", entropy"), got[4].Dtype(), floats(got[4]), entropy, 1)
	require.Equal(t, tensor.Int32, got[5].Dtype())
	for row, class := range likeliest {
		require.EqualValues(t, class, packed(got[5]).Index(row), "%v, row %d", c, row)
	}
}

func (c lossCase) verifyPredictions(t *testing.T, b backend) {
	t.Helper()
	run := c.trial()
	run.build = func(in []*node) []*node {
		return listOf(ops.CrossEntropyParts(in[0], in[1], append(c.allOptions(in[0]), ops.WithPredictions())...))
	}
	got := run.run(t, b)
	c.requireParts(t, got.outputs)
	requireLossGradient(t, c.String(), c.logits.Dtype(), floats(got.grads[0]), c.want().dx)
}

func TestLossPartsWithRandomOptions(t *testing.T) {
	shapes := [][]int{{7}, {5, 2}, {2, 3, 37}, {3, 4099}, {1, 70001}}
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		for seed := range seeds(b, 20) {
			randomLoss(seeded(seed), allTypes[seed%4], shapes[seed%len(shapes)]).verifyPredictions(t, b)
		}
	})
}

func TestPredictionsOfSpecialRows(t *testing.T) {
	logits := valueOf(tensor.Float32, []float64{1, 3, 3, -inf, -inf, 0, 0, nan, 0, 90, 100, 0, nan, nan, nan}, 5, 3)
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		// The cap rounds both 90 and 100 to itself.
		o := trial{inputs: []gorgonia.Value{logits, labelsOf([]int{0, 2, 0, 0, -100}, 5)}, build: func(in []*node) []*node {
			return listOf(ops.CrossEntropyParts(in[0], in[1], ops.WithPredictions(), ops.WithSoftCap(2)))
		}}.run(t, b)
		require.Equal(t, []int32{1, 2, -1, 1, -1}, o.outputs[5].Data())
		require.Equal(t, []float64{4}, floats(o.outputs[3]))
		require.True(t, math.IsNaN(floats(o.outputs[4])[2]))
		require.Zero(t, floats(o.outputs[4])[4])
	})
}

// linearPartsCase has a head whose weights may be of a half type beside float32 states.
type linearPartsCase struct {
	lossCase
	head  headCase
	limit int
}

func randomLinearParts(d dice, hidden int, shape ...int) linearPartsCase {
	c := linearPartsCase{limit: 32 << 20}
	for c.labels == nil {
		c.lossCase = randomLoss(d.Rand, d.dt, shape)
	}
	c.head = randomHead(d.Rand, d.dt, len(c.labels), c.classes(), hidden)
	c.logits, c.lse, c.inPlace = valueOf(d.dt, c.head.logits(), shape...), nil, false
	return c
}

func (c linearPartsCase) run(t *testing.T, b backend) outcome {
	t.Helper()
	run := c.trial()
	labels := run.inputs[1]
	run.inputs = c.head.inputs(c.logits.Dtype(), c.rowShape())
	run.wrt = len(run.inputs)
	run.build = func(in []*node) []*node {
		opts := append(c.allOptions(in[0]), ops.WithPredictions(), ops.WithScratchLimit(c.limit))
		if len(in) > 2 {
			opts = append(opts, ops.WithBias(in[2]))
		}
		return listOf(ops.LinearCrossEntropyParts(in[0], in[1], leaf(in[0].Graph(), "labels", labels), opts...))
	}
	got := run.run(t, b)
	c.requireParts(t, got.outputs)
	return got
}

func linearPartsProperty(t *testing.T, b backend, d dice) []bounded {
	c := randomLinearParts(d, d.size(20), d.shape(2)...)
	c.limit = oneOf(d, 12<<10, c.limit)
	t.Log(c.lossCase, "weights", c.head.weights, "limit", c.limit)
	a := arithmeticOf(d.dt, b)
	_, dz := a.lossBounds(c.lossCase)
	return withBounds(c.run(t, b).grads, c.head.gradients(c.want().dx), a.headBounds(c.head, dz))
}

func TestLinearLossPartsWithHalfWeightsUnderEveryLimit(t *testing.T) {
	onEach(t, []backend{plainTape, dualTape, simulated, onGPUUnpooled}, func(t *testing.T, b backend) {
		for seed := range 4 {
			c := randomLinearParts(dice{seeded(seed), tensor.Float32}, 12, 120, 333)
			c.head.weights = halfTypes[seed%2]
			want := c.head.gradients(c.want().dx)
			for _, c.limit = range []int{8 << 10, 50 << 10, 130 << 10, 1 << 20} {
				for i, got := range c.run(t, b).grads {
					requireClose(t, fmt.Sprint(c.lossCase, " limit ", c.limit, " gradient ", i), got.Dtype(), floats(got), want[i])
				}
			}
		}
	})
}

func TestAFrozenHalfWeightIsNotCopied(t *testing.T) {
	const rows, hidden, classes = 8, 128, 1 << 15
	g := gorgonia.NewGraph()
	x := leaf(g, "x", randomValue(seeded(1), tensor.Float32, 1, rows, hidden))
	weight := leaf(g, "weight", valueOf(half.BFloat16, nil, classes, hidden))
	loss := must(ops.LinearCrossEntropy(x, weight, leaf(g, "labels", labelsOf(make([]int, rows), rows))))
	get(gorgonia.Grad(loss, x))
	require.Less(t, allocatedBy(func() {
		vm := get(ops.NewMachine(g))
		require.NoError(t, vm.RunAll())
		require.NoError(t, vm.Close())
	}), 2*classes*hidden)
}

// wantTargetGradient is that of the probabilities.
func (c lossCase) wantTargetGradient() (dt []float64) {
	rows := c.logits.Size() / c.classes()
	norm, _ := c.norms(rows)
	for logits := range slices.Chunk(floats(c.logits), c.classes()) {
		upstream := norm
		if c.upstream != nil {
			upstream *= c.upstream[len(dt)/c.classes()%len(c.upstream)]
		}
		dt = append(dt, mapped(c.logProbabilities(logits), func(class int, logP float64) float64 {
			return -upstream * (1 - c.smoothing) * c.weight(class) * logP
		})...)
	}
	return dt
}

func verifyTargetGradient(t *testing.T, b backend, d dice) {
	shape := d.shape(2)
	shape[len(shape)-1]++ // since the logarithm of 1 has no scale to compare with
	c := randomLoss(d.Rand, d.dt, shape)
	for c.labels != nil {
		c = randomLoss(d.Rand, d.dt, shape)
	}
	run := c.trial()
	run.wrt, run.build = 2, func(in []*node) []*node {
		return []*node{must(ops.CrossEntropy(in[0], in[1], append(c.allOptions(in[0]), ops.WithTargetGradient())...))}
	}
	got := run.run(t, b)
	requireNear(t, c.String(), d.dt, floats(got.grads[0]), c.want().dx, 1)
	requireNear(t, c.String()+", targets", got.grads[1].Dtype(), floats(got.grads[1]), c.wantTargetGradient(), 0)
}

func TestTargetGradientOnEveryMachine(t *testing.T) {
	onEach(t, machineBackends(), func(t *testing.T, b backend) {
		for seed := range 12 {
			verifyTargetGradient(t, b, dice{seeded(seed), floatTypes[seed%2]})
		}
	})
}

func TestTargetGradientAgainstFiniteDifferences(t *testing.T) {
	r := seeded(1)
	checkGradient(t, plainTape, func(in ...*node) (*node, error) {
		return ops.CrossEntropy(in[0], in[1], ops.WithTargetGradient(), ops.WithLabelSmoothing(0.2), ops.WithSoftCap(3), ops.WithZLoss(0.1))
	}, nil, varied(randomValue(r, tensor.Float64, 2, 3, 5)), varied(valueOf(tensor.Float64, exact(r, 15), 3, 5)))
}

func TestLossPartsRefuseWhatTheyCannotGive(t *testing.T) {
	g := gorgonia.NewGraph()
	x, labels := leaf(g, "x", valueOf(tensor.Float32, nil, 2, 2)), leaf(g, "labels", labelsOf([]int{0, 1}, 2))
	for want, err := range map[string]error{
		"ops.CrossEntropy: WithPredictions applies only to the forms that return LossParts":  errorOf(ops.CrossEntropy(x, labels, ops.WithPredictions())),
		"ops.CrossEntropy: WithTargetGradient needs probabilities, and labels have type int": errorOf(ops.CrossEntropy(x, labels, ops.WithTargetGradient())),
		"ops.LinearCrossEntropyParts: WithTargetGradient does not apply":                     errorOf(ops.LinearCrossEntropyParts(x, x, x, ops.WithTargetGradient())),
	} {
		require.ErrorContains(t, err, want)
	}
}

func TestShardedPartsAndTargetGradient(t *testing.T) {
	onRanks(t, []int{4}, func(w *dist.World) {
		r := seeded(1)
		x, weight := randomValue(r, tensor.Float32, 1, shardedRows, 4), randomValue(r, tensor.Float32, 1, shardedClasses, 4)
		logits, targets := randomValue(r, tensor.Float32, 1, shardedRows, shardedClasses), randomValue(r, tensor.Float32, 1, shardedRows, shardedClasses)
		labels := labelsOf([]int{-100, -100, -100, 0, 41, 42, -100, 20, 82}, shardedRows)
		parts := func(op func(x, weight, labels *node, opts ...ops.LossOption) (ops.LossParts, error), inputs ...gorgonia.Value) []gorgonia.Value {
			return trial{inputs: inputs, build: func(in []*node) []*node { return listOf(op(in[0], in[1], in[2], ops.WithZLoss(0.1)))[:4] }}.run(t, planned).outputs
		}
		targetGradient := func(op func(logits, labels *node, opts ...ops.LossOption) (*node, error), inputs ...gorgonia.Value) gorgonia.Value {
			return trial{inputs: inputs, wrt: 2, build: func(in []*node) []*node {
				return []*node{must(op(in[0], in[1], ops.WithTargetGradient()))}
			}}.run(t, planned).grads[1]
		}
		want, wantGradient := parts(ops.LinearCrossEntropyParts, x, weight, labels), targetGradient(ops.CrossEntropy, logits, targets)
		for _, m := range meshes(w) {
			p := get(m.Partition(logits.Shape(), dist.Spec{"dp", "tp"}))
			got := parts(p.LinearCrossEntropyParts, cut(m, x, "dp"), cut(m, weight, "tp"), cut(m, labels, "dp"))
			for _, scalar := range []int{0, 1, 3} {
				requireClose(t, fmt.Sprint("part ", scalar, " of ", p), tensor.Float32, floats(got[scalar]), floats(want[scalar]))
			}
			requireShard(t, "the LSE", get(m.Partition(want[2].Shape(), dist.Spec{"dp"})), got[2], want[2])
			requireShard(t, "the targets' gradient", p, targetGradient(p.CrossEntropy, get(p.Shard(logits)), get(p.Shard(targets))), wantGradient)
		}
	})
}
