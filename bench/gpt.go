package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"time"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/gpt/model"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/cuda"
)

// gptJob is some training steps. peer/gpt.py receives it as JSON.
type gptJob struct {
	Config             model.Config
	Dtype, Device, ISA string
	Threads            int
	Weights            string // the file of the first weights
	// How PyTorch is tuned. A padded vocabulary changes its loss a little.
	Compiled, Padded bool
	Batches          [][]int // passages of Context + 1 tokens
	Rates            []float64
	WarmUp           int // the steps that are not timed
}

type gptRun struct {
	Losses  []float64
	Seconds float64 // of a step, when they run back to back
	Peak    int
	BLAS    string
}

// newGPTJob draws passages in which each token depends on the one before, so that the loss falls.
func (s *suite) newGPTJob(c model.Config, dtype string, batch, steps int) gptJob {
	j := gptJob{Config: c, Dtype: dtype, Device: s.device, ISA: s.dev.isa, Threads: threads(), Weights: filepath.Join(s.folder, "weights.safetensors"), WarmUp: 2}
	r := rand.New(rand.NewPCG(1, 2))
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

// newGPTTrainer also writes the first weights. gpu is nil for the CPU.
func newGPTTrainer(j gptJob, gpu *cuda.Device) (*gptTrainer, error) {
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
	loss := nn.LinearCrossEntropyLoss{Output: gpt.Tokens.Tied(), Labels: input("labels", t.labels)}
	if t.loss, err = (nn.Sequential{gpt.Features(dtypes[j.Dtype], nil), loss}).Forward(input("ids", t.ids)); err != nil {
		return nil, err
	}
	t.weights = gpt.Params.Nodes(g)
	if _, err := gorgonia.Grad(t.loss, t.weights...); err != nil {
		return nil, err
	}
	if gpu != nil {
		t.vm, err = gpu.NewMachine(g, cuda.KeepOnDevice(t.weights...))
	} else {
		t.vm, err = ops.NewMachine(g)
	}
	return t, err
}

// wait returns once a GPU has finished the last update, by reading a small weight back.
func (t *gptTrainer) wait() {
	slices.MinFunc(t.weights, func(a, b *node) int { return a.DataSize() - b.DataSize() }).Value().Data()
}

func (s *suite) trainGPT(j gptJob) (run gptRun, err error) {
	var gpu *cuda.Device
	if s.dev.gpu != nil {
		if gpu, err = cuda.Open(0); err != nil {
			return run, err
		}
		defer func() { err = errors.Join(err, gpu.Close()) }()
	}
	t, err := newGPTTrainer(j, gpu)
	if err != nil {
		return run, err
	}
	defer func() { err = errors.Join(err, t.vm.Close()) }()
	solver := &nn.AdamW{Beta1: 0.9, Beta2: 0.95, Epsilon: 1e-8, WeightDecay: 0.1, DecayGroups: nn.DecayMatrices, ClipNorm: 1}
	var start time.Time
	context := j.Config.Context
	for step, tokens := range j.Batches {
		if step == j.WarmUp {
			t.wait()
			start = time.Now()
		}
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
		run.Losses = append(run.Losses, float64(t.loss.Value().Data().(float32)))
	}
	t.wait()
	run.Seconds = time.Since(start).Seconds() / float64(len(j.Batches)-j.WarmUp)
	run.Peak = peakResident()
	if gpu != nil {
		run.Peak = gpu.Allocated()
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

func (s *suite) trainGPTInTorch(python string, j gptJob, env ...string) (run gptRun, err error) {
	request, err := json.Marshal(j)
	if err != nil {
		return run, err
	}
	peer := s.script(python, "gpt.py")
	peer.Stdin = bytes.NewReader(request)
	peer.Env = append(peer.Env, env...)
	reply, err := peer.Output()
	if err != nil {
		return run, fmt.Errorf("-python: %s cannot train the model; it needs PyTorch and safetensors: %w", python, err)
	}
	return run, json.Unmarshal(reply, &run)
}
