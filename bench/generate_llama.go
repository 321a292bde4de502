package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
)

// llama times llama.cpp with its own benchmarks, which draw no tokens. A nil llama is no peer.
type llama struct{ programs, folder string }

// llamaWay is the settings of llama.cpp that its speed depends on.
type llamaWay struct {
	weights string
	flash   bool
}

var llamaWays = []llamaWay{{"bf16", false}, {"bf16", true}, {"f16", false}, {"f16", true}}

func (w llamaWay) String() string {
	if w.flash {
		return w.weights + ", flash attention"
	}
	return w.weights
}

func (s *suite) newLlama() (*llama, error) {
	if s.llama == "" {
		return nil, nil
	}
	if len(s.pythons) == 0 {
		return nil, errors.New("-llama needs a -python that has the gguf package")
	}
	l := &llama{s.llama, s.folder}
	for _, weights := range []string{"bf16", "f16"} {
		if err := s.script(s.pythons[0], "write_gguf.py", s.modelConfig(), weights, l.model(weights)).Run(); err != nil {
			return nil, fmt.Errorf("writing a model for llama.cpp: %w", err)
		}
	}
	return l, nil
}

func (l *llama) model(weights string) string { return filepath.Join(l.folder, weights+".gguf") }

// fastestWay tries each on a shorter case.
func (l *llama) fastestWay(c generation) (fastest llamaWay, err error) {
	c.tokens /= 4
	best := 0.0
	for _, way := range llamaWays {
		rate, err := l.rate(c, way)
		if err != nil {
			return way, err
		}
		if rate > best {
			fastest, best = way, rate
		}
	}
	return fastest, nil
}

// rate is the tokens a second, or 0 for adapters, which its benchmarks do not take.
func (l *llama) rate(c generation, way llamaWay) (float64, error) {
	if l == nil || c.rank > 0 {
		return 0, nil
	}
	prompt, tokens, flash := strconv.Itoa(c.prompt), strconv.Itoa(c.tokens), "0"
	if way.flash {
		flash = "1"
	}
	program, args := "llama-bench", []string{"-o", "jsonl", "-r", "1", "-p", "0", "-d", prompt, "-n", tokens}
	switch {
	case c.requests > 1:
		context := strconv.Itoa(c.requests * (c.prompt + c.tokens))
		program, args = "llama-batched-bench", []string{"--output-format", "jsonl", "-c", context, "-npl", strconv.Itoa(c.requests), "-npp", prompt, "-ntg", tokens}
	case c.tokens == 0:
		args = []string{"-o", "jsonl", "-r", "1", "-p", prompt, "-n", "0"}
	}
	// It is faster with a copy of the weights in huge pages than with their file mapped.
	args = append(args, "-m", l.model(way.weights), "--load-mode", "none", "-fa", flash, "-t", strconv.Itoa(threads()))
	command := exec.Command(filepath.Join(l.programs, program), args...)
	command.Env = append(os.Environ(), hugePages)
	var log bytes.Buffer
	command.Stderr = &log
	output, err := command.Output()
	if err != nil {
		return 0, fmt.Errorf("%s: %w\n%s", program, err, &log)
	}
	var reply struct {
		Alone   float64 `json:"avg_ts"`
		Batched float64 `json:"speed_tg"`
	}
	if err := json.Unmarshal(output, &reply); err != nil || reply.Alone+reply.Batched == 0 {
		return 0, fmt.Errorf("%s gave no rate: %s", program, output)
	}
	return reply.Alone + reply.Batched, nil
}
