package generate

import (
	"fmt"
	"maps"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/value"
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
	_, err = r.headFor(1)
	return r, err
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
	maps.DeleteFunc(r.bodies, func(kind bodyKind, b *body) bool { return kind.adapted && b.layout != r.adapters.layout })
	b, err := r.bodyFor(bodyKind{rows, slices.ContainsFunc(shares, func(part share) bool { return part.slot.index != 0 })})
	if err != nil {
		return nil, err
	}
	hidden, err := b.run(shares)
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
		return nil, nil
	}
	_, rows = graphSizes(finished)
	h, err := r.headFor(rows)
	if err != nil {
		return nil, err
	}
	r.drawn, err = h.run(r.drawn[:0], shares, hidden)
	return r.drawn, err
}

// compile leaves out the pass that joins products, since whether it does depends on their rows.
func compile(g *gorgonia.ExprGraph) (*machine.Machine, error) {
	return machine.New(machine.NewHost(), g, machine.Config{Skip: []string{"products"}})
}

// input is a leaf of a graph, and its elements, which are set before each run.
type input[T int | float64] struct {
	node   *nn.Node
	values []T
}

func newInput[T int | float64](g *gorgonia.ExprGraph, name string, shape ...int) input[T] {
	values := make([]T, kernel.Product(shape))
	return input[T]{leaf(g, name, tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values))), values}
}

func leaf(g *gorgonia.ExprGraph, name string, t *tensor.Dense) *nn.Node {
	return gorgonia.NewTensor(g, t.Dtype(), t.Dims(), gorgonia.WithName(name), gorgonia.WithShape(t.Shape()...), gorgonia.WithValue(t))
}

func elementsOf(result *nn.Node) kernel.Buffer { return value.SpecOf(result).Packed(result.Value()) }
