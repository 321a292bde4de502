// Package finetune trains a pretrained language model on a file of conversations or texts: a LoRA adapter
// that peft opens, or all the weights. The command examples/finetune is flags over [Run].
package finetune

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/nn/tokenizer"
)

// Report is what a run found and did. A loss is the mean, in nats, over the tokens that are trained on.
type Report struct {
	Examples int // records in the data
	Cut      int // those that lost the end of an answer, since a row is too short
	Dropped  int // those that have nothing to learn from within a row
	Split    int // texts that take several rows

	Steps  int       // that the run has in all
	Losses []float64 // of each step so far, those before a resume included

	// The held-out losses are 0 where they were not measured.
	HeldOutBefore, HeldOutAfter float64
}

// Finished reports whether all the steps were taken.
func (r Report) Finished() bool { return r.Steps > 0 && len(r.Losses) >= r.Steps }

// Run fine-tunes a model and saves the result. It checks all of the data before the first step.
// If ctx ends during training, Run completes the step, saves, and returns no error and a report that is not Finished.
// Every rank of a World must call it with the same Config.
func Run(ctx context.Context, config Config) (Report, error) {
	s := &session{Config: config}
	if err := s.run(ctx); err != nil {
		return s.report, fmt.Errorf("finetune.Run: %w", err)
	}
	return s.report, nil
}

// A session is one rank's run.
type session struct {
	Config
	ranks   *ranks
	model   *pretrained.Model
	adapter *pretrained.Adapter // nil if Full
	data    *dataset
	report  Report

	started  time.Time // of the run, before any resume: the date that templates write
	identity identity
	saved    nn.Checkpoint
}

func (s *session) run(ctx context.Context) (err error) {
	if err := s.check(); err != nil {
		return err
	}
	s.setDefaults()
	if s.ranks, err = joinRanks(s.World); err != nil {
		return err
	}
	if s.Log == nil || s.ranks.rank > 0 {
		s.Log = io.Discard
	}
	previous, err := s.readProgress()
	if err != nil {
		return err
	}
	if err := s.load(ctx); err != nil {
		return err
	}
	if err := s.takeUp(previous); err != nil {
		return err
	}
	t, err := s.newTrainer()
	defer func() { err = errors.Join(err, t.close()) }()
	if err != nil {
		return err
	}
	return t.run(ctx)
}

func (s *session) say(format string, args ...any) {
	_, _ = fmt.Fprintf(s.Log, format+"\n", args...) // a closed log is no reason to lose the run
}

// load reads the model and the data.
func (s *session) load(ctx context.Context) error {
	records, heldOut, err := s.readFiles() // first, since a model may take long to download
	if err != nil {
		return err
	}
	tok, err := tokenizer.Load(ctx, s.Model)
	if err == nil && s.Template != "" {
		tok, err = tok.WithTemplate(s.Template)
	}
	if err != nil {
		return err
	}
	if err := s.loadModel(ctx); err != nil {
		return err
	}
	longest := s.model.Config().Context
	if s.Length > longest {
		return fmt.Errorf("the Length is %d, and the model's context is %d", s.Length, longest)
	}
	if s.Data == "" {
		s.Length = cmp.Or(s.Length, min(sampleLength, longest))
	}
	s.Length = cmp.Or(s.Length, min(defaultLength, longest))
	s.StepTokens = cmp.Or(s.StepTokens, s.Length*s.Batch*s.ranks.size)
	return s.prepareData(ctx, tok, records, heldOut)
}

func (s *session) loadModel(ctx context.Context) (err error) {
	var opts []pretrained.Option
	switch {
	case s.Full:
		opts = append(opts, pretrained.WithDtype(tensor.Float32))
	case s.Dtype != tensor.Float32 || s.Device != nil: // a GPU would widen half weights again for every product
		opts = append(opts, pretrained.WithDtype(s.Dtype))
	}
	if s.model, err = pretrained.Load(ctx, s.Model, opts...); err != nil {
		return err
	}
	if s.Full {
		s.saved.Params = s.model.Params()
		return nil
	}
	s.adapter, err = s.model.NewAdapter(pretrained.AdapterConfig{Targets: s.Targets, Rank: s.Rank, Alpha: s.Alpha, Dropout: s.Dropout, Seed: s.Seed})
	if err != nil {
		return err
	}
	s.saved.Params = s.adapter.Params()
	return nil
}
