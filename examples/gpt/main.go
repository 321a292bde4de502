// Command gpt trains a small GPT on a text, and samples from it. Under mpirun, the ranks share each batch.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/fusegrad/fusegrad/examples/gpt/model"
	"github.com/fusegrad/fusegrad/examples/internal/device"
	"github.com/fusegrad/fusegrad/ops/dist"
)

// recipe is all that decides the course of a run. A checkpoint keeps it.
type recipe struct {
	model.Config
	Steps, Batch, Accumulate int
	LearningRate             float64
	Seed                     uint64
	Dtype                    string
}

type options struct {
	recipe
	text, device, checkpoint, plot, prompt string
	resume, sampleOnly                     bool
	words                                  int
	given                                  map[string]bool // the flags that the user set
}

func parse(args []string, usage io.Writer) (o options, err error) {
	f := flag.NewFlagSet("gpt", flag.ContinueOnError)
	f.SetOutput(usage)
	f.StringVar(&o.text, "text", "", "a plain text `file` to learn (default: Newton's Opticks, which ships with Go)")
	f.StringVar(&o.device, "device", "cpu", "cpu or cuda")
	f.StringVar(&o.checkpoint, "checkpoint", "gpt.safetensors", "the `file` to save to, and to resume or sample from")
	f.StringVar(&o.plot, "plot", "gpt-loss.png", "a png, svg or pdf `file` to draw the loss in, or empty for none")
	f.BoolVar(&o.resume, "resume", false, "go on from the checkpoint, with its settings; -steps may lengthen the run")
	f.BoolVar(&o.sampleOnly, "sample", false, "only sample from the checkpoint")
	f.StringVar(&o.prompt, "prompt", "", "the text that the sample begins with")
	f.IntVar(&o.words, "words", 80, "length of the sample")
	o.flags(f)
	if err := f.Parse(args); err != nil {
		return o, err
	}
	if f.NArg() > 0 {
		return o, fmt.Errorf("unexpected argument %q; name a text with -text FILE", f.Arg(0))
	}
	o.given = map[string]bool{}
	f.Visit(func(given *flag.Flag) { o.given[given.Name] = true })
	return o, nil
}

func (r *recipe) flags(f *flag.FlagSet) {
	f.StringVar(&r.Dtype, "dtype", "f32", "type of the activations: f32, bf16 or f16; the weights stay float32")
	f.IntVar(&r.Steps, "steps", 500, "training steps")
	f.IntVar(&r.Batch, "batch", 16, "passages in a batch, over all ranks")
	f.IntVar(&r.Accumulate, "accumulate", 1, "batches in a step")
	f.IntVar(&r.Context, "context", 64, "words in a passage")
	f.IntVar(&r.Layers, "layers", 3, "layers")
	f.IntVar(&r.Width, "width", 128, "width of the model")
	f.IntVar(&r.Heads, "heads", 4, "attention heads")
	f.BoolVar(&r.Classic, "classic", false, "use GPT-2's parts in place of Llama's")
	f.Float64Var(&r.Dropout, "dropout", 0.1, "dropout rate")
	f.Float64Var(&r.LearningRate, "rate", 3e-3, "highest learning rate")
	f.Uint64Var(&r.Seed, "seed", 1, "seed of the weights, the batches, the dropout and the sample")
}

func (r recipe) check() error {
	for name, v := range map[string]int{
		"steps": r.Steps, "batch": r.Batch, "accumulate": r.Accumulate, "context": r.Context, "layers": r.Layers, "width": r.Width, "heads": r.Heads,
	} {
		if v < 1 {
			return fmt.Errorf("-%s is %d; want 1 or more", name, v)
		}
	}
	_, err := device.Dtype(r.Dtype)
	return err
}

func main() {
	log.SetFlags(0)
	o, err := parse(os.Args[1:], os.Stderr)
	if errors.Is(err, flag.ErrHelp) {
		return
	}
	if err == nil {
		interrupted, restore := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		err = run(interrupted, o, os.Stdout)
		restore()
	}
	if err != nil {
		log.Fatal("gpt: ", err)
	}
}

// run stops at the end of a step, and saves, once ctx is done.
func run(ctx context.Context, o options, out io.Writer) error {
	return dist.Run(func(w *dist.World) (err error) {
		if w.Rank() > 0 {
			out = io.Discard
		}
		dev, err := device.Open(o.device, w.LocalRank())
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, dev.Close()) }()
		s := &session{options: o, world: w, dev: dev, say: log.New(out, "", 0).Printf}
		if err := s.open(); err != nil {
			return err
		}
		if !o.sampleOnly {
			if err := s.train(ctx); err != nil || s.saved.Step < s.Steps {
				return err
			}
		}
		return s.sample(ctx)
	})
}
