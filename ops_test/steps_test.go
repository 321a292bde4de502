package ops_test

import (
	"bytes"
	"errors"
	"log/slog"
	"math"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops/dist"
)

// starter makes a machine. On a device, it keeps the weights there.
type starter func(t *testing.T, weights gorgonia.Nodes) gorgonia.VM

// onEachTrainer runs a test with gradients that are overwritten, that add up, and that stay on a device.
func onEachTrainer(t *testing.T, test func(t *testing.T, start starter)) {
	t.Helper()
	closing := func(t *testing.T, vm gorgonia.VM) gorgonia.VM {
		t.Cleanup(func() { require.NoError(t, vm.Close()) })
		return vm
	}
	onEach(t, []backend{plainTape, dualTape, planned, simulated}, func(t *testing.T, b backend) {
		test(t, func(t *testing.T, weights gorgonia.Nodes) gorgonia.VM {
			return closing(t, b.start(t, weights[0].Graph(), weights))
		})
	})
	t.Run("kept", func(t *testing.T) {
		onEachDevice(t, func(t *testing.T, d *machine.Device) {
			test(t, func(t *testing.T, weights gorgonia.Nodes) gorgonia.VM {
				return closing(t, newMachine(t, d, weights[0].Graph(), machine.Config{Keep: weights}))
			})
		})
	})
}

// slope has the cost x·w, so that each batch x is the gradient. Its two weights start at 1.
type slope struct {
	t      *testing.T
	params *nn.Params
	x, w   *node
	model  []gorgonia.ValueGrad
	vm     gorgonia.VM
}

func newSlope(t *testing.T, start starter, scaler *nn.LossScaler) *slope {
	c, _ := gains(tensor.Float32, "slope")
	return slopeOf(t, start, c.Params, scaler)
}

func slopeOf(t *testing.T, start starter, params *nn.Params, scaler *nn.LossScaler) *slope {
	s := &slope{t: t, params: params, x: zeros(2)}
	s.w = must(params.All()[0].Node(s.x.Graph()))
	cost := sum(times(s.x, s.w))
	if scaler != nil {
		cost = must(scaler.Scale(cost))
	}
	get(gorgonia.Grad(cost, s.w))
	s.model, s.vm = []gorgonia.ValueGrad{s.w}, start(t, gorgonia.Nodes{s.w})
	return s
}

// run returns the model with the given gradient.
func (s *slope) run(gradient ...float64) []gorgonia.ValueGrad {
	require.NoError(s.t, gorgonia.Let(s.x, valueOf(tensor.Float32, gradient, 2)))
	s.vm.Reset()
	require.NoError(s.t, s.vm.RunAll())
	return s.model
}

func (s *slope) weights() []float64 { return floats(s.w.Value()) }

// solverFunc makes a solver of a function.
type solverFunc func([]gorgonia.ValueGrad) error

func (f solverFunc) Step(model []gorgonia.ValueGrad) error { return f(model) }

func TestAFailedStepLeavesNothingBehind(t *testing.T) {
	type wrapper func(gorgonia.Solver) (gorgonia.Solver, *nn.LossScaler)
	require.NoError(t, dist.Run(func(w *dist.World) error {
		wrappers := map[string]wrapper{
			"LossScaler": func(s gorgonia.Solver) (gorgonia.Solver, *nn.LossScaler) {
				scaler := nn.NewLossScaler(s)
				return scaler, scaler
			},
			"Accumulate": func(s gorgonia.Solver) (gorgonia.Solver, *nn.LossScaler) { return get(nn.Accumulate(s, 2)), nil },
			"DataParallel": func(s gorgonia.Solver) (gorgonia.Solver, *nn.LossScaler) {
				return get(meshes(w)[0].DataParallel(s, "dp")), nil
			},
			"Accumulator": func(s gorgonia.Solver) (gorgonia.Solver, *nn.LossScaler) {
				a := nn.NewAccumulator(s)
				return solverFunc(func(m []gorgonia.ValueGrad) error { return errors.Join(a.Add(m, 2), a.Flush(m)) }), nil
			},
		}
		onEachTrainer(t, func(t *testing.T, start starter) {
			for name, wrap := range wrappers {
				inner, broken := new(recorder), errors.New("broken")
				fault := broken
				solver, scaler := wrap(solverFunc(func(m []gorgonia.ValueGrad) error {
					if fault != nil {
						return fault
					}
					return inner.Step(m)
				}))
				s := newSlope(t, start, scaler)
				require.ErrorIs(t, errors.Join(solver.Step(s.run(5, 7)), solver.Step(s.run(5, 7))), broken, name)
				require.Error(t, solver.Step(append(s.run(5, 7), nil)), name)
				fault = nil
				require.NoError(t, errors.Join(solver.Step(s.run(1, 2)), solver.Step(s.run(1, 2))), name)
				require.Equal(t, []float64{1, 2}, inner.seen[0], name)
			}
		})
		return nil
	}))
}

func TestAdamWTrainsAfterAStepThatFailed(t *testing.T) {
	onEachTrainer(t, func(t *testing.T, start starter) {
		s, solver := newSlope(t, start, nil), nn.NewAdamW(nan)
		solver.ClipNorm, solver.WeightDecay = 1, 0
		require.ErrorContains(t, solver.Step(s.run(-50, 70)), "LearningRate is NaN")
		solver.LearningRate = 0.1
		require.ErrorContains(t, solver.Step(s.run(inf, 70)), "which cannot be clipped")
		require.ErrorContains(t, solver.Step(s.run(nan, 70)), "which cannot be clipped")
		require.ErrorContains(t, solver.Step(append(s.run(-50, 70), nil)), "parameter 1 is nil")
		require.Equal(t, []float64{1, 1}, s.weights())
		require.NoError(t, solver.Step(s.run(3, -4)))
		require.InDeltaSlice(t, []float64{0.9, 1.1}, s.weights(), 1e-6)
	})
}

func TestModelsOfTheSameNamesHaveTheirOwnMoments(t *testing.T) {
	onEachTrainer(t, func(t *testing.T, start starter) {
		a, b, shared := newSlope(t, start, nil), newSlope(t, start, nil), nn.NewAdamW(0.1)
		wantA, wantB, solverA, solverB := newSlope(t, start, nil), newSlope(t, start, nil), nn.NewAdamW(0.1), nn.NewAdamW(0.1)
		otherGraph := slopeOf(t, start, a.params, nil)
		for i, x := range []float64{1, -3, 2, 5} {
			modelA, modelB := []*slope{a, otherGraph}[i%2].run(x, 1), b.run(-1, x*x)
			if i < 2 {
				require.NoError(t, errors.Join(shared.Step(modelA), shared.Step(modelB)))
			} else {
				require.NoError(t, shared.Step([]gorgonia.ValueGrad{modelB[0], modelA[0]}))
			}
			require.NoError(t, errors.Join(solverA.Step(wantA.run(x, 1)), solverB.Step(wantB.run(-1, x*x))))
		}
		require.Equal(t, [][]float64{wantA.weights(), wantB.weights()}, [][]float64{a.weights(), b.weights()})

		// A checkpoint has the moments of its own parameters, and a load leaves those of others alone.
		path, resumed := filepath.Join(t.TempDir(), "b"), newSlope(t, start, nil)
		require.NoError(t, (&nn.Checkpoint{Params: b.params, Solver: shared}).Save(path))
		require.NoError(t, (&nn.Checkpoint{Params: resumed.params, Solver: shared}).Load(path))
		require.NoError(t, errors.Join(shared.Step(a.run(1, 1)), shared.Step(resumed.run(1, 1)), solverA.Step(wantA.run(1, 1)), solverB.Step(wantB.run(1, 1))))
		require.Equal(t, [][]float64{wantA.weights(), wantB.weights()}, [][]float64{a.weights(), resumed.weights()})

		accumulating := get(nn.Accumulate(shared, 2))
		require.NoError(t, accumulating.Step(a.run(1, 1)))
		require.ErrorContains(t, accumulating.Step(b.run(1, 1)), "but other weights")
	})
}

func TestMomentsFollowANodeButNotACopy(t *testing.T) {
	var logged bytes.Buffer
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&logged, nil)))
	onEachTrainer(t, func(t *testing.T, start starter) {
		logged.Reset()
		s, want, solver, wantSolver := newSlope(t, start, nil), newSlope(t, start, nil), nn.NewAdamW(0.1), nn.NewAdamW(0.1)
		for _, x := range []float64{1, -3, 2} {
			require.NoError(t, errors.Join(solver.Step(s.run(x, 1)), wantSolver.Step(want.run(x, 1))))
			require.NoError(t, gorgonia.Let(s.w, valueOf(tensor.Float32, s.weights(), 2)))
			runtime.GC()
		}
		require.Equal(t, want.weights(), s.weights())
		require.NoError(t, wantSolver.Step(newSlope(t, start, nil).run(1, 1)))
		require.Empty(t, logged.String())

		for range 2 {
			c, weights := gains(tensor.Float32, "slope")
			copy(weights.Float32s(), want.w.Value().Data().([]float32))
			require.NoError(t, wantSolver.Step(slopeOf(t, start, c.Params, nil).run(1, 1)))
		}
		require.Equal(t, 1, strings.Count(logged.String(), "was given a copy of weights"))
	})
}

func TestAccumulatorWeighsItsBatches(t *testing.T) {
	onEachTrainer(t, func(t *testing.T, start starter) {
		for _, unit := range []float64{1, 1e300, 1e-300} {
			inner := new(recorder)
			s, a := newSlope(t, start, nil), nn.NewAccumulator(inner)
			require.NoError(t, errors.Join(a.Flush(s.model), a.Add(s.model, 0), a.Flush(s.model)), "before any run")
			require.NoError(t, errors.Join(a.Add(s.run(8, 0x1p127), unit), a.Add(s.run(nan, inf), 0), a.Add(s.run(-4, 0x1p127), 3*unit)))
			require.Empty(t, inner.seen)
			require.NoError(t, errors.Join(a.Flush(s.model), a.Flush(s.model)))
			require.NoError(t, a.Add(s.run(nan, 9), unit))
			a.Reset()
			require.NoError(t, errors.Join(a.Flush(s.model), a.Add(s.run(5, 6), 7*unit), a.Flush(s.model)))
			require.Equal(t, [][]float64{{-1, 0x1p127}, {5, 6}}, inner.seen)
		}
	})
}

func TestAccumulatorWithOtherSolvers(t *testing.T) {
	onEachTrainer(t, func(t *testing.T, start starter) {
		adamW := func() *nn.AdamW { return &nn.AdamW{LearningRate: 0.3, Beta1: 0.5, Epsilon: 1, ClipNorm: 2} }
		scaler, wantSolver := nn.NewLossScaler(adamW()), adamW()
		scaler.GrowthInterval = 1
		s, want, a := newSlope(t, start, scaler), newSlope(t, start, nil), nn.NewAccumulator(scaler)
		for _, x := range []float64{1, inf, -3} {
			require.NoError(t, errors.Join(a.Add(s.run(4*x, 0), 1), a.Add(s.run(0, 4), 3), a.Flush(s.model)))
			if x != inf {
				require.NoError(t, wantSolver.Step(want.run(x, 3)))
			}
		}
		require.Equal(t, want.weights(), s.weights())
		require.Equal(t, 1, scaler.Skipped())
	})

	// Gorgonia's solver by itself would update only one term of a sum.
	g := gorgonia.NewGraph()
	u, v, k := leaf(g, "u", valueOf(tensor.Float64, nil, 2)), leaf(g, "v", valueOf(tensor.Float64, nil, 2)), leaf(g, "k", valueOf(tensor.Float64, []float64{3}))
	get(gorgonia.Grad(add(sum(add(u, v)), must(gorgonia.Square(k))), u, v, k))
	require.NoError(t, runGraph(u))
	a, model := nn.NewAccumulator(gorgonia.NewVanillaSolver(gorgonia.WithLearnRate(0.25))), []gorgonia.ValueGrad{u, v, k}
	require.NoError(t, errors.Join(a.Add(model, 5), a.Flush(model)))
	require.Equal(t, [][]float64{{-0.25, -0.25}, {-0.25, -0.25}, {1.5}}, [][]float64{floats(u.Value()), floats(v.Value()), floats(k.Value())})
}

func TestALoadDropsTheBatchesBeforeIt(t *testing.T) {
	onEachTrainer(t, func(t *testing.T, start starter) {
		inner, path := new(recorder), filepath.Join(t.TempDir(), "run")
		s, other, a := newSlope(t, start, nil), newSlope(t, start, nil), nn.NewAccumulator(inner)
		c := nn.Checkpoint{Params: s.params}
		require.NoError(t, errors.Join(c.Save(path), a.Add(s.run(9, 9), 1), c.Load(path), a.Flush(s.model)))
		require.Empty(t, inner.seen)

		require.NoError(t, a.Add(s.run(9, 9), 1))
		s.run(7, 7)
		require.NoError(t, errors.Join(c.Load(path), a.Add(s.run(1, 2), 1)))
		require.Error(t, c.Load(path+"-missing"))
		require.NoError(t, errors.Join((&nn.Checkpoint{Params: other.params}).Load(path), a.Add(s.run(3, 4), 1), a.Flush(s.model)))
		require.Equal(t, [][]float64{{2, 3}}, inner.seen)
	})
}

func TestAccumulatorRefusesBadArguments(t *testing.T) {
	onEachTrainer(t, func(t *testing.T, start starter) {
		inner := new(recorder)
		s, other, a := newSlope(t, start, nil), newSlope(t, start, nil), nn.NewAccumulator(inner)
		require.ErrorContains(t, a.Add(s.model, 1), "parameter 0 (slope.weight): it has no gradient")
		require.NoError(t, a.Add(s.run(1, 2), math.MaxFloat64/2))
		for message, err := range map[string]error{
			"nn.Accumulator.Add: weight is -1":                   a.Add(s.run(9, 9), -1),
			"nn.Accumulator.Add: weight is NaN":                  a.Add(s.run(9, 9), nan),
			"nn.Accumulator.Add: weight is +Inf":                 a.Add(s.run(9, 9), inf),
			"nn.Accumulator.Add: the sum of the weights is +Inf": a.Add(s.run(9, 9), math.MaxFloat64),
			"nn.Accumulator.Add: parameter 1 is nil":             a.Add(append(s.run(9, 9), nil), 1),
			"nn.Accumulator.Add: the parameters are not those":   a.Add(other.run(9, 9), 1),
			"nn.Accumulator.Flush: the parameters are not those": a.Flush(other.model),
			"nn.Accumulator.Add: it has no solver":               nn.NewAccumulator(nil).Add(s.model, 1),
			"nn.Accumulator.Flush: it has no solver":             new(nn.Accumulator).Flush(s.model),
		} {
			require.ErrorContains(t, err, message)
		}
		require.NoError(t, errors.Join(a.Add(s.run(3, 4), math.MaxFloat64/2), a.Flush(s.model)))
		require.NoError(t, errors.Join(a.Add(other.run(5, 6), 1), a.Flush(other.model)))
		require.Equal(t, [][]float64{{2, 3}, {5, 6}}, inner.seen)
	})
}
