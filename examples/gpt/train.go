package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops/dist"
	"github.com/fusegrad/fusegrad/ops/half"
)

// report is the mean training loss since the last one, and the held-out loss.
type report struct {
	Step              int
	Training, HeldOut float64
}

const reportsPerRun = 10

type trainer struct {
	*session
	training, evaluation *lossGraph
	// One of these is set: the solver, if each step is one batch of one rank.
	solver      gorgonia.Solver
	accumulator *nn.Accumulator
}

func (s *session) newTrainer() (*trainer, error) {
	if s.Batch < s.world.Size() {
		return nil, fmt.Errorf("-batch is %d, too few to share among %d ranks", s.Batch, s.world.Size())
	}
	mesh, err := s.world.Mesh(dist.Axis{Name: dataAxis, Size: -1})
	if err != nil {
		return nil, err
	}
	s.saved.Solver = &nn.AdamW{
		LearningRate: s.LearningRate, Beta1: 0.9, Beta2: 0.95, Epsilon: 1e-8, WeightDecay: 0.1, DecayGroups: nn.DecayMatrices,
		ClipNorm: 1, Schedule: nn.WarmupCosine(s.Steps/20, s.Steps, 0.1),
	}
	var solver gorgonia.Solver = s.saved.Solver
	if s.activations == half.Float16 {
		s.saved.Scaler = nn.NewLossScaler(solver)
		solver = s.saved.Scaler
	}
	t := &trainer{session: s, solver: solver}
	if s.Accumulate > 1 || s.world.Size() > 1 {
		parallel, err := mesh.DataParallel(solver, dataAxis)
		if err != nil {
			return nil, err
		}
		t.solver, t.accumulator = nil, nn.NewAccumulator(parallel)
	}
	if t.training, err = s.newLossGraph(mesh, t.differentiate); err != nil {
		return nil, err
	}
	if t.evaluation, err = s.newLossGraph(mesh, nil); err == nil && s.resume {
		err = s.saved.Load(s.checkpoint)
	}
	return t, err
}

func (t *trainer) differentiate(l *lossGraph) (err error) {
	cost := l.loss
	if t.saved.Scaler != nil {
		if cost, err = t.saved.Scaler.Scale(cost); err != nil {
			return err
		}
	}
	_, err = gorgonia.Grad(cost, l.weights...)
	return err
}

func (s *session) train(ctx context.Context) error {
	t, err := s.newTrainer()
	if err != nil {
		return err
	}
	size := 0
	for _, p := range s.gpt.Params.All() {
		size += p.Value().Size()
	}
	s.say("%s: %d words to learn, %d held out, vocabulary %d", s.data.name, len(s.data.training), len(s.data.heldOut), s.Vocabulary)
	s.say("%d parameters; %d × %s in %s; from step %d", size, s.world.Size(), s.dev.Name(), s.Dtype, s.saved.Step)
	// Now, so that a path that cannot be written is found before any time is spent.
	if err = s.drawLoss(); err == nil {
		err = s.save()
	}
	if err != nil {
		return err
	}
	for s.saved.Step < s.Steps {
		stopped, err := t.trainUntilReport(ctx)
		if err != nil {
			return err
		}
		if err := errors.Join(s.save(), s.drawLoss()); err != nil {
			return err
		}
		if stopped {
			break
		}
	}
	s.say("saved step %d in %s; %s", s.saved.Step, s.checkpoint, s.dev.Memory())
	if s.saved.Step < s.Steps {
		s.say("go on with -resume")
	}
	// This brings the weights back from a GPU, for the sample.
	return errors.Join(t.training.vm.Close(), t.evaluation.vm.Close())
}

func (t *trainer) trainUntilReport(ctx context.Context) (stopped bool, err error) {
	start, steps, sum := time.Now(), 0, 0.0
	for due := t.saved.Step * reportsPerRun / t.Steps; t.saved.Step*reportsPerRun/t.Steps == due; t.saved.Step++ {
		if t.training.wishes.Value() != nil && t.training.wishes.Value().Data().(float32) > 0 {
			return true, nil
		}
		loss, err := t.step(ctx.Err() != nil)
		if err != nil {
			return false, fmt.Errorf("step %d: %w", t.saved.Step+1, err)
		}
		steps, sum = steps+1, sum+loss
	}
	speed := float64(steps*t.Accumulate*t.Batch*t.Context) / time.Since(start).Seconds()
	r := report{Step: t.saved.Step, Training: sum / float64(steps)}
	if r.HeldOut, err = t.heldOutLoss(); err == nil && !(r.Training+r.HeldOut < math.Inf(1)) {
		err = fmt.Errorf("the loss at step %d is %v; try a lower -rate", r.Step, r.HeldOut)
	}
	t.history = append(t.history, r)
	t.say("step %4d/%d  loss %.4f  held out %.4f  %.0f tokens a second", r.Step, t.Steps, r.Training, r.HeldOut, speed)
	return false, err
}

// step depends only on the seed and the step's number, so that a resumed run goes on exactly.
func (t *trainer) step(wantsToStop bool) (mean float64, err error) {
	if wantsToStop {
		err = gorgonia.Let(t.training.vote, float32(1))
	}
	random, starts := rand.New(rand.NewPCG(t.Seed, uint64(t.saved.Step))), make([]int, t.Batch)
	weights := gorgonia.NodesToValueGrads(t.training.weights)
	tokens := t.training.labels.Shape().TotalSize() // this rank's, none of which is padding
	for range t.Accumulate {
		for i := range starts {
			starts[i] = random.IntN(len(t.data.training) - t.Context)
		}
		if err = errors.Join(err, gorgonia.Let(t.training.seed, int(random.Int32())+t.world.Rank())); err != nil {
			return 0, err
		}
		loss, err := t.training.run(t.data.training, starts, t.solver)
		if err != nil || t.accumulator == nil {
			return loss, err
		}
		if err := t.accumulator.Add(weights, float64(tokens)); err != nil {
			return 0, err
		}
		mean += loss / float64(t.Accumulate)
	}
	return mean, t.accumulator.Flush(weights)
}

func (t *trainer) heldOutLoss() (mean float64, err error) {
	const mostBatches = 32
	starts := make([]int, min((len(t.data.heldOut)-1)/t.Context, mostBatches*t.Batch))
	for i := range starts {
		starts[i] = i * ((len(t.data.heldOut) - 1) / len(starts))
	}
	for batch := range slices.Chunk(starts, t.Batch) {
		loss, err := t.evaluation.run(t.data.heldOut, batch, nil)
		if err != nil {
			return 0, err
		}
		mean += loss * float64(len(batch)) / float64(len(starts))
	}
	return mean, nil
}
