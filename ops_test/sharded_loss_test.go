package ops_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/dist"
)

// shardedLoss is a random choice of a loss's options.
type shardedLoss struct {
	opts                         []ops.LossOption
	reduction                    ops.Reduction
	weights, lse                 gorgonia.Value
	labels                       gorgonia.Value
	upstream                     gorgonia.Value
	probabilities, plain, scaled bool
}

const shardedRows, shardedClasses = 9, 83

func newShardedLoss(seed int, dt tensor.Dtype, mayHaveProbabilities bool) (l shardedLoss) {
	r := seeded(seed)
	l.reduction, l.plain = ops.Reduction(seed%3), true
	l.opts = []ops.LossOption{ops.WithReduction(l.reduction)}
	for i, opt := range []ops.LossOption{
		ops.WithLogitScale([]float64{0.5, -2}[seed%2]), ops.WithSoftCap(4), ops.WithLabelSmoothing(0.2), ops.WithZLoss(0.01),
	} {
		if r.IntN(3) == 0 {
			l.opts, l.plain, l.scaled = append(l.opts, opt), l.plain && i == 3, l.scaled || i < 2
		}
	}
	positive := func(n int, scale float64) []float64 {
		values := make([]float64, n)
		for i := range values {
			values[i] = scale * r.Float64()
		}
		return values
	}
	if r.IntN(3) == 0 {
		l.weights = valueOf(value.Compute(dt), positive(shardedClasses, 2), shardedClasses)
	}
	if !l.scaled && r.IntN(3) == 0 {
		l.lse = valueOf(value.Compute(dt), repeated(9, shardedRows), shardedRows)
	}
	// The first ranks keep no row, and the labels lie at the ends of shards.
	l.labels = labelsOf([]int{-100, -100, -100, 0, 41, 42, -100, 20, shardedClasses - 1}, shardedRows)
	l.probabilities = mayHaveProbabilities && r.IntN(4) == 0
	if l.probabilities {
		l.labels = valueOf(dt, positive(shardedRows*shardedClasses, 2.0/shardedClasses), shardedRows, shardedClasses)
	}
	if l.reduction == ops.ReduceNone {
		l.upstream = randomValue(r, tensor.Float64, 1, shardedRows)
	} else if seed%2 == 0 {
		l.upstream = valueOf(tensor.Float64, []float64{-1.5})
	}
	return l
}

// on is this rank's part of the case.
func (l shardedLoss) on(m *dist.Mesh) shardedLoss {
	if l.probabilities {
		l.labels = cut(m, l.labels, "dp", "tp")
	} else {
		l.labels = cut(m, l.labels, "dp")
	}
	if l.lse != nil {
		l.lse = cut(m, l.lse, "dp")
	}
	if l.reduction == ops.ReduceNone {
		l.upstream = cut(m, l.upstream, "dp")
	}
	return l
}

func (l shardedLoss) trial(build func(in []*node, labels *node, opts []ops.LossOption) (*node, error), inputs ...gorgonia.Value) trial {
	c := trial{inputs: inputs, wrt: len(inputs), build: func(in []*node) []*node {
		g, opts := in[0].Graph(), l.opts[:len(l.opts):len(l.opts)]
		if l.weights != nil {
			opts = append(opts, ops.WithClassWeights(leaf(g, "weights", l.weights)))
		}
		if l.lse != nil {
			opts = append(opts, ops.WithLSE(leaf(g, "lse", l.lse)))
		}
		return []*node{must(build(in, leaf(g, "labels", l.labels), opts))}
	}}
	if l.upstream != nil {
		c.upstream = [][]float64{floats(l.upstream)}
	}
	return c
}

func (l shardedLoss) requireLoss(t *testing.T, what string, m *dist.Mesh, got, want gorgonia.Value) {
	t.Helper()
	if l.reduction == ops.ReduceNone {
		requireShard(t, what, get(m.Partition(want.Shape(), dist.Spec{"dp"})), got, want)
	} else {
		requireClose(t, what, want.Dtype(), floats(got), floats(want))
	}
}

func TestVocabularyParallelLossWithEveryOption(t *testing.T) {
	onRanks(t, []int{4}, func(w *dist.World) {
		all := meshes(w)
		onEach(t, rankBackends(allBackends()), func(t *testing.T, b backend) {
			for seed := range seeds(b, 60) {
				dt := allTypes[seed/3%4]
				if isHalf(dt) && b.lisp {
					continue
				}
				l, logits := newShardedLoss(seed, dt, true), normals(seeded(seed), shardedRows*shardedClasses, 2)
				if l.plain && !l.probabilities && l.lse == nil {
					logits[0], logits[3*shardedClasses] = nan, 12 // an ignored row, and a confident one
					copy(logits[7*shardedClasses:], repeated(-6e4, shardedClasses))
					copy(logits[8*shardedClasses:], repeated(-inf, shardedClasses-1))
				}
				x := valueOf(dt, logits, shardedRows, shardedClasses)
				want := l.trial(func(in []*node, y *node, opts []ops.LossOption) (*node, error) {
					return ops.CrossEntropy(in[0], y, opts...)
				}, x).run(t, b)
				for _, m := range all {
					p := get(m.Partition(x.Shape(), dist.Spec{"dp", "tp"}))
					c := l.on(m).trial(func(in []*node, y *node, opts []ops.LossOption) (*node, error) {
						if seed%4 == 1 {
							opts = append(opts, ops.WithInPlaceBackward())
						}
						return p.CrossEntropy(in[0], y, opts...)
					}, get(p.Shard(x)))
					got, what := c.run(t, b), fmt.Sprint("seed ", seed, " ", p)
					l.requireLoss(t, what, m, got.outputs[0], want.outputs[0])
					requireShard(t, what+" gradient", p, got.grads[0], want.grads[0])
				}
			}
		})
	})
}

func TestVocabularyParallelLinearLoss(t *testing.T) {
	const hidden = 8
	onRanks(t, []int{4}, func(w *dist.World) {
		all := meshes(w)
		onEach(t, rankBackends(machineBackends()), func(t *testing.T, b backend) {
			for seed := range 18 {
				dt, r := allTypes[seed/3%4], seeded(seed)
				if isHalf(dt) && b.lisp {
					continue
				}
				l := newShardedLoss(seed, dt, false)
				x, weight, bias := randomValue(r, dt, 1, shardedRows, hidden), randomValue(r, dt, 0.5, shardedClasses, hidden), randomValue(r, dt, 1, shardedClasses)
				type linearOp = func(x, weight, labels *node, opts ...ops.LossOption) (*node, error)
				with := func(op linearOp) func([]*node, *node, []ops.LossOption) (*node, error) {
					return func(in []*node, y *node, opts []ops.LossOption) (*node, error) {
						return op(in[0], in[1], y, append(opts, ops.WithBias(in[2]), ops.WithScratchLimit([]int{1 << 20, 2500}[seed%2]))...)
					}
				}
				want := l.trial(with(ops.LinearCrossEntropy), x, weight, bias).run(t, b)
				for _, m := range all {
					p := get(m.Partition(tensor.Shape{shardedRows, shardedClasses}, dist.Spec{"dp", "tp"}))
					got := l.on(m).trial(with(p.LinearCrossEntropy), cut(m, x, "dp"), cut(m, weight, "tp"), cut(m, bias, "tp")).run(t, b)
					what := fmt.Sprint("seed ", seed, " ", p)
					l.requireLoss(t, what, m, got.outputs[0], want.outputs[0])
					requireShard(t, what+" dx", get(m.Partition(x.Shape(), dist.Spec{"dp"})), got.grads[0], want.grads[0])
					for i := 1; i < 3; i++ {
						requireClose(t, fmt.Sprint(what, " gradient ", i), dt, addShares(m, got.grads[i], want.grads[i].Shape()), floats(want.grads[i]))
					}
				}
			}
		})
	})
}

// addShares sums, over dp, the gradient of a tensor whose first axis is cut along tp.
func addShares(m *dist.Mesh, share gorgonia.Value, whole tensor.Shape) []float64 {
	p, sum := get(m.Partition(append(tensor.Shape{m.Size("dp")}, whole...), dist.Spec{"dp", "tp"})), make([]float64, whole.TotalSize())
	for i, v := range floats(get(p.Gather(share))) {
		sum[i%len(sum)] += v
	}
	return sum
}

func TestVocabularyParallelTraffic(t *testing.T) {
	const rows, classes, hidden = 4, 128256, 8
	onRanks(t, []int{4}, func(w *dist.World) {
		onEach(t, rankBackends(fastest()), func(t *testing.T, b backend) {
			x, labels := manyNormals(1, tensor.Float32, rows, classes), labelsOf([]int{classes / 2, 64127, 64128, classes - 1}, rows)
			copy(x.Data().([]float32), slices.Repeat([]float32{float32(-inf)}, classes/2))
			for _, m := range meshes(w) {
				p := get(m.Partition(x.Shape(), dist.Spec{"dp", "tp"}))
				own, dp, tp := p.Shape()[0], m.Size("dp"), m.Size("tp")
				sent := func(perRow int, more dist.Tally) dist.Traffic {
					return dist.Traffic{AllReduce: plus(once(dp, 8), once(tp, 4*own), once(tp, (perRow-4)*own), once(dp, 4), more)}
				}
				for i, smoothing := range []float64{0, 0.1} {
					perRow := 12 + 4*i
					for _, plan := range []ops.Plan{ops.PlanAuto, ops.PlanOnline, ops.PlanSplit, ops.PlanThreePass} {
						run := func(op func(x, labels *node, opts ...ops.LossOption) (*node, error), x, labels gorgonia.Value) outcome {
							return trial{inputs: []gorgonia.Value{x, labels}, once: true, plan: plan, build: func(in []*node) []*node {
								return []*node{must(op(in[0], in[1], ops.WithLabelSmoothing(smoothing)))}
							}}.run(t, b)
						}
						var got outcome
						require.Equal(t, sent(perRow, dist.Tally{}), traffic(w, func() { got = run(p.CrossEntropy, get(p.Shard(x)), cut(m, labels, "dp")) }))
						want := run(ops.CrossEntropy, x, labels)
						requireClose(t, "the loss", tensor.Float32, floats(got.outputs[0]), floats(want.outputs[0]))
						requireShard(t, "its gradient", p, got.grads[0], want.grads[0])
					}
				}
				inputs := []gorgonia.Value{manyNormals(2, tensor.Float32, own, hidden), manyNormals(3, tensor.Float32, p.Shape()[1], hidden), cut(m, labels, "dp")}
				require.Equal(t, sent(12, once(tp, 4*own*hidden)), traffic(w, func() {
					trial{inputs: inputs, wrt: 2, once: true, build: func(in []*node) []*node {
						return []*node{must(p.LinearCrossEntropy(in[0], in[1], in[2]))}
					}}.run(t, b)
				}))
			}
		})
	})
}
