package main

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/gpt/model"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/ops"
)

// compareMachines times what compiling a whole graph gains, and what a memory limit costs.
func (s *suite) compareMachines(out io.Writer) error {
	_, _ = fmt.Fprintf(out, "%s.\n\n", s.dev.name)
	if s.dev.gpu == nil {
		if err := s.compareChains(out); err != nil {
			return err
		}
		_, _ = fmt.Fprintln(out)
	}
	return s.compareLimits(out)
}

// byTurns gives the median seconds of a step on each machine, and closes them.
func (s *suite) byTurns(machines ...gorgonia.VM) (seconds []float64, err error) {
	var contenders []*contender
	for _, vm := range machines {
		defer func() { err = errors.Join(err, vm.Close()) }()
		contenders = append(contenders, &contender{dev: s.dev, vm: vm, restore: func() {}})
		if err := vm.RunAll(); err != nil {
			return nil, err
		}
	}
	for range rounds {
		for _, c := range contenders {
			if err := c.sample(s.budget / rounds); err != nil {
				return nil, err
			}
		}
	}
	for _, c := range contenders {
		seconds = append(seconds, median(c.samples))
	}
	return seconds, nil
}

// The chains are in Gorgonia's own ops.
var chains = map[string]func(*graph) (*node, error){
	"(a·b + a)·b − a": func(g *graph) (*node, error) {
		a, b := g.variable("a", g.Shape...), g.variable("b", g.Shape...)
		sum := gorgonia.Must(gorgonia.Add(gorgonia.Must(gorgonia.HadamardProd(a, b)), a))
		return gorgonia.Sub(gorgonia.Must(gorgonia.HadamardProd(sum, b)), a)
	},
	"σ(a)·tanh(b + bias)": func(g *graph) (*node, error) {
		shifted := gorgonia.Must(gorgonia.BroadcastAdd(g.variable("b", g.Shape...), g.variable("bias", 1, g.Shape[1]), nil, []byte{0}))
		return gorgonia.HadamardProd(gorgonia.Must(gorgonia.Sigmoid(g.variable("a", g.Shape...))), gorgonia.Must(gorgonia.Tanh(shifted)))
	},
}

func (s *suite) compareChains(out io.Writer) error {
	printColumns(out, "chain", "ops.Compile ms", "tape machine ms", "speed-up")
	for _, name := range slices.Sorted(maps.Keys(chains)) {
		w := training(name, "float32", 2048, 1024)
		fused, fusedErr := newGraph(w, chains[name])
		plain, plainErr := newGraph(w, chains[name])
		if err := errors.Join(fusedErr, plainErr); err != nil {
			return err
		}
		compiled, err := ops.Compile(fused.ExprGraph)
		if err != nil {
			return err
		}
		seconds, err := s.byTurns(compiled, gorgonia.NewTapeMachine(plain.ExprGraph))
		if err != nil {
			return err
		}
		printCells(out, w.String(), threeDigits(seconds[0]*1e3), threeDigits(seconds[1]*1e3), speedUp(seconds[1]/seconds[0]))
	}
	return nil
}

// blocks is 16 of a GPT's, with dropout, on the workload's batch × context × width.
func blocks(g *graph) (*node, error) {
	batch, context, width := g.Shape[0], g.Shape[1], g.Shape[2]
	gpt, err := model.New(model.Config{Vocabulary: 1, Context: context, Width: width, Heads: width / 64, Layers: 16, Classic: true, Dropout: 0.1}, tensor.Float32, 1)
	if err != nil {
		return nil, err
	}
	seed := g.input("seed", tensor.New(tensor.WithBacking([]int{1})))
	y, err := gpt.Features(g.dtype(), seed).Forward(g.input("ids", tensor.New(tensor.Of(tensor.Int), tensor.WithShape(batch, context))))
	g.variables = gpt.Params.Nodes(g.ExprGraph)
	g.tensors = append(g.tensors, g.variables...)
	return y, err
}

func (s *suite) compareLimits(out io.Writer) error {
	w, device := training("16 blocks", "float32", 8, 128, 128), machine.NewHost()
	if s.dev.gpu != nil {
		w, device = training("16 blocks", "bfloat16", 16, 1024, 768), s.dev.machines
	}
	g, err := newGraph(w, blocks)
	if err != nil {
		return err
	}
	var config machine.Config
	if s.dev.gpu != nil {
		config.Keep = g.tensors
	}
	unlimited, err := machine.New(device, g.ExprGraph, config)
	if err != nil {
		return err
	}
	config.MemoryLimit = new(unlimited.IntermediateBytes() / 3)
	limited, err := machine.New(device, g.ExprGraph, config)
	if err != nil {
		return err
	}
	free, fitted := result{bytes: unlimited.IntermediateBytes()}, result{bytes: limited.IntermediateBytes()}
	seconds, err := s.byTurns(unlimited, limited)
	if err != nil {
		return err
	}
	free.seconds, fitted.seconds = seconds[0], seconds[1]
	printColumns(out, "model", "ms", "intermediate MiB", "ms in a third of that", "MiB", "time")
	printCells(out, w.String(), milliseconds(free), mebibytes(free), milliseconds(fitted), mebibytes(fitted), cell("%.2f×", fitted.seconds/free.seconds))
	return nil
}
