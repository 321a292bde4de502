package main

import (
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"github.com/fusegrad/fusegrad/examples/gpt/model"
)

// checkParity fails unless both kinds of GPT follow PyTorch from the same weights and batches.
func (s *suite) checkParity(out io.Writer) error {
	const steps, tolerance = 32, 1e-4
	if len(s.pythons) == 0 {
		return errors.New("-parity needs -python")
	}
	for _, classic := range []bool{false, true} {
		j := s.newTrainingJob(model.Config{Vocabulary: 5003, Context: 128, Width: 128, Heads: 4, Layers: 3, Classic: classic}, "float32", 8, steps)
		ours, err := s.train(j)
		if err != nil {
			return err
		}
		theirs, err := s.trainInTorch(s.pythons[0], j)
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

// trainingSide is one way to train, with what its turns gave.
type trainingSide struct {
	name    string
	ours    bool
	train   func() (trainingRun, error)
	first   trainingRun
	samples []float64
}

func (s *suite) trainingSides(j trainingJob) []*trainingSide {
	unlimited := j
	unlimited.memoryLimit = 0
	sides := []*trainingSide{{name: "fusegrad", ours: true, train: func() (trainingRun, error) { return s.train(unlimited) }}}
	if j.memoryLimit > 0 && (!s.profile || s.dev.gpu != nil) { // it goes first, since the peak of a process never falls
		name := fmt.Sprintf("fusegrad, under a limit of %d MiB", j.memoryLimit>>20)
		sides = slices.Insert(sides, 0, &trainingSide{name: name, ours: true, train: func() (trainingRun, error) { return s.train(j) }})
	}
	add := func(name, python string, compiled bool, env ...string) {
		tuned := j
		tuned.Compiled, tuned.Padded, tuned.Liger = compiled, true, name == "Liger"
		sides = append(sides, &trainingSide{name: name, train: func() (trainingRun, error) { return s.trainInTorch(python, tuned, env...) }})
	}
	for i, python := range s.pythons {
		add("PyTorch compiled", python, true, warmMemory...)
		add("PyTorch eager", python, false, warmMemory...)
		if s.dev.gpu != nil && j.Pretrained != "" {
			add("Liger", python, false)
		}
		if i == 0 && s.dev.gpu == nil { // since warm memory is fast, but raises the peak
			add("PyTorch compiled, default malloc", python, true)
		}
	}
	return sides
}

// compareGPT times whole training steps.
func (s *suite) compareGPT(out io.Writer) error {
	c := model.Config{Vocabulary: s.vocabulary, Context: 256, Width: 256, Heads: 4, Layers: 4, Classic: true}
	dtype, batch, steps := "float32", 8, 5
	if s.dev.gpu != nil {
		c = model.Config{Vocabulary: s.vocabulary, Context: 1024, Width: 768, Heads: 12, Layers: 12, Classic: true}
		dtype, batch, steps = "bfloat16", 16, 32
	}
	j := s.newTrainingJob(c, dtype, batch, steps)
	return s.compareTraining(out, j, s.trainingSides(j), 2)
}

func (s *suite) compareTraining(out io.Writer, j trainingJob, sides []*trainingSide, turns int) error {
	if s.profile {
		sides, turns = sides[:1], 1
	}
	for turn := range turns {
		for _, side := range sides {
			run, err := side.train()
			if err != nil {
				return err
			}
			if turn == 0 {
				side.first = run
			}
			side.samples = append(side.samples, run.Seconds)
		}
	}
	c := j.Config
	batch := len(j.Batches[0]) / (c.Context + 1)
	_, _ = fmt.Fprintf(out, "%s; %d layers, width %d, context %d, batch %d, vocabulary %d, %s.\n\n",
		s.dev.name, c.Layers, c.Width, c.Context, batch, c.Vocabulary, j.Dtype)
	printTraining(out, sides, batch*c.Context)
	if sides[0].ours {
		_, _ = fmt.Fprintf(out, "\nBuilding our machine and taking its first step take %.1f s.\n", sides[0].first.startUp.Seconds())
	}
	if s.profile {
		printProfile(out, sides[0].first)
	}
	return nil
}

// printTraining gives each side's better turn, and for each of ours one ratio, against the fastest peer.
func printTraining(out io.Writer, sides []*trainingSide, tokens int) {
	printColumns(out, "", "step ms", "tokens a second", "peak MiB", "Go allocations a step", "last loss")
	var ours, peers []float64
	var libraries []string
	for _, side := range sides {
		r := result{slices.Min(side.samples), side.first.Peak}
		name := side.name
		if side.first.BLAS != "" {
			name += ", on " + side.first.BLAS
		}
		printCells(out, name, milliseconds(r), cell("%.0f", float64(tokens)/r.seconds), mebibytes(r), cell("%.0f", float64(side.first.allocations)), cell("%.3f", side.first.Losses[len(side.first.Losses)-1]))
		if side.ours {
			ours = append(ours, r.seconds)
		} else {
			peers = append(peers, r.seconds)
		}
		libraries = append(libraries, side.first.BLAS)
	}
	if peers == nil || ours == nil {
		return
	}
	var ratios []string
	for _, seconds := range ours {
		ratios = append(ratios, speedUp(slices.Min(peers)/seconds))
	}
	_, _ = fmt.Fprintf(out, "\nAgainst the best peer: %s.%s\n", strings.Join(ratios, " and "), missingBLAS(libraries))
}
