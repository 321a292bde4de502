package finetune

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
	"github.com/fusegrad/fusegrad/nn/tokenizer"
)

// mostHeldOut bounds the examples that are taken from the data, so that measuring stays quick.
const mostHeldOut = 1000

// The streams of random numbers that a seed gives. An epoch or a batch adds its number.
const (
	heldOutStream = iota << 60
	epochStream
	dropoutStream
)

// A dataset gives each step its rows. They depend on nothing but the step's number, so a run can resume anywhere.
type dataset struct {
	training, heldOut []row
	length            int // that the rows need
	rowsPerStep       int
	seed              uint64

	order []row // of the last epoch that was asked for
	epoch int
}

func (d *dataset) stepsPerEpoch() int { return kernel.CeilDiv(len(d.training), d.rowsPerStep) }

func (d *dataset) step(number int) []row {
	epoch, first := number/d.stepsPerEpoch(), number%d.stepsPerEpoch()*d.rowsPerStep
	if d.order == nil || epoch != d.epoch {
		d.order, d.epoch = shuffled(d.training, d.seed, epochStream+uint64(epoch)), epoch
	}
	return d.order[first:min(first+d.rowsPerStep, len(d.order))]
}

func shuffled[T any](items []T, seed, stream uint64) []T {
	items = slices.Clone(items)
	rand.New(rand.NewPCG(seed, stream)).Shuffle(len(items), func(i, j int) { items[i], items[j] = items[j], items[i] })
	return items
}

// readFiles returns nil for a file that is not given.
func (s *session) readFiles() (data, heldOut *dataFile, err error) {
	if s.Data != "" {
		data, err = readDataFile(s.Data)
	}
	if s.HeldOutData != "" && err == nil {
		heldOut, err = readDataFile(s.HeldOutData)
	}
	return data, heldOut, err
}

func (s *session) prepareData(ctx context.Context, tok *tokenizer.Tokenizer, file, heldOutFile *dataFile) (err error) {
	if file == nil {
		if file, err = sample(tok.HasTemplate()); err != nil {
			return err
		}
	}
	e := &encoder{tok, s.Variables, s.started, s.model.Config().Vocabulary}
	training, err := s.examples(ctx, e, file, &s.report)
	if err != nil {
		return err
	}
	var heldOut []example
	if heldOutFile != nil {
		if heldOut, err = s.examples(ctx, e, heldOutFile, &Report{}); err != nil {
			return err
		}
	} else if s.HeldOut > 0 {
		training = shuffled(training, s.Seed, heldOutStream)
		n := min(int(math.Ceil(s.HeldOut*float64(len(training)))), mostHeldOut, len(training)-1)
		heldOut, training = training[:n], training[n:]
	}
	d := &dataset{training: s.rows(training), heldOut: s.rows(heldOut), seed: s.Seed}
	d.rowsPerStep = kernel.CeilDiv(min(s.StepTokens, len(d.training)*s.Length), s.Length)
	for _, r := range slices.Concat(d.training, d.heldOut) {
		d.length = max(d.length, r.positions())
	}
	d.length = min(kernel.RoundUp(d.length, 8), s.Length) // whole vectors
	s.data, s.report.Steps = d, cmp.Or(s.Steps, s.Epochs*d.stepsPerEpoch())
	s.say("%d tokens in %d rows of %d, with the loss on %d; %d more held out",
		row(training).positions(), len(d.training), d.length, row(training).targets(), row(heldOut).positions())
	return nil
}

// examples returns the examples of a file, none longer than a row.
func (s *session) examples(ctx context.Context, e *encoder, file *dataFile, counts *Report) ([]example, error) {
	examples, err := e.file(ctx, file)
	if errors.Is(err, tokenizer.ErrNoTemplate) {
		return nil, fmt.Errorf(`%s has conversations, and %w. A run takes one as Template, or -template FILE; "prompt" and "completion" strings need none`,
			file.name, tokenizer.ErrNoTemplate)
	}
	if err != nil {
		return nil, err
	}
	examples = fit(examples, s.Length, counts)
	s.say("%s: %d examples; at %d tokens a row, %d cut short, %d dropped with nothing to learn, %d split",
		file.name, counts.Examples, s.Length, counts.Cut, counts.Dropped, counts.Split)
	if len(examples) == 0 {
		return nil, fmt.Errorf("%s: none of its %d examples has anything to learn in its first %d tokens; raise the Length", file.name, counts.Examples, s.Length)
	}
	return examples, nil
}

func (s *session) rows(examples []example) (rows []row) {
	if !s.NoPacking {
		return pack(examples, s.Length)
	}
	for _, x := range examples {
		rows = append(rows, row{x})
	}
	return rows
}

// file encodes every record, on all cores. An error is that of the first bad record.
func (e *encoder) file(ctx context.Context, f *dataFile) ([]example, error) {
	if f.records == nil {
		x, err := e.text(f.text)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", f.name, err)
		}
		return []example{x}, nil
	}
	examples, errs := make([]example, len(f.records)), make([]error, len(f.records))
	var bad atomic.Int64 // some record that has failed, after which none need be read
	bad.Store(int64(len(f.records)))
	parallel.For(len(f.records), func(i int) {
		if int64(i) > bad.Load() || ctx.Err() != nil {
			return
		}
		examples[i], errs[i] = e.record(f.records[i].data)
		if errs[i] != nil {
			bad.Store(int64(i))
		}
	})
	for i, err := range errs {
		if err != nil {
			return nil, f.errorIn(i, err)
		}
	}
	return examples, ctx.Err()
}
