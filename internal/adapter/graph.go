package adapter

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// graphState is what the ops of one graph share. Clones of the graph share it too,
// and may run at the same time, so they touch only the atomic fields.
type graphState struct {
	g           *gorgonia.ExprGraph
	warnedOfLog atomic.Bool
	// collision is two nodes that the newest tape machine takes for one.
	collision atomic.Pointer[[2]*Node]
	// unchecked says that a run may have begun whose leaves are yet to be looked at.
	unchecked atomic.Bool

	mu     sync.Mutex // for machines on separate parts of g
	size   int        // of g, when the lists were made
	ops    []*base
	leaves []boundLeaf
	reads  gorgonia.Nodes

	detached map[*Node]bool // see isDetached
}

// boundLeaf is a leaf, and the memory that it was last seen to have.
type boundLeaf struct {
	node    *Node
	storage kernel.Buffer
}

// stateOf takes the state from the newest op of g, since a graph has no place to keep it.
func stateOf(g *gorgonia.ExprGraph) *graphState {
	for _, n := range slices.Backward(g.AllNodes()) {
		if b := ours(n); b != nil && b.graph.g == g {
			return b.graph
		}
	}
	return &graphState{g: g}
}

// noteCollision is for a tape machine that is being compiled, when it is too late to separate the hashes.
func (s *graphState) noteCollision() {
	var first *[2]*Node
	if pairs := native.Collisions(s.g); len(pairs) > 0 {
		first = &pairs[0]
	}
	s.collision.Store(first)
}

func (s *graphState) list() {
	s.size, s.ops, s.leaves, s.reads = len(s.g.AllNodes()), nil, nil, nil
	afterOurs := map[*Node]bool{} // ours, and the nodes that depend on one
	for _, n := range s.g.AllNodes() {
		if n.IsVar() || native.IsConstant(n) {
			s.leaves = append(s.leaves, boundLeaf{node: n})
			continue
		}
		afterOurs[n] = slices.ContainsFunc(native.Children(n), func(child *Node) bool { return afterOurs[child] })
		if b := ours(n); b != nil && b.node == n {
			b.neverFirst.Store(afterOurs[n])
			s.ops, afterOurs[n] = append(s.ops, b), true
		} else if native.ReadTarget(n) != nil {
			s.reads = append(s.reads, n)
		}
	}
}

// begin precedes an op's work. Gorgonia does not say when a run starts, so any op that could be its first stands for that.
func (b *base) begin(home bool) error {
	s := b.graph
	if b.neverFirst.Load() && !s.unchecked.Load() {
		return nil
	}
	if pair := s.collision.Load(); pair != nil {
		return fmt.Errorf("nodes %s and %s have the same hash, so Gorgonia's tape machine takes them for one; "+
			"build the machine with fuse.NewTapeMachine or ops.NewMachine", pair[0].Name(), pair[1].Name())
	}
	s.unchecked.Store(!home)
	if !home {
		return nil
	}
	return s.protectLeaves()
}

// protectLeaves keeps a run from writing over a result of the last that the user has bound to a leaf.
func (s *graphState) protectLeaves() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.size != len(s.g.AllNodes()) {
		s.list()
	}
	for i := range s.leaves {
		leaf := &s.leaves[i]
		storage := value.Storage(leaf.node.Value())
		if storage == leaf.storage {
			continue
		}
		leaf.storage = storage
		for _, b := range s.ops {
			if err := b.giveUp(storage); err != nil {
				return err
			}
		}
		if err := s.redirectReads(*leaf); err != nil {
			return err
		}
	}
	return nil
}

// giveUp makes the op allocate anew any buffer that can become its output and that overlaps storage.
func (b *base) giveUp(storage kernel.Buffer) error {
	switch {
	case b.kept.Overlaps(storage):
		b.kept = kernel.Buffer{}
	case b.overwrites >= 0 && b.packings[b.overwrites].Overlaps(storage):
		b.packings[b.overwrites] = kernel.Buffer{}
	case value.Storage(b.node.Value()).Overlaps(storage): // TraceExec copies each result into the one before
		other, err := gorgonia.CloneValue(b.node.Value())
		if err != nil {
			return err
		}
		return gorgonia.UnsafeLet(b.node, other)
	}
	return nil
}

// redirectReads gives a Read another tensor to fill, if its own is the value of a leaf that is read afterwards.
func (s *graphState) redirectReads(leaf boundLeaf) error {
	for _, read := range s.reads {
		into := native.ReadTarget(read)
		if !value.Storage(*into).Overlaps(leaf.storage) || !readAfter(leaf.node, read) {
			continue
		}
		other, err := gorgonia.CloneValue(*into)
		if err != nil {
			return err
		}
		*into = other
	}
	return nil
}

// readAfter reports whether the memory of n is read by a node that was made, and so runs, after statement.
func readAfter(n, statement *Node) bool {
	return slices.ContainsFunc(native.Readers(n), func(r *Node) bool {
		return r.ID() > statement.ID() || mayAlias(r) && readAfter(r, statement)
	})
}
