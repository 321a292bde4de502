package ops_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/mpi"
	"github.com/fusegrad/fusegrad/internal/mpitest"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/dist"
)

// clipping shows any error in the scale of the gradients, which Adam would hide if its epsilon were small.
func clipping(limit float64) *nn.AdamW {
	return &nn.AdamW{LearningRate: 1, Epsilon: 1, ClipNorm: limit}
}

// shardedCosts give one cost of x, a replicated v and a w whose rows are cut along tp. With a nil mesh, all are whole.
var shardedCosts = map[string]func(m *dist.Mesh, x, v, w *node) *node{
	"a loss": func(m *dist.Mesh, x, v, w *node) *node {
		labels := labelsOf([]int{0, 4, 2, -100}, 4)
		if m == nil {
			return must(ops.LinearCrossEntropy(must(gorgonia.Mul(x, v)), w, leaf(x.Graph(), "y", labels)))
		}
		logits := get(m.Partition(tensor.Shape{4, 5}, dist.Spec{"dp", "tp"}))
		return must(logits.LinearCrossEntropy(must(gorgonia.Mul(x, v)), w, leaf(x.Graph(), "y", cut(m, labels, "dp"))))
	},
	"gathered weights": func(m *dist.Mesh, x, v, w *node) *node {
		if m != nil {
			w = must(get(m.Partition(tensor.Shape{5, 3}, dist.Spec{"tp"})).AllGather(w, "tp"))
		}
		return must(gorgonia.Mean(squaredProduct(must(gorgonia.Mul(x, v)), w)))
	},
	"each rank's own cost": func(m *dist.Mesh, x, v, w *node) *node {
		h := must(gorgonia.Mul(x, v))
		if m != nil {
			h = must(m.Fork(h, "tp"))
		}
		return times(gorgonia.NewConstant(1/float64(x.Shape()[0])), sum(squaredProduct(h, w)))
	},
	"a scattered sum": func(m *dist.Mesh, x, v, w *node) *node {
		h := must(gorgonia.Mul(x, v))
		if m == nil {
			return must(gorgonia.Mean(must(gorgonia.Tanh(must(gorgonia.Mul(squaredProduct(h, w), w))))))
		}
		p := get(m.Partition(tensor.Shape{4, 3}, dist.Spec{"dp", "tp"}))
		partial := must(gorgonia.Mul(squaredProduct(must(m.Fork(h, "tp")), w), w))
		return must(p.Mean(must(gorgonia.Tanh(must(p.ReduceScatter(partial, "tp"))))))
	},
}

func squaredProduct(h, w *node) *node {
	return must(gorgonia.Square(must(gorgonia.Mul(h, must(gorgonia.Transpose(w))))))
}

func TestClipNormIsTheLengthOverAllRanks(t *testing.T) {
	onRanks(t, []int{4}, func(world *dist.World) {
		m := meshes(world)[min(1, world.Size()-1)]
		onEachTrainer(t, func(t *testing.T, start starter) {
			for _, name := range []string{"a loss", "gathered weights", "each rank's own cost", "a scattered sum"} {
				trained := func(m *dist.Mesh) (v, w gorgonia.Value) {
					r, g := seeded(3), gorgonia.NewGraph()
					x, v, w := randomValue(r, tensor.Float64, 1, 4, 3), randomValue(r, tensor.Float64, 0.5, 3, 3), randomValue(r, tensor.Float64, 0.5, 5, 3)
					var solver gorgonia.Solver = clipping(0.01)
					if m != nil { // a clone, so that only the graph tells what is a shard
						x, w, solver = cut(m, x, "dp"), clone(cut(m, w, "tp")), get(m.DataParallel(solver, "dp"))
					}
					weights := gorgonia.Nodes{leaf(g, "v", v), leaf(g, "w", w)}
					get(gorgonia.Grad(shardedCosts[name](m, leaf(g, "x", x), weights[0], weights[1]), weights...))
					train(t, start(t, weights), solver, weights, 2)
					return clone(weights[0].Value()), clone(weights[1].Value())
				}
				wantV, wantW := trained(nil)
				v, w := trained(m)
				require.InDeltaSlice(t, slices.Concat(floats(wantV), floats(cut(m, wantW, "tp"))), slices.Concat(floats(v), floats(w)), 1e-13, name)
			}

			// With no collective in the graph, Shard tells. The gradients are the weights, and have length 10.
			g := gorgonia.NewGraph()
			whole := [][]float64{{1, 1, 3, 3}, {4, 4, 4, 4}, {0, 0, 0, 4}}
			weights := gorgonia.Nodes{
				leaf(g, "by both", cut(m, valueOf(tensor.Float64, whole[0], 2, 2), "dp", "tp")),
				leaf(g, "by one", cut(m, valueOf(tensor.Float64, whole[1], 2, 2), "tp")), leaf(g, "by none", valueOf(tensor.Float64, whole[2], 2, 2)),
			}
			cost := gorgonia.NewConstant(0.0)
			for _, w := range weights {
				cost = add(sum(must(gorgonia.Square(w))), cost)
			}
			get(gorgonia.Grad(times(gorgonia.NewConstant(0.5), cost), weights...))
			train(t, start(t, weights), clipping(2.5), weights, 1)
			require.InDeltaSlice(t, []float64{0, 0, 0, 3.5}, floats(weights[2].Value()), 1e-7)
		})
	})
}

func TestRanksAgreeOnAGradientThatIsNotFinite(t *testing.T) {
	onRanks(t, []int{2}, func(world *dist.World) {
		m := meshes(world)[0]
		bad := []float64{1, 1}
		if world.Rank() == 0 {
			bad[0] = inf
		}
		onEachTrainer(t, func(t *testing.T, start starter) {
			sharded := func(scaler *nn.LossScaler) *slope {
				s := &slope{t: t, x: zeros(2)}
				s.w = leaf(s.x.Graph(), "w", valueOf(tensor.Float32, []float64{1, 1}, 2))
				cost := must(m.AllReduce(sum(times(s.x, s.w)), "tp"))
				if scaler != nil {
					cost = must(scaler.Scale(cost))
				}
				get(gorgonia.Grad(cost, s.w))
				s.model, s.vm = []gorgonia.ValueGrad{s.w}, start(t, gorgonia.Nodes{s.w})
				return s
			}
			s, solver := sharded(nil), clipping(100)
			require.ErrorContains(t, solver.Step(s.run(bad...)), "which cannot be clipped")
			require.NoError(t, solver.Step(s.run(1, 3)))
			require.Equal(t, []float64{0.5, 0.25}, s.weights())

			alone, inside := nn.NewLossScaler(clipping(100)), nn.NewLossScaler(clipping(100))
			outside := nn.NewLossScaler(get(m.DataParallel(clipping(100), "tp")))
			for _, c := range []struct {
				*slope
				scaler *nn.LossScaler
				solver gorgonia.Solver
			}{
				{sharded(alone), alone, alone}, {newSlope(t, start, outside), outside, outside},
				{newSlope(t, start, inside), inside, get(m.DataParallel(inside, "tp"))},
			} {
				require.NoError(t, errors.Join(c.solver.Step(c.run(bad...)), c.solver.Step(c.run(1, 3))))
				require.Equal(t, []float64{1, 1 << 15}, []float64{float64(c.scaler.Skipped()), c.scaler.Factor()})
				require.Equal(t, []float64{0.5, 0.25}, c.weights())
			}
		})
	})
}

// keptLabels are two batches of three ranks with two rows each. The last rank has no token.
var keptLabels = [][]int{{0, -100, -100, -100, -100, -100}, {1, 2, 1, -100, -100, -100}}

func TestAccumulatedWeightsAddUpOverTheRanks(t *testing.T) {
	onRanks(t, []int{3}, func(world *dist.World) {
		m := get(world.Mesh(dist.Axis{Name: "dp", Size: -1}))
		rows := normals(seeded(2), 12*4, 1)
		onEachTrainer(t, func(t *testing.T, start starter) {
			trained := func(way string) []float64 {
				g := gorgonia.NewGraph()
				w := leaf(g, "w", randomValue(seeded(1), tensor.Float64, 1, 3, 4))
				solver := clipping(0.5)
				if way == "whole" {
					x, labels := leaf(g, "x", valueOf(tensor.Float64, rows, 12, 4)), leaf(g, "y", labelsOf(slices.Concat(keptLabels...), 12))
					get(gorgonia.Grad(must(ops.LinearCrossEntropy(x, w, labels)), w))
					vm := start(t, gorgonia.Nodes{w})
					train(t, vm, solver, gorgonia.Nodes{w}, 1)
					solver.ClipNorm = 0
					train(t, vm, solver, gorgonia.Nodes{w}, 1)
					return floats(w.Value())
				}
				logits := get(m.Partition(tensor.Shape{6, 3}, dist.Spec{"dp"}))
				x, labels := unbound(g, "x", tensor.Float64, logits.Shape()[0], 4), unbound(g, "y", tensor.Int, logits.Shape()[0])
				loss, used, a := logits.LinearCrossEntropy, w, nn.NewAccumulator(get(m.DataParallel(solver, "dp")))
				switch way {
				case "own costs":
					loss = ops.LinearCrossEntropy
				case "forked weights":
					used, a = must(m.Fork(w)), nn.NewAccumulator(solver)
				}
				get(gorgonia.Grad(must(loss(x, used, labels)), w))
				vm, model := start(t, gorgonia.Nodes{w}), []gorgonia.ValueGrad{w}
				for range 2 {
					require.NoError(t, a.Flush(model), "with no weight on any rank")
					for i, batch := range keptLabels {
						mine := cut(m, labelsOf(batch, 6), "dp")
						kept := len(slices.DeleteFunc(slices.Clone(mine.Ints()), func(label int) bool { return label < 0 }))
						if kept == 0 && way == "own costs" { // so the last rank never runs its machine
							continue
						}
						vm.Reset()
						require.NoError(t, errors.Join(gorgonia.Let(x, cut(m, valueOf(tensor.Float64, rows[24*i:][:24], 6, 4), "dp")), gorgonia.Let(labels, mine)))
						require.NoError(t, errors.Join(vm.RunAll(), a.Add(model, float64(kept))))
					}
					require.NoError(t, a.Flush(model))
					solver.ClipNorm = 0
				}
				return floats(w.Value())
			}
			want := trained("whole")
			for _, way := range []string{"own costs", "one cost", "forked weights"} {
				require.InDeltaSlice(t, want, trained(way), 1e-13, way)
			}

			// Each rank's own cost, with a weight whose gradient the backward pass adds up. Only the first has any.
			forked, sums := &slope{t: t, x: zeros(2)}, new(recorder)
			forked.w = leaf(forked.x.Graph(), "w", valueOf(tensor.Float32, nil, 2))
			get(gorgonia.Grad(sum(times(forked.x, must(m.Fork(forked.w)))), forked.w))
			forked.model, forked.vm = []gorgonia.ValueGrad{forked.w}, start(t, gorgonia.Nodes{forked.w})
			first, both := truth(world.Rank() == 0), nn.NewAccumulator(sums)
			require.NoError(t, errors.Join(both.Add(forked.run(4*first, 0), first), both.Add(forked.run(0, 4*first), 3*first), both.Flush(forked.model)))
			require.Equal(t, [][]float64{{1, 3}}, sums.seen)

			// A rank whose last batch was not finite, and which now has none.
			inner := new(recorder)
			s, a := newSlope(t, start, nil), nn.NewAccumulator(get(m.DataParallel(inner, "dp")))
			require.NoError(t, a.Add(s.run(nan, inf), 1))
			a.Reset()
			require.NoError(t, errors.Join(a.Add(s.run(2, 4), first), a.Flush(s.model)))
			require.InDeltaSlice(t, []float64{2, 4}, inner.seen[0], 1e-6)
		})
	})
}

func TestASolverThatHidesDataParallelFromTheAccumulatorIsAnError(t *testing.T) {
	if !mpi.Launched() {
		output, err := mpitest.Launch(t, 2, time.Minute, nil)
		require.Error(t, err)
		require.Contains(t, output, "dist.DataParallel: another solver hides it from nn.Accumulator")
		return
	}
	require.NoError(t, dist.Run(func(w *dist.World) error {
		x := zeros(2)
		get(gorgonia.Grad(sum(x), x))
		a, model := nn.NewAccumulator(solverFunc(get(meshes(w)[0].DataParallel(clipping(0), "tp")).Step)), []gorgonia.ValueGrad{x}
		return errors.Join(runGraph(x), a.Add(model, 1), a.Flush(model))
	}))
}
