package ops_test

import (
	"bytes"
	"log/slog"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
)

// ownMachines are those that choose their own kernels.
func ownMachines() []backend { return []backend{planned, simulated, onGPU} }

func recordWarnings(t *testing.T) *bytes.Buffer {
	t.Helper()
	log, previous := new(bytes.Buffer), slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(log, nil)))
	t.Cleanup(func() { slog.SetDefault(previous) })
	return log
}

// logOfScores is the log-softmax of rows of scores, and the gradient for them. A score of NaN is hidden.
func logOfScores(scores, upstream []float64, length int) (logs, grad []float64) {
	for start := 0; start < len(scores); start += length {
		row, top, sum, total := scores[start:start+length], -inf, 0.0, 0.0
		for j, z := range row {
			if !math.IsNaN(z) {
				top, total = max(top, z), total+upstream[start+j]
			}
		}
		for _, z := range row {
			if z > -inf {
				sum += math.Exp(z - top)
			}
		}
		for j, z := range row {
			l, g := -inf, 0.0
			if z > -inf {
				l = z - top - math.Log(sum)
			}
			if !math.IsNaN(z) {
				g = upstream[start+j] - math.Exp(l)*total
			}
			logs, grad = append(logs, l), append(grad, g)
		}
	}
	return logs, grad
}

func TestLogOfFusedSoftMax(t *testing.T) {
	x, upstream := []float64{900, 0, 1, 2, -900, 3, 0, 1, 800}, []float64{1, 0, 2, -1, 3, 0, 0.5, 1, 0}
	type mask = func(*node) ops.MaskOption
	additive := func(values ...float64) mask {
		return func(x *node) ops.MaskOption {
			return ops.WithAdditiveMask(leaf(x.Graph(), "additive", valueOf(x.Dtype(), values, len(values)/3, 3)))
		}
	}
	hiding := func(x *node) ops.MaskOption {
		return ops.WithMask(leaf(x.Graph(), "hiding", valueOf(x.Dtype(), []float64{0, 1, 0, 1, 1, 1, 0, 0, 0}, 3, 3)))
	}
	scaled := func(masks ...mask) func(*node) (*node, error) {
		return func(x *node) (*node, error) {
			var opts []ops.MaskOption
			for _, m := range masks {
				opts = append(opts, m(x))
			}
			return ops.ScaledSoftMax(x, 2, opts...)
		}
	}
	causal, none := func(*node) ops.MaskOption { return ops.WithCausal() }, make([]float64, 9)
	for name, c := range map[string]struct {
		softMax func(*node) (*node, error)
		scale   float64
		added   []float64
	}{
		"SoftMax":   {func(x *node) (*node, error) { return ops.SoftMax(x) }, 1, none},
		"SoftMin":   {func(x *node) (*node, error) { return ops.SoftMin(x) }, -1, none},
		"scaled":    {scaled(), 2, none},
		"additive":  {scaled(additive(1, 2, -3)), 2, []float64{1, 2, -3, 1, 2, -3, 1, 2, -3}},
		"empty row": {scaled(additive(0, -inf, 0, -inf, -inf, -inf, 0, 0, 0)), 2, []float64{0, -inf, 0, -inf, -inf, -inf, 0, 0, 0}},
		"causal":    {scaled(causal, additive(0, 1, nan, 0, 1, inf, 0, 1, 2)), 2, []float64{0, nan, nan, 0, 1, nan, 0, 1, 2}},
		"hiding":    {scaled(hiding), 2, []float64{0, nan, 0, nan, nan, nan, 0, 0, 0}},
	} {
		scores := make([]float64, len(x))
		for i := range x {
			scores[i] = c.scale*x[i] + c.added[i]
		}
		logs, grad := logOfScores(scores, upstream, 3)
		for i := range grad {
			grad[i] *= c.scale
		}
		t.Run(name, func(t *testing.T) {
			onEach(t, append(ownMachines(), plainTape, dualTape, traced), func(t *testing.T, b backend) {
				for _, dt := range floatTypes {
					log := recordWarnings(t)
					o := trial{
						inputs: []gorgonia.Value{valueOf(dt, x, 3, 3)}, upstream: [][]float64{upstream},
						build: one(func(x *node) (*node, error) { return gorgonia.Log(must(c.softMax(x))) }),
					}.run(t, b)
					requireClose(t, "gradient", dt, floats(o.grads[0]), grad)
					if b.name == plainTape.name || b.name == dualTape.name || b.name == traced.name {
						require.Equal(t, 1, strings.Count(log.String(), "ops.LogSoftMax"))
					} else {
						requireClose(t, "value", dt, floats(o.outputs[0]), logs)
						require.Empty(t, log.String())
					}
				}
			})
		})
	}
}

// The probabilities have other readers on both sides of their Log, and lie along the first axis.
func TestEntropyOfFusedSoftMax(t *testing.T) {
	entropy := func(log func(x, p *node) *node) trial {
		return trial{
			inputs: []gorgonia.Value{valueOf(tensor.Float32, []float64{110, 1, 0, 2, -3, 0}, 3, 2)},
			build: func(in []*node) []*node {
				p := must(ops.SoftMax(in[0], 0))
				before := must(gorgonia.Square(p))
				terms := must(gorgonia.HadamardProd(p, log(in[0], p)))
				return []*node{must(gorgonia.Sum(must(gorgonia.Add(must(gorgonia.Add(before, terms)), must(gorgonia.Cube(p))))))}
			},
		}
	}
	want := entropy(func(x, _ *node) *node { return must(ops.LogSoftMax(x, 0)) }).run(t, plainTape)
	onEach(t, ownMachines(), func(t *testing.T, b backend) {
		got := entropy(func(_, p *node) *node { return must(gorgonia.Log(p)) }).run(t, b)
		requireClose(t, "value", tensor.Float32, floats(got.outputs[0]), floats(want.outputs[0]))
		requireClose(t, "gradient", tensor.Float32, floats(got.grads[0]), floats(want.grads[0]))
	})
}

func TestLogOfFusedSoftMaxWarnsOncePerGraph(t *testing.T) {
	log, g := recordWarnings(t), gorgonia.NewGraph()
	x := leaf(g, "x", valueOf(tensor.Float32, []float64{1, 2, 3, 4}, 2, 2))
	p, q := must(ops.SoftMax(x)), must(ops.SoftMin(x))
	require.NoError(t, gorgonia.NewTapeMachine(g).Close())
	require.Empty(t, log.String())
	must(gorgonia.Sum(must(gorgonia.Add(must(gorgonia.Log(p)), must(gorgonia.Log(q))))))
	for range 2 {
		require.NoError(t, gorgonia.NewLispMachine(g).RunAll())
	}
	require.Equal(t, 1, strings.Count(log.String(), "ops.LogSoftMax"))
}

// Long rows, a mask that is broadcast along a middle axis, and its gradient, as a rewritten graph has it.
func TestLogOfScaledSoftMaxOnLongRows(t *testing.T) {
	const length = 4099
	r := seeded(5)
	x, mask, upstream := normals(r, 6*length, 40), normals(r, 2*length, 3), normals(r, 6*length, 1)
	maskAt := func(i int) int { return i/(3*length)*length + i%length }
	scores := make([]float64, len(x))
	for i := range x {
		scores[i] = x[i] + mask[maskAt(i)]
	}
	logs, grad := logOfScores(scores, upstream, length)
	ofMask := make([]float64, len(mask))
	for i, g := range grad {
		ofMask[maskAt(i)] += g
	}
	onEach(t, append(ownMachines(), onGPUUnpooled), func(t *testing.T, b backend) {
		o := trial{
			inputs: []gorgonia.Value{valueOf(tensor.Float64, x, 2, 3, length), valueOf(tensor.Float64, mask, 2, 1, length)},
			wrt:    2, upstream: [][]float64{upstream},
			build: func(in []*node) []*node {
				return []*node{must(gorgonia.Log(must(ops.ScaledSoftMax(in[0], 1, ops.WithScoreBias(in[1])))))}
			},
		}.run(t, b)
		requireClose(t, "value", tensor.Float64, floats(o.outputs[0]), logs)
		requireClose(t, "gradient", tensor.Float64, floats(o.grads[0]), grad)
		requireClose(t, "gradient of the mask", tensor.Float64, floats(o.grads[1]), ofMask)
	})
}
