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

// peer is a process that times another library on request, in one or more ways.
type peer struct {
	Version  string
	Ways     []string
	process  *exec.Cmd
	requests io.WriteCloser
	replies  *json.Decoder
}

func (s *suite) startPeers() error {
	for _, command := range [][]string{{s.gomlx}, {s.python, "-c", peerScript, s.device, strconv.Itoa(threads())}} {
		if command[0] == "" {
			continue
		}
		p, err := startPeer(exec.Command(command[0], command[1:]...))
		if err != nil {
			return fmt.Errorf("%s cannot time its library on %s: %w", command[0], s.device, err)
		}
		s.peers = append(s.peers, p)
	}
	return nil
}

func startPeer(process *exec.Cmd) (*peer, error) {
	p := &peer{process: process}
	process.Stderr, process.Env = os.Stderr, append(os.Environ(), warmMemory...)
	stdout, err := process.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if p.requests, err = process.StdinPipe(); err != nil {
		return nil, err
	}
	if err := process.Start(); err != nil {
		return nil, err
	}
	p.replies = json.NewDecoder(stdout)
	if err := p.replies.Decode(p); err != nil {
		return nil, errors.Join(err, p.close())
	}
	return p, nil
}

// sample gives the seconds that each step took, for those ways that can run w.
func (p *peer) sample(w workload, budget time.Duration) (samples map[string][]float64, err error) {
	err = json.NewEncoder(p.requests).Encode(struct {
		Workload workload `json:"workload"`
		Seconds  float64  `json:"seconds"`
	}{w, budget.Seconds()})
	if err == nil {
		err = p.replies.Decode(&samples)
	}
	if err != nil {
		err = fmt.Errorf("%s stopped: %w", p.Version, err)
	}
	return samples, err
}

func (p *peer) close() error { return errors.Join(p.requests.Close(), p.process.Wait()) }
