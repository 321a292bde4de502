// Command generate streams the completion of a prompt, or a chat, from a pretrained model.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"os/signal"

	"github.com/fusegrad/fusegrad/nn/generate"
)

type options struct {
	model, adapter, prompt, system, device string
	chat                                   bool
	context                                int
	request                                generate.Request
	given                                  map[string]bool // the flags that the user set
}

func parse(args []string, usage io.Writer) (o options, err error) {
	f := flag.NewFlagSet("generate", flag.ContinueOnError)
	f.SetOutput(usage)
	f.StringVar(&o.model, "model", "", "a `folder`, or a name on the hub such as HuggingFaceTB/SmolLM2-135M-Instruct")
	f.StringVar(&o.adapter, "adapter", "", "a LoRA adapter's `folder`, or its name on the hub")
	f.StringVar(&o.device, "device", "cpu", "cpu or cuda")
	f.StringVar(&o.prompt, "prompt", "", "the `text` to go on from, or with -chat, the one message to answer")
	f.BoolVar(&o.chat, "chat", false, "use the model's chat template; with no -prompt, answer each line of the standard input")
	f.StringVar(&o.system, "system", "", "the system `message` of a chat")
	f.IntVar(&o.context, "context", 0, "the most tokens of a prompt and its answer (default: the model's, up to 8192)")
	r := &o.request
	f.IntVar(&r.MaxTokens, "tokens", 256, "the most tokens of an answer, or 0 for as many as the context holds")
	f.Float64Var(&r.Temperature, "temperature", 0, "0 takes the likeliest token (default: the model's)")
	f.IntVar(&r.TopK, "top-k", 0, "draw from so many of the likeliest tokens; 0 is off (default: the model's)")
	f.Float64Var(&r.TopP, "top-p", 0, "draw from the likeliest tokens that reach this probability; 0 is off (default: the model's)")
	f.Float64Var(&r.MinP, "min-p", 0, "draw from the tokens at least so many times as likely as the likeliest; 0 is off (default: the model's)")
	f.Float64Var(&r.RepetitionPenalty, "penalty", 0, "above 1, makes tokens that have occurred less likely (default: the model's)")
	f.Uint64Var(&r.Seed, "seed", 0, "of the sampling (default: a random one)")
	f.Func("stop", "a `string` that ends an answer; may be repeated", func(stop string) error {
		r.Stop = append(r.Stop, stop)
		return nil
	})
	if err := f.Parse(args); err != nil {
		return o, err
	}
	o.given = map[string]bool{}
	f.Visit(func(given *flag.Flag) { o.given[given.Name] = true })
	switch {
	case f.NArg() > 0:
		err = fmt.Errorf("unexpected argument %q; give a prompt as -prompt \"TEXT\"", f.Arg(0))
	case o.model == "":
		err = errors.New("name a model with -model: a folder, or a name on the hub such as HuggingFaceTB/SmolLM2-135M-Instruct")
	case o.prompt == "" && !o.chat:
		err = errors.New("give a -prompt to go on from, or -chat")
	case o.system != "" && !o.chat:
		err = errors.New("-system needs -chat")
	}
	return o, err
}

// over returns the request, with the model's own settings in place of those that the user left out.
func (o options) over(defaults generate.Request) generate.Request {
	r := o.request
	for name, restore := range map[string]func(){
		"temperature": func() { r.Temperature = defaults.Temperature },
		"top-k":       func() { r.TopK = defaults.TopK },
		"top-p":       func() { r.TopP = defaults.TopP },
		"min-p":       func() { r.MinP = defaults.MinP },
		"penalty":     func() { r.RepetitionPenalty = defaults.RepetitionPenalty },
		"seed":        func() { r.Seed = uint64(rand.Uint32()) },
	} {
		if !o.given[name] {
			restore()
		}
	}
	return r
}

func main() {
	log.SetFlags(0)
	o, err := parse(os.Args[1:], os.Stderr)
	if errors.Is(err, flag.ErrHelp) {
		return
	}
	if err == nil {
		err = run(context.Background(), o, os.Stdin, os.Stdout, os.Stderr)
	}
	if err != nil {
		log.Fatal("generate: ", err)
	}
}

// interruptible is a context that Ctrl-C ends. At other times, Ctrl-C ends the program.
func interruptible(ctx context.Context) (context.Context, context.CancelFunc) {
	return signal.NotifyContext(ctx, os.Interrupt)
}
