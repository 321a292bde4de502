// Command lm trains a small next-word model through the fused ops. Under mpirun, the ranks share each batch.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/fusegrad/fusegrad/examples/internal/corpus"
	"github.com/fusegrad/fusegrad/examples/internal/device"
	"github.com/fusegrad/fusegrad/ops/dist"
)

type config struct {
	text, device, dtype string
	native              bool
	steps               int
	seed                uint64
}

func (c config) check(ranks int) error {
	switch _, err := device.Dtype(c.dtype); {
	case c.steps < 0:
		return fmt.Errorf("-steps is %d; want a positive number", c.steps)
	case err != nil:
		return err
	case c.native && c.dtype != "f32":
		return fmt.Errorf("-native cannot go with -dtype %s: Gorgonia's own ops have no half types", c.dtype)
	case c.native && ranks > 1:
		return errors.New("-native cannot go with mpirun")
	default:
		return nil
	}
}

func main() {
	log.SetFlags(0)
	var c config
	flag.StringVar(&c.text, "text", "", "a plain text `file` to learn (default: Newton's Opticks, which ships with Go)")
	flag.StringVar(&c.device, "device", "cpu", "cpu or cuda")
	flag.StringVar(&c.dtype, "dtype", "f32", "type of the activations: f32, bf16 or f16; the weights stay float32")
	flag.BoolVar(&c.native, "native", false, "use Gorgonia's own ops, to compare the loss, time and memory")
	flag.IntVar(&c.steps, "steps", 0, "training steps (default: three passes over the text, within 100 to 1000 steps)")
	flag.Uint64Var(&c.seed, "seed", 1, "seed of the weights, the batches and the sample")
	flag.Parse()
	if flag.NArg() > 0 {
		log.Fatalf("lm: unexpected argument %q; name a text with -text FILE", flag.Arg(0))
	}
	if _, err := run(c, os.Stdout); err != nil {
		log.Fatal("lm: ", err)
	}
}

// outcome is what a run measured.
type outcome struct {
	unigram, before, after float64 // held-out perplexities
	losses                 []float64
}

func run(c config, out io.Writer) (o outcome, err error) {
	err = dist.Run(func(w *dist.World) (err error) {
		if w.Rank() > 0 {
			out = io.Discard
		}
		o, err = runRank(c, w, out)
		return err
	})
	return o, err
}

func runRank(c config, w *dist.World, out io.Writer) (o outcome, err error) {
	say := log.New(out, "", 0).Printf
	if err := c.check(w.Size()); err != nil {
		return o, err
	}
	if c.text == "" {
		if c.text, err = corpus.Opticks(); err != nil {
			return o, err
		}
	}
	data, err := load(c.text)
	if err != nil {
		return o, err
	}
	if c.steps == 0 {
		c.steps = min(max(3*len(data.training)/batchSize, 100), 1000)
	}
	dev, err := device.Open(c.device, w.LocalRank())
	if err != nil {
		return o, err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()
	t, err := newTrainer(c, w, dev, data)
	if err != nil {
		return o, err
	}
	say("%s: %d words, %d held out, vocabulary %d", filepath.Base(c.text), len(data.ids), len(data.heldOut), len(data.Words))
	say("training on %s in %s with %s ops", dev.Name(), c.dtype, map[bool]string{false: "fused", true: "Gorgonia's own"}[c.native])
	if w.Size() > 1 {
		say("%d ranks share each batch of %d words", w.Size(), batchSize)
	}

	if o.before, err = t.perplexity(); err != nil {
		return o, err
	}
	start := time.Now()
	err = t.train(func(step int, loss float64) {
		o.losses = append(o.losses, loss)
		say("step %4d/%d  loss %.4f  %5.1f s", step, c.steps, loss, time.Since(start).Seconds())
	})
	if err != nil {
		return o, err
	}
	say("%.0f words a second, in %s", float64(c.steps*batchSize)/time.Since(start).Seconds(), dev.Memory())
	if o.after, err = t.perplexity(); err != nil {
		return o, err
	}
	o.unigram = data.unigramPerplexity()
	say("held-out perplexity: %.1f before, %.1f after; a unigram model has %.1f", o.before, o.after, o.unigram)

	sample, err := t.sample(60)
	if err == nil {
		say("sample: %s", strings.TrimSpace(corpus.Join(sample)))
	}
	return o, err
}
