// Command finetune trains a LoRA adapter for a Hugging Face model, or all of its weights. Under mpirun, the ranks share each step.
//
//	go run ./examples/finetune -model HuggingFaceTB/SmolLM2-135M-Instruct -data chats.jsonl -out adapter
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/fusegrad/fusegrad/examples/internal/device"
	"github.com/fusegrad/fusegrad/nn/finetune"
	"github.com/fusegrad/fusegrad/ops/dist"
)

type options struct {
	finetune.Config
	device string
}

func parse(args []string, usage io.Writer) (o options, err error) {
	f := flag.NewFlagSet("finetune", flag.ContinueOnError)
	f.SetOutput(usage)
	f.StringVar(&o.Model, "model", "HuggingFaceTB/SmolLM2-135M-Instruct", "a `folder`, or a name on the hub")
	f.StringVar(&o.Out, "out", "finetuned", "the `folder` for the result, the checkpoint and the plot")
	f.StringVar(&o.Data, "data", "", "a `file` of JSON Lines, a JSON array or plain text (default: a small sample)")
	f.StringVar(&o.HeldOutData, "held-out-data", "", "a `file` to measure the loss on (default: a share of -data)")
	f.Float64Var(&o.HeldOut, "held-out", 0.05, "the `share` of -data that is kept from training")
	f.Func("template", "a Jinja `file` to use in place of the model's chat template", o.readTemplate)
	f.Func("variables", "a JSON `object` of variables for the chat template", func(text string) error { return json.Unmarshal([]byte(text), &o.Variables) })

	f.BoolVar(&o.Full, "full", false, "train every weight, and no adapter")
	f.BoolVar(&o.Merge, "merge", false, "save the model with the adapter added in")
	f.Func("targets", "the projections to adapt, as a `list` such as q_proj,v_proj (default: all)", o.setTargets)
	f.IntVar(&o.Rank, "rank", 0, "the adapter's rank (default 16)")
	f.Float64Var(&o.Alpha, "alpha", 0, "the adapter is scaled by alpha over rank (default: twice the rank)")
	f.Float64Var(&o.Dropout, "dropout", 0, "the dropout rate of the adapter's input")

	f.IntVar(&o.Epochs, "epochs", 3, "passes over the data")
	f.IntVar(&o.Steps, "steps", 0, "the length of the run, in place of -epochs")
	f.Float64Var(&o.LearningRate, "rate", 0, "the highest learning rate (default 2e-4, or 2e-5 with -full)")
	f.Float64Var(&o.WeightDecay, "weight-decay", 0, "AdamW's weight decay")
	f.IntVar(&o.Length, "length", 0, "`tokens` in a row (default 1024, or the model's context if that is less)")
	f.IntVar(&o.Batch, "batch", 1, "`rows` that a rank runs at once")
	f.IntVar(&o.StepTokens, "step-tokens", 0, "accumulate batches until a step has this many `tokens` (default: a batch of each rank)")
	f.BoolVar(&o.NoPacking, "no-packing", false, "put one example in each row")
	f.Uint64Var(&o.Seed, "seed", 0, "the seed of the adapter, the order of the data and the dropout")

	f.StringVar(&o.device, "device", "cpu", "cpu or cuda")
	f.Func("dtype", "the `type` to compute in: f32, bf16 or f16 (default f32, or bf16 on a GPU)", o.setDtype)
	f.Func("memory", "a limit on the intermediate values, as a `size` such as 512MiB or 4GiB", o.setMemory)
	f.BoolVar(&o.Resume, "resume", false, "go on from the checkpoint in -out; give the same flags as before")
	f.DurationVar(&o.SaveEvery, "save-every", 0, "the `time` between checkpoints (default 10m)")
	if err := f.Parse(args); err != nil {
		return o, err
	}
	if f.NArg() > 0 {
		return o, fmt.Errorf("unexpected argument %q; name the data with -data FILE", f.Arg(0))
	}
	f.Visit(func(given *flag.Flag) { // to the library, these zeros would mean its defaults
		if given.Value.String() == "0" && slices.Contains([]string{"epochs", "steps", "rate", "rank", "alpha", "length", "batch"}, given.Name) {
			err = fmt.Errorf("-%s is 0; want more", given.Name)
		}
	})
	if o.HeldOut == 0 {
		o.HeldOut = -1
	}
	return o, err
}

func (o *options) readTemplate(path string) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	o.Template, _, err = transform.String(unicode.BOMOverride(transform.Nop), string(data))
	if err == nil && o.Template == "" {
		return errors.New("the file is empty")
	}
	return err
}

func (o *options) setTargets(list string) error {
	o.Targets = strings.Fields(strings.ReplaceAll(list, ",", " "))
	return nil
}

func (o *options) setDtype(name string) (err error) {
	o.Dtype, err = device.Dtype(name)
	return err
}

func (o *options) setMemory(size string) error {
	units := map[string]float64{"kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "kb": 1e3, "mb": 1e6, "gb": 1e9}
	size = strings.ToLower(size)
	number := strings.TrimRight(size, "kmgib")
	count, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	bytes := count * units[size[len(number):]]
	if err != nil || !(bytes >= 1 && bytes < 1<<60) {
		return errors.New("want a size such as 512MiB or 4GiB")
	}
	o.MemoryLimit = int(bytes)
	return nil
}

func main() {
	log.SetFlags(0)
	o, err := parse(os.Args[1:], os.Stderr)
	if errors.Is(err, flag.ErrHelp) {
		return
	}
	if err == nil {
		interrupted, restore := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		context.AfterFunc(interrupted, restore) // so that a second Ctrl-C ends the program at once
		err = run(interrupted, o, os.Stdout)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, o options, out io.Writer) error {
	return dist.Run(func(w *dist.World) (err error) {
		o.World, o.Log = w, out
		dev, err := device.Open(o.device, w.LocalRank())
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, dev.Close()) }()
		if gpu := dev.GPU(); gpu != nil {
			o.Device = gpu
		}
		report, err := finetune.Run(ctx, o.Config)
		if err == nil && !report.Finished() && w.Rank() == 0 {
			_, err = fmt.Fprintln(out, "to go on, run the same command with -resume")
		}
		return err
	})
}
