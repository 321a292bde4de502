package param

import (
	"sync/atomic"
	"unsafe"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
)

// Package dist leaves here what the solvers of package nn must know of other ranks, so that nn links no MPI.

// Combiner is a solver that combines the gradients of the ranks along an axis.
type Combiner interface {
	// Along returns that axis, or none if it has one rank.
	Along() adapter.Axes
	// Inner is the solver that steps on the result.
	Inner() gorgonia.Solver
}

// layout is how the gradient of a node lies over the ranks.
type layout struct {
	known    bool
	differs  adapter.Axes // as the machine leaves it
	combined adapter.Axes // by a Combiner
	// Of the cost, as adapter.Sharding has them.
	joined, forked adapter.Axes
}

var (
	severalRanks atomic.Bool
	shards       notes[adapter.Axes] // by the memory of the weights
	layouts      notes[layout]       // by node
)

// NoteRanks records that there are other ranks. Until then, no graph is searched for collectives.
func NoteRanks() { severalRanks.Store(true) }

// NoteShard records that a tensor on Go's heap is cut from a larger one along some axes.
func NoteShard(shard Key, axes adapter.Axes) { shards.set(shard.memory, axes) }

// NoteCombined records that the ranks along some axes combine the gradients of params, so that these are no shards.
func NoteCombined(params []Param, axes adapter.Axes) {
	for i, l := range layoutsOf(params) {
		if n := params[i].Node; n != nil && len(axes.Without(l.combined)) > 0 {
			l.combined = l.combined.With(axes...)
			layouts.set(unsafe.Pointer(n), l)
		}
	}
}

func layoutsOf(params []Param) []layout {
	all := make([]layout, len(params))
	if !severalRanks.Load() {
		return all
	}
	graphs := map[*gorgonia.ExprGraph]*adapter.Sharding{}
	for i, p := range params {
		l := layouts.get(unsafe.Pointer(p.Node))
		l.differs = l.differs.With(shards.get(p.memory)...)
		if n := p.Node; n != nil && !l.known {
			if graphs[n.Graph()] == nil {
				graphs[n.Graph()] = adapter.ShardingOf(n)
			}
			sharding := graphs[n.Graph()]
			l = layout{known: true, differs: l.differs.With(sharding.Differs(n)...), joined: sharding.Joined, forked: sharding.Forked}
			layouts.set(unsafe.Pointer(n), l)
		}
		all[i] = l
	}
	return all
}

func (l layout) sharded() adapter.Axes { return l.differs.Without(l.combined) }

// Sharded returns the axes along which any of params is a shard.
func Sharded(params []Param) (axes adapter.Axes) {
	for _, l := range layoutsOf(params) {
		axes = axes.With(l.sharded()...)
	}
	return axes
}

// CostAxes returns the Joined and Forked axes, as adapter.Sharding has them, of the cost of params.
func CostAxes(params []Param) (joined, forked adapter.Axes) {
	if len(params) == 0 {
		return nil, nil
	}
	first := layoutsOf(params)[0]
	return first.joined, first.forked
}

// Mean stands for a parameter in a solver's step, with the weighted mean of some batches as its gradient.
type Mean struct {
	Of Param
	// Weighed has the axes along which the ranks have added up their weights.
	Weighed adapter.Axes
}

// Name implements gorgonia.Namer.
func (m *Mean) Name() string { return m.Of.Name }

// Value implements gorgonia.ValueGrad.
func (m *Mean) Value() gorgonia.Value { return m.Of.Weights }

// Grad implements gorgonia.ValueGrad.
func (m *Mean) Grad() (gorgonia.Value, error) { return m.Of.Grad, nil }
