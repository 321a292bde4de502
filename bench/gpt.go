package main

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"time"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/gpt/model"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/cuda"
)

//go:embed gpt.py
var gptScript string

// gptJob is some training steps. gpt.py receives it as JSON.
type gptJob struct {
	Config        model.Config
	Dtype, Device string
	Threads       int
	Weights       string // the file of the first weights
	Compiled      bool
	Batches       [][]int // passages of Context + 1 tokens
	Rates         []float64
}

type gptRun struct {
	Losses, Seconds []float64
	Peak            int
}

// newGPTJob draws passages in which each token depends on the one before, so that the loss falls.
func (s *suite) newGPTJob(c model.Config, dtype string, batch, steps int, weights string) gptJob {
	j, r := gptJob{Config: c, Dtype: dtype, Device: s.device, Threads: threads(), Weights: weights}, rand.New(rand.NewPCG(1, 2))
	for step := range steps {
		tokens := make([]int, batch*(c.Context+1))
		for i := 1; i < len(tokens); i++ {
			tokens[i] = (tokens[i-1]%200*97 + r.IntN(4)) % c.Vocabulary
		}
		j.Batches, j.Rates = append(j.Batches, tokens), append(j.Rates, 1e-3*nn.WarmupCosine(4, steps, 0.1)(step))
	}
	return j
}

// gptTrainer is a model, with the graph and the solver that train it.
type gptTrainer struct {
	ids, labels []int
	loss        *node
	weights     gorgonia.Nodes
	vm          gorgonia.VM
}

// newGPTTrainer also writes the first weights.
func (s *suite) newGPTTrainer(j gptJob) (*gptTrainer, error) {
	gpt, err := model.New(j.Config, tensor.Float32, 1)
	if err == nil {
		err = (&nn.Checkpoint{Params: gpt.Params}).Save(j.Weights)
	}
	if err != nil {
		return nil, err
	}
	g, context := gorgonia.NewGraph(), j.Config.Context
	batch := len(j.Batches[0]) / (context + 1)
	t := &gptTrainer{ids: make([]int, batch*context), labels: make([]int, batch*context)}
	input := func(name string, ids []int) *node {
		return gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(batch, context), tensor.WithBacking(ids)), gorgonia.WithName(name))
	}
	scratch := 224 << 20
	if s.dev.gpu != nil {
		scratch = 640 << 20
	}
	loss := nn.LinearCrossEntropyLoss{Output: gpt.Tokens.Tied(), Labels: input("labels", t.labels), Options: []ops.LossOption{ops.WithScratchLimit(scratch)}}
	if t.loss, err = (nn.Sequential{gpt.Features(dtypes[j.Dtype], nil), loss}).Forward(input("ids", t.ids)); err != nil {
		return nil, err
	}
	t.weights = gpt.Params.Nodes(g)
	if _, err := gorgonia.Grad(t.loss, t.weights...); err != nil {
		return nil, err
	}
	if s.dev.gpu != nil {
		t.vm, err = s.dev.gpu.NewMachine(g, cuda.KeepOnDevice(t.weights...))
	} else {
		t.vm, err = ops.NewMachine(g)
	}
	return t, err
}

func (s *suite) trainGPT(j gptJob) (run gptRun, err error) {
	before := s.dev.allocated()
	t, err := s.newGPTTrainer(j)
	if err != nil {
		return run, err
	}
	defer func() { err = errors.Join(err, t.vm.Close()) }()
	solver := &nn.AdamW{Beta1: 0.9, Beta2: 0.95, Epsilon: 1e-8, WeightDecay: 0.1, DecayGroups: nn.DecayMatrices, ClipNorm: 1}
	for step, tokens := range j.Batches {
		start, context := time.Now(), j.Config.Context
		for row := range len(t.ids) / context {
			passage := tokens[row*(context+1):][:context+1]
			copy(t.ids[row*context:], passage[:context])
			copy(t.labels[row*context:], passage[1:])
		}
		if err := t.vm.RunAll(); err != nil {
			return run, err
		}
		solver.LearningRate = j.Rates[step]
		if err := solver.Step(gorgonia.NodesToValueGrads(t.weights)); err != nil {
			return run, err
		}
		// On a GPU the update is still under way, and the next step waits for it.
		run.Losses, run.Seconds = append(run.Losses, float64(t.loss.Value().Data().(float32))), append(run.Seconds, time.Since(start).Seconds())
	}
	if run.Peak = s.dev.allocated() - before; s.dev.gpu == nil {
		run.Peak = peakResident()
	}
	return run, nil
}

// peakResident is the most memory that this process has held, or 0 if the system does not say.
func peakResident() int {
	var kibibytes int
	status, _ := os.ReadFile("/proc/self/status")
	_, after, _ := bytes.Cut(status, []byte("VmHWM:"))
	_, _ = fmt.Sscan(string(after), &kibibytes)
	return kibibytes << 10
}

func (s *suite) trainGPTInTorch(j gptJob, env ...string) (run gptRun, err error) {
	request, err := json.Marshal(j)
	if err != nil {
		return run, err
	}
	peer := exec.Command(s.python, "-c", gptScript)
	peer.Stdin, peer.Stderr, peer.Env = bytes.NewReader(request), os.Stderr, append(os.Environ(), env...)
	reply, err := peer.Output()
	if err != nil {
		return run, fmt.Errorf("-python: %s cannot train the model; it needs PyTorch and safetensors: %w", s.python, err)
	}
	return run, json.Unmarshal(reply, &run)
}
