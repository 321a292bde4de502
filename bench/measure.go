package main

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// The contenders take turns, so that a slow spell of the machine falls on all of them.
const rounds = 5

// result is one contender's median seconds a step, and the bytes that it needs beyond its inputs.
type result struct {
	seconds float64
	bytes   int
}

type comparison struct {
	fused, native result
	peers         map[string][]float64 // the samples of each way
}

// timing is how long one way of a peer takes.
type timing struct {
	way     string
	seconds float64
}

// ranking lists the peers that ran, the fastest first.
func (r comparison) ranking() (peers []timing) {
	if r.native.seconds > 0 {
		peers = append(peers, timing{"Gorgonia", r.native.seconds})
	}
	for way, samples := range r.peers {
		if len(samples) > 0 { // GoMLX answers with none for what it cannot run
			peers = append(peers, timing{way, median(samples)})
		}
	}
	slices.SortFunc(peers, func(a, b timing) int { return cmp.Compare(a.seconds, b.seconds) })
	return peers
}

// contender is a graph that is ready to be timed.
type contender struct {
	dev     *device
	vm      gorgonia.VM
	output  *node
	restore func()
	bytes   int
	samples []float64
}

func (s *suite) prepare(w workload, build func(*graph) (*node, error)) (*contender, error) {
	g, err := newGraph(w, build)
	if err != nil {
		return nil, err
	}
	gorgonia.Use(g.blas)
	c := &contender{dev: s.dev, output: g.output, restore: func() {}}
	if g.usedUp != nil && s.dev.gpu == nil {
		data := kernel.Elements[byte](value.Storage(g.usedUp.Value()))
		saved := slices.Clone(data)
		c.restore = func() { copy(data, saved) }
	}
	if s.dev.gpu != nil { // or what an earlier case left would not count for this one
		if err := s.dev.gpu.FreeWorkingMemory(); err != nil {
			return nil, err
		}
	}
	before := s.dev.allocated()
	for _, n := range g.tensors {
		if s.dev.gpu != nil && n.IsVar() {
			before += value.Storage(n.Value()).Len
		}
	}
	if c.vm, err = s.dev.machine(g); err != nil {
		return nil, err
	}
	if err := c.vm.RunAll(); err != nil {
		return nil, errors.Join(err, c.vm.Close())
	}
	c.bytes = s.dev.allocated() - before
	return c, nil
}

// sample times steps for about the given time, and at least one.
func (c *contender) sample(budget time.Duration) error {
	for begun, first := time.Now(), true; first || time.Since(begun) < budget; first = false {
		c.restore()
		took, err := c.dev.time(func() error {
			c.vm.Reset()
			return c.vm.RunAll()
		})
		if err != nil {
			return err
		}
		c.samples = append(c.samples, took.Seconds())
	}
	return nil
}

func median(samples []float64) float64 {
	if len(samples) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(samples))[len(samples)/2]
}

func (c *contender) result() result { return result{median(c.samples), c.bytes} }

// alone times a graph with no turns to take.
func (s *suite) alone(w workload, build func(*graph) (*node, error)) (result, error) {
	c, err := s.sampleAlone(w, build, s.budget)
	if err != nil {
		return result{}, err
	}
	return c.result(), nil
}

// sampleAlone returns a contender that has its samples, and whose machine is closed.
func (s *suite) sampleAlone(w workload, build func(*graph) (*node, error), budget time.Duration) (*contender, error) {
	c, err := s.prepare(w, build)
	if err != nil {
		return nil, err
	}
	return c, errors.Join(c.sample(budget), c.vm.Close())
}

func (s *suite) compare(w workload) (r comparison, err error) {
	const tiny = 1 << 10
	recipe := recipes[w.Op]
	if !s.timesNative() || recipe.native == nil || w.compiled || w.Dtype != "float32" {
		return s.takeTurns(w, recipe.fused, nil)
	}
	if kernel.Product(w.Shape) <= tiny {
		return s.takeTurns(w, recipe.fused, recipe.native)
	}
	// Afterwards, because the garbage that it leaves would slow the others.
	if r, err = s.takeTurns(w, recipe.fused, nil); err == nil {
		r.native, err = s.alone(w, recipe.native)
	}
	return r, err
}

// takeTurns leaves out native if it is nil.
func (s *suite) takeTurns(w workload, build, native func(*graph) (*node, error)) (r comparison, err error) {
	fused, err := s.prepare(w, build)
	if err != nil {
		return r, err
	}
	defer func() { err = errors.Join(err, fused.vm.Close()) }()
	sample := func() error { return fused.sample(s.budget / rounds) }
	if native != nil {
		other, err := s.prepare(w, native)
		if err != nil {
			return r, err
		}
		defer func() { r.native = other.result() }()
		sample = func() (err error) { // step by step, since the time to wake a thread drifts
			for begun, first := time.Now(), true; err == nil && (first || time.Since(begun) < s.budget/rounds); first = false {
				err = errors.Join(fused.sample(0), other.sample(0))
			}
			return err
		}
	}
	r.peers = map[string][]float64{}
	for range rounds {
		if err := sample(); err != nil {
			return r, err
		}
		for _, p := range s.peers {
			if p.productsOnly && !w.hasProducts() {
				continue
			}
			reply, err := p.sample(w, s.budget/rounds)
			if err != nil {
				return r, err
			}
			for way, samples := range reply {
				if p.BLAS != "" && w.hasProducts() {
					way += " on " + p.BLAS
				}
				r.peers[way] = append(r.peers[way], samples...)
			}
		}
	}
	r.fused = fused.result()
	return r, nil
}
