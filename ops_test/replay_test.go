package ops_test

import (
	"errors"
	"math"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/gpt/model"
	gpu "github.com/fusegrad/fusegrad/internal/cuda"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// gptOnMachine is a model on a machine, with its batch.
type gptOnMachine struct {
	*model.GPT
	*machine.Machine
	ids, labels []int
	labelNode   *node
	loss        *node
	weights     gorgonia.Nodes
	model       []gorgonia.ValueGrad
	solver      *nn.AdamW
}

const gptBatch, gptContext, gptVocabulary = 2, 16, 301

// plainly leaves out all that this file tests, to give the right answers.
var plainly = machine.Config{Skip: []string{machine.Replay, machine.HalfCopies}}

func newGPTWeights(dt tensor.Dtype) *model.GPT {
	return get(model.New(model.Config{Vocabulary: gptVocabulary, Context: gptContext, Width: 64, Heads: 1, Layers: 1, Classic: true}, dt, 1))
}

func newGPTOnMachine(t *testing.T, d *machine.Device, dt tensor.Dtype, config machine.Config) *gptOnMachine {
	t.Helper()
	weights := dt
	if isHalf(dt) {
		weights = tensor.Float32
	}
	return startGPT(t, d, newGPTWeights(weights), dt, config, false)
}

func startGPT(t *testing.T, d *machine.Device, weights *model.GPT, dt tensor.Dtype, config machine.Config, keepsLabels bool) *gptOnMachine {
	t.Helper()
	s, g := &gptOnMachine{GPT: weights, ids: make([]int, gptBatch*gptContext), labels: make([]int, gptBatch*gptContext)}, gorgonia.NewGraph()
	s.labelNode = leaf(g, "labels", labelsOf(s.labels, gptBatch, gptContext))
	s.loss = must(nn.Sequential{s.Features(dt, nil), nn.LinearCrossEntropyLoss{Output: s.Tokens.Tied(), Labels: s.labelNode}}.
		Forward(leaf(g, "ids", labelsOf(s.ids, gptBatch, gptContext))))
	s.weights = s.Params.Nodes(g)
	s.model = gorgonia.NodesToValueGrads(s.weights)
	get(gorgonia.Grad(s.loss, s.weights...))
	if d == nil {
		d = machine.NewHost()
	} else {
		config.Keep = slices.Clone(s.weights)
	}
	if keepsLabels {
		config.Keep = append(config.Keep, s.labelNode)
	}
	s.Machine = newMachine(t, d, g, config)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	s.solver = nn.NewAdamW(0.01)
	s.solver.ClipNorm, s.solver.Schedule, s.solver.DecayGroups = 0.5, nn.WarmupCosine(3, 20, 0.1), nn.DecayMatrices
	return s
}

// draw fills in a batch, with so many labels ignored.
func (s *gptOnMachine) draw(seed, ignored int) {
	r := seeded(seed)
	for i := range s.ids {
		s.ids[i], s.labels[i] = r.IntN(gptVocabulary), r.IntN(gptVocabulary)
	}
	for _, row := range r.Perm(len(s.labels))[:ignored] {
		s.labels[row] = -100
	}
}

func (s *gptOnMachine) train() error { return s.Train(s.solver, s.model) }

func (s *gptOnMachine) runAndStep() error {
	if err := s.RunAll(); err != nil {
		return err
	}
	return s.solver.Step(s.model)
}

func requireSameGPT(t *testing.T, want, got *gptOnMachine, when ...any) {
	t.Helper()
	same := func(a, b gorgonia.Value) bool {
		return slices.Equal(kernel.Elements[byte](packed(a)), kernel.Elements[byte](packed(b)))
	}
	require.True(t, same(want.loss.Value(), got.loss.Value()), "%v: the loss is %v; want %v", when, got.loss.Value(), want.loss.Value())
	for i, w := range want.weights {
		require.True(t, same(w.Value(), got.weights[i].Value()), "%v: %s", when, w.Name())
		require.True(t, same(get(w.Grad()), get(got.weights[i].Grad())), "%v: the gradient of %s", when, w.Name())
	}
}

func TestTrainIsRunAllAndStep(t *testing.T) {
	compare := func(t *testing.T, d *machine.Device) {
		for _, dt := range allTypes {
			want, got := newGPTOnMachine(t, d, dt, plainly), newGPTOnMachine(t, d, dt, machine.Config{})
			for step, ignored := range []int{0, 0, 0, 24, 24, 24, 5, 0, 0} {
				for _, s := range []*gptOnMachine{want, got} {
					s.draw(step, ignored)
					s.solver.ClipNorm = float64(step%3) / 2
				}
				require.NoError(t, errors.Join(want.runAndStep(), got.train()))
				requireSameGPT(t, want, got, dt, step)
			}
		}
	}
	t.Run("host", func(t *testing.T) { compare(t, nil) })
	onEachQueue(t, func(t *testing.T, d *machine.Device, replayed func() int) {
		before := replayed()
		compare(t, d)
		require.Greater(t, replayed()-before, 2*8*len(allTypes), "both sides of the loss, and at times the loss")
	})
}

func TestASteadyStepWaitsOnceAndCastsNoWeight(t *testing.T) {
	for _, keepsLabels := range []bool{false, true} {
		counts := map[bool]int{}
		for _, skips := range []bool{false, true} {
			r, config := newSimulatedQueue(), machine.Config{}
			if skips {
				config.Skip = []string{machine.HalfCopies}
			}
			s := startGPT(t, machine.NewDevice(r), newGPTWeights(tensor.Float32), half.BFloat16, config, keepsLabels)
			for step := range 3 {
				s.draw(step, 24)
				r.waits, r.casts, r.replayed = 0, 0, 0
				require.NoError(t, s.train())
			}
			require.Equal(t, 1, r.waits)
			require.Equal(t, 3, r.replayed, "up to the loss, the loss, and the rest")
			counts[skips] = r.casts
			require.NoError(t, s.Close())
			require.Zero(t, r.open)
		}
		const weights, gradients = 1 + 6*2, 6 // the tied table, and six layers with their biases; those layers' matrices
		require.GreaterOrEqual(t, counts[true]-counts[false], weights+gradients)
	}
}

func TestHalfCopiesAreNotKeptAtTheCostOfMemory(t *testing.T) {
	const layers, width = 8, 1536
	g, params := gorgonia.NewGraph(), nn.NewParams(tensor.Float32, 1)
	x := unbound(g, "x", half.BFloat16, 2, width)
	for i := range layers {
		x = must(get(nn.NewLinear(params, strconv.Itoa(i), width, width)).Forward(x))
	}
	get(gorgonia.Grad(must(ops.CrossEntropy(x, unbound(g, "labels", tensor.Int, 2))), params.Nodes(g)...))
	var bytes []int
	for _, config := range []machine.Config{plainly, {}} {
		config.Keep = params.Nodes(g)
		vm := newMachine(t, machine.NewDevice(newSimulator()), g, config)
		bytes = append(bytes, vm.Bytes())
		require.NoError(t, vm.Close())
	}
	require.LessOrEqual(t, bytes[1], bytes[0]+16<<20)
}

func TestEveryChangeToAWeightShowsInTheNextRun(t *testing.T) {
	halved := func(n *node) gorgonia.Value {
		values := floats(n.Value())
		for i := range values {
			values[i] /= 2
		}
		return valueOf(tensor.Float32, values, n.Shape()...)
	}
	onEachQueue(t, func(t *testing.T, d *machine.Device, _ func() int) {
		for name, change := range map[string]func(s *gptOnMachine, saved string){
			"a Let of new tensors": func(s *gptOnMachine, _ string) {
				for _, w := range s.weights {
					require.NoError(t, gorgonia.Let(w, halved(w)))
				}
			},
			"a Let of the same tensor": func(s *gptOnMachine, _ string) {
				table := s.Tokens.Weight.Value()
				table.Float32s()[7]++
				require.NoError(t, gorgonia.Let(must(s.Tokens.Weight.Node(s.loss.Graph())), table))
			},
			"another solver": func(s *gptOnMachine, _ string) { require.NoError(t, nn.NewAdamW(0.1).Step(s.model)) },
			"a checkpoint": func(s *gptOnMachine, saved string) {
				require.NoError(t, (&nn.Checkpoint{Params: s.Params}).Load(saved))
			},
			"another machine": func(s *gptOnMachine, _ string) {
				other := startGPT(t, d, s.GPT, half.Float16, machine.Config{}, false)
				require.NoError(t, errors.Join(other.train(), other.train(), other.Close()))
			},
			"a step after the machine that ran last is closed": func(s *gptOnMachine, _ string) {
				other := startGPT(t, d, s.GPT, half.BFloat16, machine.Config{}, false)
				require.NoError(t, errors.Join(other.RunAll(), other.Close(), s.solver.Step(s.model)))
			},
		} {
			want, got := newGPTOnMachine(t, d, half.BFloat16, plainly), newGPTOnMachine(t, d, half.BFloat16, machine.Config{})
			saved := filepath.Join(t.TempDir(), "weights")
			require.NoError(t, (&nn.Checkpoint{Params: want.Params}).Save(saved))
			for step := range 5 {
				for _, s := range []*gptOnMachine{want, got} {
					s.draw(step, 0)
					if step == 3 {
						change(s, saved)
					}
					require.NoError(t, s.train())
				}
				requireSameGPT(t, want, got, name, step)
			}
		}
	})
}

// Train leaves the gradients in the half type until someone looks.
func TestEveryReaderOfAGradientSeesItAfterTrain(t *testing.T) {
	onEachQueue(t, func(t *testing.T, d *machine.Device, _ func() int) {
		for name, read := range map[string]func(s *gptOnMachine, w *node) []float64{
			"a solver": func(s *gptOnMachine, w *node) []float64 {
				require.NoError(t, nn.NewAdamW(0.1).Step(s.model))
				return floats(w.Value())
			},
			"another machine": func(_ *gptOnMachine, w *node) []float64 {
				g := gorgonia.NewGraph()
				x := unbound(g, "x", tensor.Float32, w.Shape()...)
				y := must(ops.SoftMax(x))
				vm := newMachine(t, d, g, machine.Config{})
				require.NoError(t, errors.Join(gorgonia.Let(x, get(w.Grad())), vm.RunAll(), vm.Close()))
				return floats(y.Value())
			},
			"its own machine": func(s *gptOnMachine, w *node) []float64 {
				require.NoError(t, errors.Join(gorgonia.Let(w, get(w.Grad())), s.RunAll()))
				return floats(w.Value())
			},
		} {
			var seen [][]float64
			for _, config := range []machine.Config{plainly, {}} {
				s := newGPTOnMachine(t, d, half.BFloat16, config)
				for step := range 3 {
					s.draw(step, 0)
					require.NoError(t, s.train())
				}
				seen = append(seen, read(s, s.loss.Graph().ByName("layers.0.up.weight")[0]))
			}
			require.True(t, slices.Equal(seen[0], seen[1]), name)
		}
	})
}

func TestAWriteToAHostWeightShowsInTheNextRun(t *testing.T) {
	s := newGPTOnMachine(t, nil, half.BFloat16, machine.Config{})
	require.NoError(t, errors.Join(s.train(), s.train()))
	clear(s.Tokens.Weight.Value().Float32s())
	require.NoError(t, s.RunAll())
	require.InDelta(t, math.Log(gptVocabulary), floats(s.loss.Value())[0], 1e-5)
}

func TestAStepThatFailsChangesNothing(t *testing.T) {
	onEachQueue(t, func(t *testing.T, d *machine.Device, _ func() int) {
		want, got := newGPTOnMachine(t, d, half.BFloat16, plainly), newGPTOnMachine(t, d, half.BFloat16, machine.Config{})
		for step := range 4 {
			got.draw(step, 0)
			got.ids[5] = gptVocabulary + step
			require.ErrorContains(t, got.train(), kernel.IndexError{Noun: "id", Value: int64(got.ids[5]), Row: 5, Choices: gptVocabulary}.Error())
			got.draw(step, 0)
			got.labels[6] = -3
			require.ErrorContains(t, got.train(), "label -3 in row 6")
			got.solver.Beta1 = 1
			got.draw(step, 0)
			require.ErrorContains(t, got.train(), "nn.AdamW: Beta1 is 1")
			got.solver.Beta1 = want.solver.Beta1

			want.draw(step, 0)
			require.NoError(t, errors.Join(want.runAndStep(), got.train()))
			requireSameGPT(t, want, got, step)
		}
		require.ErrorContains(t, got.Train(nil, got.model), "solver")
	})
}

// weighted is a cost whose gradients are the inputs that it returns.
func weighted(dt tensor.Dtype, lengths ...int) (g *gorgonia.ExprGraph, weights, gradients gorgonia.Nodes) {
	g = gorgonia.NewGraph()
	var cost *node
	for i, n := range lengths {
		name := string(rune('a' + i))
		weights = append(weights, leaf(g, name, randomValue(seeded(i), dt, 1, n)))
		gradients = append(gradients, leaf(g, "gradient "+name, valueOf(dt, nil, n)))
		term := must(gorgonia.Sum(must(gorgonia.HadamardProd(weights[i], gradients[i]))))
		if cost != nil {
			term = must(gorgonia.Add(cost, term))
		}
		cost = term
	}
	get(gorgonia.Grad(cost, weights...))
	return g, weights, gradients
}

// The lengths fall on both sides of a GPU's vectors and tiles, and a few gradients have squares beyond their type.
func TestOneLaunchStepsEveryTensor(t *testing.T) {
	lengths := []int{2, 8192, 5, 8191, 3*8192 + 6, 4}
	onEachQueue(t, func(t *testing.T, d *machine.Device, _ func() int) {
		for dt, huge := range map[tensor.Dtype]float64{tensor.Float32: 1e30, tensor.Float64: 1e200} {
			hostGraph, hostWeights, hostGradients := weighted(dt, lengths...)
			g, weights, gradients := weighted(dt, lengths...)
			host, vm := get(ops.Compile(hostGraph)), newMachine(t, d, g, machine.Config{Keep: weights})
			hostSolver, solver := nn.NewAdamW(0.1), nn.NewAdamW(0.1)
			for step, c := range []struct{ clip, outlier float64 }{{1, 1}, {1, 1}, {1, nan}, {1, inf}, {1e6, 1}, {1, huge}, {0, huge}, {0, 1}} {
				for i, n := range lengths {
					values := normals(seeded(10*step+i), n, 1)
					values[n-1] *= c.outlier
					require.NoError(t, errors.Join(gorgonia.Let(gradients[i], valueOf(dt, values, n)), gorgonia.Let(hostGradients[i], valueOf(dt, values, n))))
				}
				hostSolver.ClipNorm, solver.ClipNorm = c.clip, c.clip
				for _, err := range []error{host.Train(hostSolver, gorgonia.NodesToValueGrads(hostWeights)), vm.Train(solver, gorgonia.NodesToValueGrads(weights))} {
					if c.outlier < inf {
						require.NoError(t, err)
					} else {
						require.ErrorContains(t, err, "nn.AdamW: the gradients have length")
					}
				}
				for i, w := range weights {
					want := floats(hostWeights[i].Value())
					requireWithin(t, w.Name(), floats(w.Value()), want, func(int) float64 { return map[tensor.Dtype]float64{tensor.Float32: 4e-6, tensor.Float64: 1e-14}[dt] })
				}
			}
			require.NoError(t, errors.Join(host.Close(), vm.Close()))
		}
	})
}

// countedSteps embeds a solver that a machine could step by itself.
type countedSteps struct {
	*nn.AdamW
	steps int
}

func (c *countedSteps) Step(model []gorgonia.ValueGrad) error {
	c.steps++
	return c.AdamW.Step(model)
}

func TestTrainCallsTheStepOfAnyOtherSolver(t *testing.T) {
	s := newGPTOnMachine(t, machine.NewDevice(newSimulatedQueue()), tensor.Float32, machine.Config{})
	solver := &countedSteps{AdamW: s.solver}
	for range 3 {
		require.NoError(t, s.Train(solver, s.model))
	}
	require.Equal(t, 3, solver.steps)
}

func TestKeptLabelsAreFetchedAgainAfterALet(t *testing.T) {
	onEachQueue(t, func(t *testing.T, d *machine.Device, _ func() int) {
		want := newGPTOnMachine(t, d, tensor.Float32, plainly)
		got := startGPT(t, d, newGPTWeights(tensor.Float32), tensor.Float32, machine.Config{}, true)
		for step, ignored := range []int{3, 3, 3, 32, 0} {
			want.draw(step, ignored)
			got.draw(step, ignored)
			require.NoError(t, gorgonia.Let(got.labelNode, labelsOf(got.labels, gptBatch, gptContext)))
			require.NoError(t, errors.Join(want.RunAll(), got.RunAll()))
			requireSameGPT(t, want, got, step)
			got.draw(step, 7) // which does not reach the device without a Let
			got.ids = append(got.ids[:0], want.ids...)
			require.NoError(t, got.RunAll())
			requireSameGPT(t, want, got, step)
		}
	})
}

func TestAReplayFollowsItsInputsAndPlan(t *testing.T) {
	onEachQueue(t, func(t *testing.T, d *machine.Device, replayed func() int) {
		g := gorgonia.NewGraph()
		x := leaf(g, "x", valueOf(tensor.Float32, nil, 4, 5000))
		y := must(ops.SoftMax(x))
		var middle gorgonia.Value
		gorgonia.Read(y, &middle)
		z := must(ops.LogSumExp(y, 1))
		vm := newMachine(t, d, g, machine.Config{Keep: gorgonia.Nodes{x}})
		defer func() { require.NoError(t, vm.Close()) }()
		for round, plan := range []ops.Plan{ops.PlanAuto, ops.PlanSplit, ops.PlanThreePass} {
			require.NoError(t, ops.ForcePlan(y, plan))
			require.NoError(t, gorgonia.Let(x, randomValue(seeded(round), tensor.Float32, 3, 4, 5000)))
			before := replayed()
			require.NoError(t, vm.RunAll())
			require.Equal(t, before, replayed(), "the old graph has the old address and plan")
			want := slices.Concat(floats(middle), floats(z.Value()))
			for range 2 {
				require.NoError(t, vm.RunAll())
				require.Equal(t, want, slices.Concat(floats(middle), floats(z.Value())))
			}
			require.Greater(t, replayed(), before)
		}
	})
}

// Each device moves its workspaces while its first machine has graphs, and captures while the others work.
func TestDevicesOfOneGPUReplaySideBySide(t *testing.T) {
	want := newGPTOnMachine(t, rawGPU(t), half.BFloat16, plainly)
	const steps = 8
	for step := range steps {
		want.draw(step, 0)
		require.NoError(t, want.train())
	}
	var all []*gptOnMachine
	var done sync.WaitGroup
	errs := make([]error, 3)
	for i := range errs {
		d := get(gpu.Open(0))
		t.Cleanup(func() { require.NoError(t, d.Close()) })
		s := newGPTOnMachine(t, machine.NewDevice(d), half.BFloat16, machine.Config{})
		all = append(all, s)
		done.Go(func() {
			for step := range steps {
				s.draw(step, 0)
				errs[i] = errors.Join(errs[i], s.train())
				if step == steps/2 {
					errs[i] = errors.Join(errs[i], d.Use(func() error {
						return d.WithScratch(64<<20, func(b kernel.Buffer) error { return d.Run("", kernel.Fill{Dst: b.As(kernel.Float32), Value: nan}) })
					}))
				}
			}
		})
	}
	done.Wait()
	require.NoError(t, errors.Join(errs...))
	for i, s := range all {
		requireSameGPT(t, want, s, i)
	}
}

func TestASteadyStepAllocatesLittle(t *testing.T) {
	check := func(t *testing.T, d *machine.Device) {
		s := newGPTOnMachine(t, d, half.BFloat16, machine.Config{})
		s.draw(1, 8)
		require.NoError(t, errors.Join(s.train(), s.train(), s.train()))
		var err error
		allocations := testing.AllocsPerRun(5, func() { err = errors.Join(err, s.train()) })
		require.NoError(t, err)
		t.Log(allocations, "allocations")
		require.Less(t, allocations, 100.0)
	}
	t.Run("host", func(t *testing.T) { check(t, nil) })
	t.Run(onGPU.name, func(t *testing.T) { check(t, rawGPU(t)) })
}
