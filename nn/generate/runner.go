package generate

import (
	"errors"
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/ops"
)

// runner runs steps. A step is two graphs: a body reads all its tokens, and a head draws a token for each sequence
// that has none left to read. Both come in a few sizes, and each is built when it is first needed.
type runner struct {
	settings
	model    *pretrained.Model
	caches   []*ops.KVCache // by layer
	output   nn.Layer       // from hidden states to logits
	adapters *adapters
	bodies   map[bodyKind]*body
	heads    map[int]*head
	drawn    []event
}

type bodyKind struct {
	rows    int
	adapted bool
}

// newRunner builds the graphs of a lone token, so that any fault of the model shows at once.
func newRunner(model *pretrained.Model, s settings) (*runner, error) {
	r := &runner{settings: s, model: model, adapters: newAdapters(s), bodies: map[bodyKind]*body{}, heads: map[int]*head{}}
	c := model.Config()
	for range c.Layers {
		cache, err := ops.NewKVCache(s.cacheType, pagesFor(s.cacheSize), c.KeyHeads, c.HeadSize)
		if err != nil {
			return nil, fmt.Errorf("a cache of %d tokens: %w", s.cacheSize, err)
		}
		r.caches = append(r.caches, cache)
	}
	first, err := r.bodyFor(bodyKind{rows: 1})
	if err != nil {
		return nil, err
	}
	r.output = first.output
	for _, m := range first.modules {
		r.modules[m.Name] = m
	}
	if _, err := r.headFor(1); err != nil {
		return nil, errors.Join(err, r.close())
	}
	return r, nil
}

func (r *runner) bodyFor(kind bodyKind) (*body, error) {
	if b := r.bodies[kind]; b != nil {
		return b, nil
	}
	b, err := r.newBody(kind)
	if err == nil {
		r.bodies[kind] = b
	}
	return b, err
}

func (r *runner) headFor(rows int) (*head, error) {
	if h := r.heads[rows]; h != nil {
		return h, nil
	}
	h, err := r.newHead(rows)
	if err == nil {
		r.heads[rows] = h
	}
	return h, err
}

// run reads the shares, in a graph of some rows. It returns, in their order, a token for each that finishes its sequence.
func (r *runner) run(shares []share, rows int) ([]event, error) {
	if err := r.dropBodies(func(b *body) bool { return b.adapted && b.layout != r.adapters.layout }); err != nil {
		return nil, err
	}
	b, err := r.bodyFor(bodyKind{rows, slices.ContainsFunc(shares, func(part share) bool { return part.slot.index != 0 })})
	if err != nil {
		return nil, err
	}
	finished := 0
	for _, part := range shares {
		if part.finishes() {
			finished++
		}
	}
	if finished == 0 {
		return nil, r.onDevice(func() error { return b.start(shares) })
	}
	_, rows = graphSizes(finished)
	h, err := r.headFor(rows)
	if err != nil {
		return nil, err
	}
	err = r.onDevice(func() error {
		if err := b.start(shares); err != nil {
			return err
		}
		return h.start(shares, b.BufferOf(b.hidden))
	})
	r.drawn = h.appendDrawn(r.drawn[:0], finished)
	return r.drawn, err
}

// onDevice starts some work, and waits for it even if that fails, so that no fault is left for the next step.
func (r *runner) onDevice(start func() error) error {
	return r.device.Use(func() error { return errors.Join(start(), r.device.Sync()) })
}

func (r *runner) dropBodies(stale func(*body) bool) (err error) {
	for kind, b := range r.bodies {
		if stale(b) {
			delete(r.bodies, kind)
			err = errors.Join(err, b.close())
		}
	}
	return err
}

func (r *runner) dropHeads() (err error) {
	for _, h := range r.heads {
		err = errors.Join(err, h.close())
	}
	clear(r.heads)
	return err
}

// close has nothing to do if the device was closed first.
func (r *runner) close() error {
	err := errors.Join(r.dropBodies(func(*body) bool { return true }), r.dropHeads(), r.device.Use(func() error { return r.adapters.free(r.adapters.stacks) }))
	if errors.Is(err, kernel.ErrClosed) {
		return nil
	}
	return err
}
