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
	"runtime/debug"
	"strings"
	"time"

	"github.com/fusegrad/fusegrad/nn/finetune"
	"github.com/fusegrad/fusegrad/nn/generate"
	"github.com/fusegrad/fusegrad/nn/pretrained"
)

// jobSizes are those of a whole job. Its model is narrow, so that any cost of our own that outgrows the arithmetic shows.
type jobSizes struct{ layers, vocabulary, context, records, requests int }

func (z jobSizes) config() string {
	return fmt.Sprintf(`{"model_type": "llama", "vocab_size": %d, "max_position_embeddings": %d, "hidden_size": 128, "intermediate_size": 384,
		"num_hidden_layers": %d, "num_attention_heads": 2, "num_key_value_heads": 1, "eos_token_id": 0}`, z.vocabulary, z.context, z.layers)
}

// growth is a job with one size to multiply. It returns the part that is measured.
type growth struct {
	name string
	job  func(s *suite, z jobSizes) (func() error, error)
	size func(*jobSizes) *int
	from int
}

var growths = []growth{
	{"fine-tuning, %d layers", (*suite).finetuningJob, func(z *jobSizes) *int { return &z.layers }, 30},
	{"fine-tuning, a vocabulary of %d", (*suite).finetuningJob, func(z *jobSizes) *int { return &z.vocabulary }, 49152},
	{"fine-tuning, %d records", (*suite).finetuningJob, func(z *jobSizes) *int { return &z.records }, 20_000},
	{"fine-tuning, a context of %d", (*suite).finetuningJob, func(z *jobSizes) *int { return &z.context }, 2048},
	{"generating, %d layers", (*suite).generatingJob, func(z *jobSizes) *int { return &z.layers }, 30},
	{"generating, a vocabulary of %d", (*suite).generatingJob, func(z *jobSizes) *int { return &z.vocabulary }, 49152},
	{"generating, %d requests", (*suite).generatingJob, func(z *jobSizes) *int { return &z.requests }, 320},
	{"generating, a context of %d", (*suite).generatingJob, func(z *jobSizes) *int { return &z.context }, 2048},
}

// compareScaling times whole jobs on the CPU, from loading the model on, at a size and at ten times that.
func (s *suite) compareScaling(out io.Writer, growths []growth, filter *regexp.Regexp) error {
	if s.dev.gpu != nil {
		return errors.New("-scaling runs on the CPU only")
	}
	_, _ = fmt.Fprintf(out, "%s.\n\n", s.dev.name)
	printColumns(out, "job", "ms", "peak MiB", "at ten times that, time", "memory")
	for _, g := range growths {
		name := fmt.Sprintf(g.name, g.from)
		if !filter.MatchString(name) {
			continue
		}
		var results [2]result
		for i, factor := range []int{1, 10} {
			z := jobSizes{layers: 2, vocabulary: 512, context: 256, records: 100, requests: 4}
			*g.size(&z) = g.from * factor
			job, err := g.job(s, z)
			if err == nil {
				results[i], err = timeAndPeak(job)
			}
			if err != nil {
				return fmt.Errorf("%s, times %d: %w", name, factor, err)
			}
		}
		printCells(out, append([]string{name, milliseconds(results[0]), mebibytes(results[0])}, growthOf(results)...)...)
	}
	return nil
}

func growthOf(r [2]result) []string {
	return []string{cell("%.1f×", r[1].seconds/r[0].seconds), cell("%.1f×", float64(r[1].bytes)/float64(r[0].bytes))}
}

// timeAndPeak gives the most that a job adds to the memory of the process, on Linux.
func timeAndPeak(job func() error) (result, error) {
	const resetPeak = "5"
	debug.FreeOSMemory()
	_ = os.WriteFile("/proc/self/clear_refs", []byte(resetPeak), 0)
	before, start := peakResident(), time.Now()
	err := job()
	return result{time.Since(start).Seconds(), peakResident() - before}, err
}

// writeModel saves random weights in a new folder, with a tokenizer of single characters.
func (s *suite) writeModel(z jobSizes) (folder string, err error) {
	if folder, err = os.MkdirTemp(s.folder, "model"); err != nil {
		return "", err
	}
	vocabulary := map[string]int{"</s>": 0}
	for c := ' '; c <= '~'; c++ {
		vocabulary[string(c)] = len(vocabulary)
	}
	words, err := json.Marshal(vocabulary)
	for name, text := range map[string]string{
		"config.json":           z.config(),
		"tokenizer.json":        fmt.Sprintf(`{"model": {"type": "BPE", "vocab": %s, "merges": []}}`, words),
		"tokenizer_config.json": `{"eos_token": "</s>"}`,
	} {
		err = errors.Join(err, os.WriteFile(filepath.Join(folder, name), []byte(text), 0o600))
	}
	if err != nil {
		return "", err
	}
	model, err := pretrained.Load(context.Background(), folder, pretrained.WithRandomWeights(1))
	if err != nil {
		return "", err
	}
	return folder, model.Save(folder)
}

// finetuningJob reads and packs all the records, takes three steps and saves the adapter. One record fills the context.
func (s *suite) finetuningJob(z jobSizes) (func() error, error) {
	folder, err := s.writeModel(z)
	if err != nil {
		return nil, err
	}
	var records strings.Builder
	for i := range z.records {
		length := 20 + i*37%200
		if i == 0 {
			length = z.context
		}
		_, _ = fmt.Fprintf(&records, "{\"text\": \"%0*d\"}\n", length, i)
	}
	c := finetune.Config{Model: folder, Out: filepath.Join(folder, "out"), Data: filepath.Join(folder, "data.jsonl"), Steps: 3}
	c.Length, c.HeldOut = z.context, -1
	return func() error {
		_, err := finetune.Run(context.Background(), c)
		return err
	}, os.WriteFile(c.Data, []byte(records.String()), 0o600)
}

// generatingJob has all its requests arrive at once. Each prompt takes half of the context.
func (s *suite) generatingJob(z jobSizes) (func() error, error) {
	const batch = 32 // the default
	folder, err := s.writeModel(z)
	return func() error {
		g, err := loadGenerating(folder, generate.WithContextLength(z.context), generate.WithCacheSize(min(z.requests, batch)*z.context))
		if err != nil {
			return err
		}
		_, err = g.arrivals(generation{requests: z.requests, prompt: z.context / 2, tokens: 32})
		return errors.Join(err, g.generator.Close())
	}, err
}
