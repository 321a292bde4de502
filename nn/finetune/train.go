package finetune

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"time"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops/half"
)

// reportEvery is the least time between two lines of progress.
const reportEvery = 2 * time.Second

type trainer struct {
	*session
	training, evaluation *lossGraph
	solver               gorgonia.Solver
	accumulator          *nn.Accumulator
}

// newTrainer returns a trainer to close, even with an error.
func (s *session) newTrainer() (t *trainer, err error) {
	s.saved.Solver = &nn.AdamW{
		LearningRate: s.LearningRate, Beta1: 0.9, Beta2: 0.999, Epsilon: 1e-8, WeightDecay: s.WeightDecay, DecayGroups: nn.DecayMatrices,
		ClipNorm: 1, Schedule: nn.WarmupCosine(s.report.Steps/20, s.report.Steps, 0.1),
	}
	t = &trainer{session: s, solver: s.saved.Solver}
	if s.Dtype == half.Float16 {
		s.saved.Scaler = nn.NewLossScaler(t.solver)
		t.solver = s.saved.Scaler
	}
	if s.ranks.mesh != nil {
		if t.solver, err = s.ranks.mesh.DataParallel(t.solver, dataAxis); err != nil {
			return t, err
		}
	}
	t.accumulator = nn.NewAccumulator(t.solver)
	if t.training, err = s.newLossGraph(true); err != nil {
		return t, err
	}
	if len(s.data.heldOut) > 0 {
		if t.evaluation, err = s.newLossGraph(false); err != nil {
			return t, err
		}
	}
	if s.Resume {
		err = s.saved.Load(s.checkpointPath())
	}
	return t, err
}

func (t *trainer) close() (err error) {
	for _, l := range []*lossGraph{t.training, t.evaluation} {
		if l != nil {
			err = errors.Join(err, l.vm.Close())
		}
	}
	return err
}

func (t *trainer) run(ctx context.Context) (err error) {
	t.describe()
	if err := t.drawLoss(); err != nil { // now, to find a folder that cannot be written before any time is spent
		return err
	}
	if !t.Resume {
		if t.report.HeldOutBefore, err = t.heldOutLoss(ctx); err != nil {
			return err
		}
	}
	if t.evaluation != nil {
		t.say("held-out loss before: %.4f", t.report.HeldOutBefore)
	}
	if err := t.train(ctx); err != nil {
		return err
	}
	if err := t.saveResult(context.WithoutCancel(ctx)); err != nil {
		return err
	}
	if !t.report.Finished() {
		t.say("stopped after step %d of %d; the run can be resumed", len(t.report.Losses), t.report.Steps)
		return nil
	}
	t.report.HeldOutAfter, err = t.heldOutLoss(ctx)
	if t.evaluation == nil || errors.Is(err, errStopped) {
		return nil
	}
	if err != nil {
		return err
	}
	t.say("held-out loss after: %.4f (before: %.4f)", t.report.HeldOutAfter, t.report.HeldOutBefore)
	return t.drawLoss()
}

func (t *trainer) describe() {
	weights := 0
	for _, p := range t.saved.Params.All() {
		weights += p.Value().Size()
	}
	what, where := "the whole model", fmt.Sprintf("the CPU (%d threads)", runtime.GOMAXPROCS(0))
	if !t.Full {
		what = fmt.Sprintf("a LoRA adapter of rank %d", t.Rank)
	}
	if t.Device != nil {
		where = t.Device.Name()
	}
	if t.ranks.size > 1 {
		where = fmt.Sprintf("%d × %s", t.ranks.size, where)
	}
	t.say("training %s, %d weights, in %s on %s: steps %d to %d, of up to %d tokens each",
		what, weights, value.Name(t.Dtype), where, min(len(t.report.Losses)+1, t.report.Steps), t.report.Steps, t.data.rowsPerStep*t.data.length)
}

// train takes steps until there are no more, or a rank wants to stop.
func (t *trainer) train(ctx context.Context) error {
	reported, saved := time.Now(), time.Now()
	var recent []row // since the last line of progress
	var steps int
	var sum float64
	for stop := false; !stop && !t.report.Finished(); {
		number := len(t.report.Losses)
		rows := t.data.step(number)
		mine, err := t.step(number, t.ranks.share(rows))
		if err != nil {
			return fmt.Errorf("step %d: %w", number+1, err)
		}
		var loss float64
		if loss, stop, err = t.ranks.add(mine, ctx.Err() != nil); err != nil {
			return err
		}
		if math.IsNaN(loss) || math.IsInf(loss, 0) {
			return fmt.Errorf("step %d: the loss is %v; try a lower LearningRate or a wider Dtype", number+1, loss)
		}
		t.report.Losses = append(t.report.Losses, loss/float64(slices.Concat(rows...).targets()))
		recent, steps, sum = append(recent, rows...), steps+1, sum+loss
		if elapsed := time.Since(reported); elapsed >= reportEvery || number == 0 || stop || t.report.Finished() {
			all, left := slices.Concat(recent...), elapsed/time.Duration(steps)*time.Duration(t.report.Steps-number-1)
			t.say("step %d/%d  loss %.4f  %.0f tokens a second  %v left",
				number+1, t.report.Steps, sum/float64(all.targets()), float64(all.positions())/elapsed.Seconds(), left.Round(time.Second))
			reported, recent, steps, sum = time.Now(), nil, 0, 0
		}
		if time.Since(saved) >= t.SaveEvery {
			if err := t.saveProgress(); err != nil {
				return err
			}
			saved = time.Now()
		}
	}
	return nil
}

// step trains on this rank's rows, and returns the sum of their losses. Where float16 gradients overflow,
// it tries again at the scaler's lower factor: a short run cannot spare the steps.
func (t *trainer) step(number int, rows []row) (float64, error) {
	scaler := t.saved.Scaler
	if scaler == nil {
		return t.tryStep(number, rows)
	}
	for {
		factor, skipped := scaler.Factor(), scaler.Skipped()
		sum, err := t.tryStep(number, rows)
		switch {
		case err != nil || scaler.Skipped() == skipped:
			return sum, err
		case scaler.Factor() == factor:
			return 0, errors.New("the gradients are not finite at any scale; try a lower LearningRate or a wider Dtype")
		}
	}
}

// tryStep weighs each batch by its targets, so the step is that of one batch of all the rows.
func (t *trainer) tryStep(number int, rows []row) (sum float64, err error) {
	l := t.training
	seeds := rand.New(rand.NewPCG(t.Seed, dropoutStream+uint64(number*t.ranks.size+t.ranks.rank)))
	for batch := range slices.Chunk(rows, l.rows()) {
		if err := l.bind(batch); err != nil {
			return 0, err
		}
		if l.seed != nil {
			if err := gorgonia.Let(l.seed, int(seeds.Int32())); err != nil {
				return 0, err
			}
		}
		if t.ranks.size == 1 && t.data.rowsPerStep == l.rows() {
			if err := l.vm.Train(t.solver, l.trained); err != nil {
				return 0, err
			}
			return l.sum(batch), nil
		}
		if err := l.vm.RunAll(); err != nil {
			return 0, err
		}
		sum += l.sum(batch)
		if err := t.accumulator.Add(l.trained, float64(slices.Concat(batch...).targets())); err != nil {
			return 0, err
		}
	}
	return sum, t.accumulator.Flush(l.trained)
}

var errStopped = fmt.Errorf("stopped while measuring the held-out loss: %w", context.Canceled)

// heldOutLoss returns 0 if nothing is held out.
func (t *trainer) heldOutLoss(ctx context.Context) (float64, error) {
	l := t.evaluation
	if l == nil {
		return 0, nil
	}
	var mine float64
	for batch := range slices.Chunk(t.ranks.share(t.data.heldOut), l.rows()) {
		if ctx.Err() != nil {
			break
		}
		if err := l.bind(batch); err != nil {
			return 0, err
		}
		if err := l.vm.RunAll(); err != nil {
			return 0, err
		}
		mine += l.sum(batch)
	}
	sum, stop, err := t.ranks.add(mine, ctx.Err() != nil)
	switch {
	case err != nil:
		return 0, err
	case stop:
		return 0, errStopped
	case math.IsNaN(sum) || math.IsInf(sum, 0):
		return 0, fmt.Errorf("the held-out loss is %v; try a wider Dtype or a lower LearningRate", sum)
	}
	return sum / float64(slices.Concat(t.data.heldOut...).targets()), nil
}
