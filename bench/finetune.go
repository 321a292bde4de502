package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"

	"github.com/fusegrad/fusegrad/examples/gpt/model"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/nn/pretrained"
)

// compareFinetuning times steps on two rows of some length, with an adapter of rank 16 on every projection.
func (s *suite) compareFinetuning(out io.Writer, config string, length int) error {
	if s.dev.gpu != nil {
		return errors.New("-finetune runs on the CPU only")
	}
	if err := os.WriteFile(s.modelConfig(), []byte(config), 0o600); err != nil {
		return err
	}
	var sizes struct {
		Vocabulary int `json:"vocab_size"`
		Width      int `json:"hidden_size"`
		Layers     int `json:"num_hidden_layers"`
	}
	if err := json.Unmarshal([]byte(config), &sizes); err != nil {
		return err
	}
	const rows, steps = 2, 5
	j := s.newTrainingJob(model.Config{Vocabulary: sizes.Vocabulary, Context: length, Width: sizes.Width, Layers: sizes.Layers}, "float32", rows, steps)
	j.Rank, j.pretrained, j.memoryLimit = 16, s.folder, 640<<20
	return s.compareTraining(out, j)
}

// adapterLoss also writes the model and the new adapter, if there is a folder for them.
func (j trainingJob) adapterLoss(ids, labels *node) (*node, *nn.Params, error) {
	base, err := pretrained.Load(context.Background(), j.pretrained, pretrained.WithRandomWeights(1))
	if err != nil {
		return nil, nil, err
	}
	adapter, err := base.NewAdapter(pretrained.AdapterConfig{Rank: j.Rank, Alpha: 2 * float64(j.Rank)})
	if err == nil && j.Weights != "" {
		err = errors.Join(base.Save(j.Weights), adapter.Save(filepath.Join(j.Weights, "adapter")))
	}
	if err != nil {
		return nil, nil, err
	}
	loss, err := base.Loss(ids, labels, pretrained.WithAdapter(adapter))
	return loss, adapter.Params(), err
}
