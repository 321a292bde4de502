package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"time"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/gpt/model"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/cuda"
)

// trainingJob is some training steps. Its peer receives it as JSON.
type trainingJob struct {
	Config             model.Config
	Dtype, Device, ISA string
	Threads            int
	Weights            string // the file of the first weights; with a Rank, the folder of the model and its adapter
	Pretrained         string // the folder of a config.json; or empty to train the GPT of Config
	Rank               int    // of a LoRA adapter on that model, or 0 to train all its weights
	memoryLimit        int    // of our intermediate values, or 0
	// How PyTorch is tuned. A padded vocabulary changes its loss a little.
	Compiled, Padded, Liger bool
	Batches                 [][]int // passages of Context + 1 tokens
	Rates                   []float64
	WarmUp                  int // the steps that are not timed
}

type trainingRun struct {
	Losses  []float64
	Seconds float64 // of a step, when they run back to back
	Peak    int
	BLAS    string

	allocations uint64        // of a step, on Go's heap
	startUp     time.Duration // building the machine, and its first step
	profile     ops.Profile
	solverTime  time.Duration // of a Step by itself, under -profile
}

// newTrainingJob draws passages in which each token depends on the one before, so that the loss falls.
func (s *suite) newTrainingJob(c model.Config, dtype string, batch, steps int) trainingJob {
	j := trainingJob{Config: c, Dtype: dtype, Device: s.device, ISA: s.dev.isa, Threads: threads(), WarmUp: 2}
	if len(s.pythons) > 0 {
		j.Weights = filepath.Join(s.folder, "weights")
	}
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

// trainer is a model, with the graph and the solver that train it.
type trainer struct {
	ids, labels []int
	loss        *node
	weights     gorgonia.Nodes
	vm          trainingMachine
	begun       time.Time // when the machine began to be built
}

// trainingMachine is an ops.Machine or a cuda.Machine.
type trainingMachine interface {
	gorgonia.VM
	Train(gorgonia.Solver, []gorgonia.ValueGrad) error
	Profile() (ops.Profile, error)
}

// gptLoss also writes the first weights, if there is a file for them.
func (j trainingJob) gptLoss(ids, labels *node) (loss *node, trained, frozen *nn.Params, err error) {
	gpt, err := model.New(j.Config, tensor.Float32, 1)
	if err == nil && j.Weights != "" {
		err = (&nn.Checkpoint{Params: gpt.Params}).Save(j.Weights)
	}
	if err != nil {
		return nil, nil, nil, err
	}
	loss, err = nn.Sequential{gpt.Features(dtypes[j.Dtype], nil), nn.LinearCrossEntropyLoss{Output: gpt.Tokens.Tied(), Labels: labels}}.Forward(ids)
	return loss, gpt.Params, nil, err
}

// newTrainer takes a nil gpu for the CPU.
func newTrainer(j trainingJob, gpu *cuda.Device) (*trainer, error) {
	g, context := gorgonia.NewGraph(), j.Config.Context
	batch := len(j.Batches[0]) / (context + 1)
	t := &trainer{ids: make([]int, batch*context), labels: make([]int, batch*context)}
	input := func(name string, ids []int) *node {
		return gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(batch, context), tensor.WithBacking(ids)), gorgonia.WithName(name))
	}
	build := j.gptLoss
	if j.Pretrained != "" {
		build = j.pretrainedLoss
	}
	loss, params, frozen, err := build(input("ids", t.ids), input("labels", t.labels))
	if err != nil {
		return nil, err
	}
	t.loss, t.weights = loss, params.Nodes(g)
	if _, err := gorgonia.Grad(t.loss, t.weights...); err != nil {
		return nil, err
	}
	t.begun = time.Now()
	opts := []cuda.Option{cuda.KeepOnDevice(t.weights...)}
	if frozen != nil {
		opts = append(opts, cuda.KeepOnDevice(frozen.Nodes(g)...))
	}
	if j.memoryLimit > 0 {
		opts = append(opts, cuda.WithMemoryLimit(j.memoryLimit))
	}
	switch {
	case gpu != nil:
		t.vm, err = gpu.NewMachine(g, opts...)
	case j.memoryLimit > 0:
		t.vm, err = ops.Compile(g, ops.WithMemoryLimit(j.memoryLimit))
	default:
		t.vm, err = ops.Compile(g)
	}
	return t, err
}

func allocations() uint64 {
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return m.Mallocs
}

func (s *suite) train(j trainingJob) (run trainingRun, err error) {
	debug.FreeOSMemory() // or an earlier turn would count in this one's peak
	var gpu *cuda.Device
	if s.dev.gpu != nil {
		if gpu, err = cuda.Open(0); err != nil {
			return run, err
		}
		defer func() { err = errors.Join(err, gpu.Close()) }()
	}
	t, err := newTrainer(j, gpu)
	if err != nil {
		return run, err
	}
	defer func() { err = errors.Join(err, t.vm.Close()) }()
	solver := &nn.AdamW{Beta1: 0.9, Beta2: 0.95, Epsilon: 1e-8, WeightDecay: 0.1, DecayGroups: nn.DecayMatrices, ClipNorm: 1}
	var start time.Time
	var allocated uint64
	context, weights := j.Config.Context, gorgonia.NodesToValueGrads(t.weights)
	for step, tokens := range j.Batches {
		if step == j.WarmUp {
			allocated, start = allocations(), time.Now()
		}
		for row := range len(t.ids) / context {
			passage := tokens[row*(context+1):][:context+1]
			copy(t.ids[row*context:], passage[:context])
			copy(t.labels[row*context:], passage[1:])
		}
		solver.LearningRate = j.Rates[step]
		if err := t.vm.Train(solver, weights); err != nil {
			return run, err
		}
		if step == 0 {
			run.startUp = time.Since(t.begun)
		}
		run.Losses = append(run.Losses, float64(t.loss.Value().Data().(float32)))
	}
	timed := len(j.Batches) - j.WarmUp
	run.Seconds = time.Since(start).Seconds() / float64(timed)
	run.allocations = (allocations() - allocated) / uint64(timed)
	run.Peak = peakResident()
	if gpu != nil {
		run.Peak = gpu.Allocated()
	}
	if !s.profile {
		return run, nil
	}
	run.profile, err = t.vm.Profile()
	if err != nil {
		return run, err
	}
	start = time.Now()
	err = solver.Step(weights) // which waits, since it clips
	run.solverTime = time.Since(start)
	return run, err
}

// peakResident is the most memory that this process has held, or 0 if the system does not say.
func peakResident() int {
	var kibibytes int
	status, _ := os.ReadFile("/proc/self/status")
	_, after, _ := bytes.Cut(status, []byte("VmHWM:"))
	_, _ = fmt.Sscan(string(after), &kibibytes)
	return kibibytes << 10
}

func (s *suite) trainInTorch(python string, j trainingJob, env ...string) (run trainingRun, err error) {
	request, err := json.Marshal(j)
	if err != nil {
		return run, err
	}
	script, needs := "gpt.py", "safetensors"
	if j.Pretrained != "" {
		script, needs = "finetune.py", "peft"
	}
	peer := s.script(python, script)
	peer.Stdin = bytes.NewReader(request)
	peer.Env = append(append(peer.Env, env...), "HF_HUB_DISABLE_PROGRESS_BARS=1")
	reply, err := peer.Output()
	if err != nil {
		return run, fmt.Errorf("-python: %s cannot train the model; it needs PyTorch and %s: %w", python, needs, err)
	}
	return run, json.Unmarshal(reply, &run)
}
