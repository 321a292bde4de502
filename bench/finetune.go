package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/gpt/model"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/nn/pretrained"
)

// llama1B has the sizes of Llama 3.2 1B.
const llama1B = `{"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 8192, "hidden_size": 2048, "intermediate_size": 8192,
	"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": true}`

// adapterRank is that of the adapter, which is on every projection.
const adapterRank = 16

// compareFinetuning times LoRA steps on two rows of some length. A GPU has a model of its own.
func (s *suite) compareFinetuning(out io.Writer, config string, length int) error {
	if s.dev.gpu != nil {
		return s.compareFinetuningOnGPU(out)
	}
	const rows, steps = 2, 5
	j, err := s.newFinetuningJob(config, "float32", rows, length, steps)
	if err != nil {
		return err
	}
	j.Rank, j.memoryLimit = adapterRank, 640<<20
	return s.compareTraining(out, j, s.trainingSides(j), 2)
}

// compareFinetuningOnGPU runs the sides whose names, such as "full: PyTorch compiled", match the filter.
// Each side draws its own weights, since files of them would take longer than the steps.
func (s *suite) compareFinetuningOnGPU(out io.Writer) error {
	const rows, length, steps = 4, 2048, 12
	full, err := s.newFinetuningJob(llama1B, "bfloat16", rows, length, steps)
	if err != nil {
		return err
	}
	full.Weights, full.WarmUp = "", 4
	lora := full
	lora.Rank, lora.memoryLimit = adapterRank, 2<<30
	filter, found := regexp.MustCompile(s.filter), false
	for i, j := range []trainingJob{lora, full} {
		name := []string{"LoRA", "full"}[i]
		sides := slices.DeleteFunc(s.trainingSides(j), func(side *trainingSide) bool { return !filter.MatchString(name + ": " + side.name) })
		if len(sides) == 0 {
			continue
		}
		found = true
		_, _ = fmt.Fprintf(out, "%s: ", name)
		if err := s.compareTraining(out, j, sides, 1); err != nil {
			return err
		}
	}
	if !found {
		return fmt.Errorf("no way to fine-tune matches %q", s.filter)
	}
	return nil
}

func (s *suite) newFinetuningJob(config, dtype string, rows, length, steps int) (trainingJob, error) {
	var sizes struct {
		Vocabulary int `json:"vocab_size"`
		Width      int `json:"hidden_size"`
		Layers     int `json:"num_hidden_layers"`
	}
	if err := errors.Join(json.Unmarshal([]byte(config), &sizes), os.WriteFile(s.modelConfig(), []byte(config), 0o600)); err != nil {
		return trainingJob{}, err
	}
	j := s.newTrainingJob(model.Config{Vocabulary: sizes.Vocabulary, Context: length, Width: sizes.Width, Layers: sizes.Layers}, dtype, rows, steps)
	j.Pretrained = s.folder
	return j, nil
}

// pretrainedLoss also writes the model and a new adapter, if there is a folder for them.
func (j trainingJob) pretrainedLoss(ids, labels *node) (loss *node, trained, frozen *nn.Params, err error) {
	stored := dtypes[j.Dtype]
	if j.Rank == 0 {
		stored = tensor.Float32
	}
	base, err := pretrained.Load(context.Background(), j.Pretrained, pretrained.WithRandomWeights(1), pretrained.WithDtype(stored))
	if err != nil {
		return nil, nil, nil, err
	}
	if j.Rank == 0 {
		loss, err = base.Loss(ids, labels, pretrained.WithComputeDtype(dtypes[j.Dtype]))
		return loss, base.Params(), nil, err
	}
	adapter, err := base.NewAdapter(pretrained.AdapterConfig{Rank: j.Rank, Alpha: 2 * float64(j.Rank)})
	if err == nil && j.Weights != "" {
		err = errors.Join(base.Save(j.Weights), adapter.Save(filepath.Join(j.Weights, "adapter")))
	}
	if err != nil {
		return nil, nil, nil, err
	}
	loss, err = base.Loss(ids, labels, pretrained.WithAdapter(adapter))
	return loss, adapter.Params(), base.Params(), err
}
