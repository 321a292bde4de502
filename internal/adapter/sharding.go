package adapter

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/native"
)

// Sharding tells, from the collectives between the parameters of a graph and its cost, how their gradients lie over the processes.
type Sharding struct {
	// Joined has the axes along which the cost is one value for all processes, and not each one's own.
	Joined Axes
	// Forked has those along which it is each one's own, but the backward pass adds up their gradients.
	Forked Axes

	axes     []*Axis
	symbolic bool // gorgonia.Grad has marked the way to the cost
	ways     map[wayKey]way
}

type wayKey struct {
	from *Node
	axis *Axis
}

// way is what lies ahead of a node, up to the next collectives along an axis.
type way struct {
	toCost    bool // there is none on some path
	toCombine bool // one takes another input from each process
}

// ShardingOf describes the graph of param, which is differentiated, or is for the Lisp machine.
func ShardingOf(param *Node) *Sharding {
	s := &Sharding{symbolic: param.Deriv() != nil, ways: map[wayKey]way{}}
	for _, n := range param.Graph().AllNodes() {
		c := collectiveOf(n)
		for _, a := range slices.Concat(c.Joins, c.Forks) {
			if !s.differentiated(n) { // such as a sum for the log
				continue
			}
			if !slices.Contains(s.axes, a) {
				s.axes = append(s.axes, a)
			}
			switch {
			case !s.wayFrom(n, a).toCost:
			case c.Joins.Cover(a):
				s.Joined = s.Joined.With(a)
			default:
				s.Forked = s.Forked.With(a)
			}
		}
	}
	return s
}

// Differs returns the axes along which each process has another gradient for param:
// that of its own shard, or its share of one that a data-parallel solver is to add up.
func (s *Sharding) Differs(param *Node) (axes Axes) {
	for _, a := range s.axes {
		if w := s.wayFrom(param, a); w.toCombine || w.toCost && s.Forked.Cover(a) && !s.Joined.Cover(a) {
			axes = axes.With(a)
		}
	}
	return axes
}

func (s *Sharding) differentiated(n *Node) bool {
	if s.symbolic {
		return n.Deriv() != nil
	}
	return n.Type() != nil && !IsMarker(n)
}

func (s *Sharding) wayFrom(n *Node, a *Axis) way {
	if w, known := s.ways[wayKey{n, a}]; known {
		return w
	}
	readers := slices.DeleteFunc(native.Readers(n), func(r *Node) bool { return !s.differentiated(r) })
	w := way{toCost: len(readers) == 0}
	for _, r := range readers {
		switch c := collectiveOf(r); {
		case c.Joins.Cover(a):
			w.toCombine = true
		case c.Forks.Cover(a):
			w.toCombine = w.toCombine || c.Scatters
		default:
			next := s.wayFrom(r, a)
			w = way{w.toCost || next.toCost, w.toCombine || next.toCombine}
		}
	}
	s.ways[wayKey{n, a}] = w
	return w
}
