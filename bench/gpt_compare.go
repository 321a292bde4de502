package main

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"

	"github.com/fusegrad/fusegrad/examples/gpt/model"
)

func withWeightsFile(use func(path string) error) error {
	folder, err := os.MkdirTemp("", "bench")
	if err != nil {
		return err
	}
	return errors.Join(use(filepath.Join(folder, "weights.safetensors")), os.RemoveAll(folder))
}

// checkParity fails unless both kinds of GPT follow PyTorch from the same weights and batches.
func (s *suite) checkParity(out io.Writer, weights string) error {
	const steps, tolerance = 32, 1e-4
	if s.python == "" {
		return errors.New("-parity needs -python")
	}
	for _, classic := range []bool{false, true} {
		j := s.newGPTJob(model.Config{Vocabulary: 5003, Context: 128, Width: 128, Heads: 4, Layers: 3, Classic: classic}, "float32", 8, steps, weights)
		ours, err := s.trainGPT(j)
		if err != nil {
			return err
		}
		theirs, err := s.trainGPTInTorch(j)
		if err != nil {
			return err
		}
		worst := 0.0
		for step, loss := range ours.Losses {
			worst = max(worst, math.Abs(loss/theirs.Losses[step]-1))
		}
		_, _ = fmt.Fprintf(out, "classic %v: the loss falls from %.4f to %.4f in %d steps, at most %.1e from PyTorch's\n", classic, ours.Losses[0], ours.Losses[steps-1], steps, worst)
		if !(worst <= tolerance) {
			return fmt.Errorf("the losses differ by more than %v", tolerance)
		}
	}
	return nil
}

// compareGPT times whole training steps.
func (s *suite) compareGPT(out io.Writer, weights string) error {
	c, batch, turns := model.Config{Vocabulary: s.vocabulary, Context: 256, Width: 256, Heads: 4, Layers: 4, Classic: true}, 8, 2
	j := s.newGPTJob(c, "float32", batch, 6, weights)
	if s.dev.gpu != nil {
		c, batch, turns = model.Config{Vocabulary: s.vocabulary, Context: 1024, Width: 768, Heads: 12, Layers: 12, Classic: true}, 16, 1
		j = s.newGPTJob(c, "bfloat16", batch, 30, weights)
	}
	compiled := j
	compiled.Compiled = true
	sides := []struct {
		name  string
		train func() (gptRun, error)
		gptRun
	}{
		{name: "fusegrad", train: func() (gptRun, error) { return s.trainGPT(j) }},
		{name: "PyTorch eager", train: func() (gptRun, error) { return s.trainGPTInTorch(j) }},
		{name: "PyTorch compiled", train: func() (gptRun, error) { return s.trainGPTInTorch(compiled, warmMemory...) }},
		{name: "PyTorch eager, warm memory", train: func() (gptRun, error) { return s.trainGPTInTorch(j, warmMemory...) }},
	}
	if s.python == "" {
		sides = sides[:1]
	} else if s.dev.gpu != nil {
		sides = sides[:3]
	}
	for turn := range turns {
		for i := range sides {
			run, err := sides[i].train()
			if err != nil {
				return err
			}
			const warmUp = 2
			if side := &sides[i]; turn == 0 {
				side.Losses, side.Peak = run.Losses, run.Peak
			}
			sides[i].Seconds = append(sides[i].Seconds, run.Seconds[warmUp:]...)
		}
	}
	_, _ = fmt.Fprintf(out, "%s; %d layers, width %d, context %d, batch %d, vocabulary %d, %s.\n\n",
		s.dev.name, c.Layers, c.Width, c.Context, batch, c.Vocabulary, j.Dtype)
	printColumns(out, "", "step ms", "tokens a second", "peak MiB", "last loss")
	for _, side := range sides {
		r := result{median(side.Seconds), side.Peak}
		printCells(out, side.name, milliseconds(r), cell("%.0f", float64(batch*c.Context)/r.seconds), mebibytes(r), cell("%.3f", side.Losses[len(side.Losses)-1]))
	}
	return nil
}
