package main

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"time"
)

//go:embed peer.py
var peerScript string

// warmMemory is as ours is: by default glibc returns each large tensor to the system.
var warmMemory = []string{"MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=100000000000"}

// torch is a Python process that times PyTorch on request.
type torch struct {
	version  string
	process  *exec.Cmd
	requests io.WriteCloser
	replies  *json.Decoder
}

func startTorch(python, device string) (*torch, error) {
	t := &torch{process: exec.Command(python, "-c", peerScript, device, strconv.Itoa(threads()))}
	t.process.Stderr = os.Stderr
	t.process.Env = append(os.Environ(), warmMemory...)
	stdout, err := t.process.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if t.requests, err = t.process.StdinPipe(); err != nil {
		return nil, err
	}
	if err := t.process.Start(); err != nil {
		return nil, fmt.Errorf("-python: %w", err)
	}
	t.replies = json.NewDecoder(stdout)
	if t.replies.Decode(&t.version) != nil {
		return nil, errors.Join(fmt.Errorf("-python: %s cannot run PyTorch on %s", python, device), t.close())
	}
	return t, nil
}

// torchSamples are the seconds that each step took. Compiled is empty if compiling failed.
type torchSamples struct{ Eager, Compiled []float64 }

func (t *torch) sample(w workload, budget time.Duration) (s torchSamples, err error) {
	err = json.NewEncoder(t.requests).Encode(struct {
		Workload workload `json:"workload"`
		Seconds  float64  `json:"seconds"`
	}{w, budget.Seconds()})
	if err == nil {
		err = t.replies.Decode(&s)
	}
	if err != nil {
		err = fmt.Errorf("PyTorch stopped: %w", err)
	}
	return s, err
}

func (t *torch) close() error { return errors.Join(t.requests.Close(), t.process.Wait()) }
