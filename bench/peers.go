package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"time"
)

// peer is a process that times another library on request, in one or more ways.
type peer struct {
	Version, BLAS string
	productsOnly  bool // it is a second PyTorch, there for its BLAS
	process       *exec.Cmd
	requests      io.WriteCloser
	replies       *json.Decoder
}

func (s *suite) startPeers() error {
	if s.gomlx != "" {
		if err := s.startPeer(exec.Command(s.gomlx), false); err != nil {
			return err
		}
	}
	for i, python := range s.pythons {
		process := s.script(python, "serve.py", s.device, strconv.Itoa(threads()), s.dev.isa)
		process.Env = append(process.Env, warmMemory...)
		if err := s.startPeer(process, i > 0); err != nil {
			return err
		}
	}
	return nil
}

func (s *suite) startPeer(process *exec.Cmd, productsOnly bool) error {
	p := &peer{process: process, productsOnly: productsOnly}
	if err := p.start(); err != nil {
		return fmt.Errorf("%s cannot time its library on %s: %w", process.Path, s.device, err)
	}
	s.peers = append(s.peers, p)
	return nil
}

func (p *peer) start() error {
	p.process.Stderr = os.Stderr
	stdout, err := p.process.StdoutPipe()
	if err != nil {
		return err
	}
	if p.requests, err = p.process.StdinPipe(); err != nil {
		return err
	}
	if err := p.process.Start(); err != nil {
		return err
	}
	p.replies = json.NewDecoder(stdout)
	if err := p.replies.Decode(p); err != nil {
		return errors.Join(err, p.close())
	}
	return nil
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
