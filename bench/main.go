// Command bench times the fused ops beside Gorgonia's own, other libraries and the
// hardware's limits, in one run at equal threads. docs/benchmarks.md gives the method.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"regexp"
	"runtime"
	"runtime/debug"
	"time"
)

type config struct {
	device, filter, gomlx, llama     string
	pythons                          []string
	native, plans, ranks, sweeps     bool
	gpt, parity, rewritten, machines bool
	profile, generate, finetune      bool
	scaling, large                   bool
	vocabulary                       int
	budget                           time.Duration
}

func main() {
	log.SetFlags(0)
	var c config
	flag.StringVar(&c.device, "device", "cpu", "cpu or cuda")
	flag.Func("python", "a Python that has PyTorch, to time that too, and Liger Kernel if it has that; give it again for a PyTorch on another BLAS", func(path string) error {
		if path != "" {
			c.pythons = append(c.pythons, path)
		}
		return nil
	})
	flag.StringVar(&c.gomlx, "gomlx", "", "the program built from bench/gomlx, to time GoMLX too")
	flag.BoolVar(&c.sweeps, "sweeps", false, "instead, sweep row lengths and segment sizes, and try ten times the usual sizes")
	flag.BoolVar(&c.scaling, "scaling", false, "instead, time whole jobs of fine-tuning and generating at ten times their layers, vocabulary, data, requests and context")
	flag.StringVar(&c.filter, "run", "", "run only the cases whose names match this regular expression")
	flag.BoolVar(&c.native, "native", true, "on the CPU, time Gorgonia's own ops too")
	flag.BoolVar(&c.plans, "plans", false, "instead, time a softmax under every plan, at many row lengths")
	flag.BoolVar(&c.ranks, "ranks", false, "instead, under mpirun, time the sharded ops on all the ranks and on one")
	flag.BoolVar(&c.gpt, "gpt", false, "instead, time the training steps of a GPT")
	flag.BoolVar(&c.finetune, "finetune", false, "instead, time LoRA steps on a model of SmolLM2-135M's shape, or on a GPU, LoRA and full steps on one of Llama 3.2 1B's; each -python needs peft")
	flag.BoolVar(&c.profile, "profile", false, "with -gpt or -finetune, train once without the peers, and print the time of a run by op")
	flag.IntVar(&c.vocabulary, "vocabulary", 50257, "of that GPT")
	flag.BoolVar(&c.parity, "parity", false, "instead, check that a GPT's losses follow PyTorch's")
	flag.BoolVar(&c.rewritten, "rewritten", false, "instead, time native graphs after fuse.Rewrite, beside the same in the fused ops")
	flag.BoolVar(&c.machines, "machines", false, "instead, time fused chains of native ops, and a model under a memory limit")
	flag.BoolVar(&c.generate, "generate", false, "instead, time the generation of tokens by a model of SmolLM2-135M's shape, or on a GPU, of Llama 3.2 1B's")
	flag.BoolVar(&c.large, "large", false, "with -generate on the CPU, take a model of Llama 3.2 1B's shape")
	flag.StringVar(&c.llama, "llama", "", "with -generate, the folder of llama.cpp's programs, to time that too; the first -python needs the gguf package")
	flag.DurationVar(&c.budget, "time", time.Second, "time to spend on each contender in each case")
	flag.Parse()
	if err := run(c, os.Stdout); err != nil {
		log.Fatal("bench: ", err)
	}
}

func run(c config, out io.Writer) (err error) {
	filter, err := regexp.Compile(c.filter)
	if err != nil {
		return fmt.Errorf("-run: %w", err)
	}
	dev, err := openDevice(c.device)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.close()) }()
	s := suite{config: c, dev: dev}
	return s.withFolder(func() error { return s.run(out, filter) })
}

func (s *suite) run(out io.Writer, filter *regexp.Regexp) (err error) {
	switch {
	case s.ranks:
		return s.compareRanks(out)
	case s.plans:
		return s.comparePlans(out, filter)
	case s.rewritten:
		return s.compareRewritten(out)
	case s.machines:
		return s.compareMachines(out)
	case s.gpt:
		return s.compareGPT(out)
	case s.finetune:
		return s.compareFinetuning(out, smolLM2, 512)
	case s.scaling:
		return s.compareScaling(out, growths, filter)
	case s.generate && s.large:
		return s.compareGenerating(out, llama1B, largeGenerations, filter)
	case s.generate:
		return s.compareGenerating(out, smolLM2, generations, filter)
	case s.parity:
		return s.checkParity(out)
	}
	if s.limits, err = s.measureLimits(); err != nil {
		return err
	}
	if s.sweeps {
		return s.sweep(out, filter)
	}
	defer func() {
		for _, p := range s.peers {
			err = errors.Join(err, p.close())
		}
	}()
	if err := s.startPeers(); err != nil {
		return err
	}
	s.printHeader(out)
	found := false
	for _, w := range s.dev.workloads {
		if !filter.MatchString(w.String()) {
			continue
		}
		found = true
		r, err := s.compare(w)
		if err != nil {
			return fmt.Errorf("%v: %w", w, err)
		}
		s.printRow(out, w, r)
		debug.FreeOSMemory()
	}
	if !found {
		return fmt.Errorf("no %s case matches %q", s.device, s.filter)
	}
	return nil
}

// suite is what the cases of one run share.
type suite struct {
	config
	dev    *device
	peers  []*peer
	limits limits
	folder string // temporary
}

func threads() int { return runtime.GOMAXPROCS(0) }
