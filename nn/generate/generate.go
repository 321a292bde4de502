// Package generate runs a pretrained model to produce tokens or text, on the CPU or a GPU.
//
// Requests from any number of goroutines share the model's steps, each with an adapter and sampling settings
// of its own. A request's tokens depend only on the request: alone or in any batch, its logits are the same
// bit for bit. docs/generating.md describes the scheduling and the cache.
package generate

import (
	"errors"
	"fmt"
	"sync"

	"github.com/fusegrad/fusegrad/nn/pretrained"
)

// ErrClosed ends the requests of a generator that is closed.
var ErrClosed = errors.New("the generator is closed")

// Generator serves requests. It is safe for concurrent use, and has a goroutine only while there are any.
type Generator struct {
	settings
	scheduler *scheduler // belongs to the goroutine in serve
	serving   sync.WaitGroup

	mu           sync.Mutex
	arrived      []*sequence
	busy, closed bool
}

// New returns a generator for a model, whose weights must not change until it is closed.
// It reads them in the type that they have. The CPU computes in float32, or in float64 if that is their type.
func New(model *pretrained.Model, opts ...Option) (*Generator, error) {
	s, err := newSettings(model, opts)
	if err != nil {
		return nil, fmt.Errorf("generate.New: %w", err)
	}
	r, err := newRunner(model, s)
	if err != nil {
		return nil, fmt.Errorf("generate.New: %w", err)
	}
	return &Generator{settings: s, scheduler: newScheduler(r, s)}, nil
}

// ContextLength is the most tokens that a request may have, its prompt included.
func (g *Generator) ContextLength() int { return min(g.context, g.cacheSize) }

// Close waits for the step in progress, ends every request with [ErrClosed], and frees the cache and all else on a GPU.
func (g *Generator) Close() error {
	g.mu.Lock()
	g.closed = true
	g.mu.Unlock()
	g.serving.Wait()

	g.mu.Lock()
	defer g.mu.Unlock()
	if g.scheduler == nil {
		return nil
	}
	r := g.scheduler.runner
	g.scheduler = nil
	if err := r.close(); err != nil {
		return fmt.Errorf("generate.Close: %w", err)
	}
	return nil
}

func (g *Generator) submit(s *sequence) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return ErrClosed
	}
	g.arrived = append(g.arrived, s)
	if !g.busy {
		g.busy = true
		g.serving.Go(g.serve)
	}
	return nil
}

func (g *Generator) serve() {
	for g.takeArrivals() {
		g.scheduler.step()
	}
}

// takeArrivals reports whether there is work. If not, the goroutine must end.
func (g *Generator) takeArrivals() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	s := g.scheduler
	s.waiting = append(s.waiting, g.arrived...)
	g.arrived = nil
	if g.closed {
		s.failAll(ErrClosed)
	}
	s.sweep()
	g.busy = len(s.waiting)+len(s.running) > 0
	return g.busy
}
