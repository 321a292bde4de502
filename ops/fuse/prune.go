package fuse

import (
	"cmp"
	"maps"
	"runtime"
	"slices"
	"sync"
	"weak"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/native"
)

// retired is true for the ids of each graph's replaced nodes, and false for those that a rewrite's
// results need. Gorgonia can neither remove a node safely nor keep a note on one.
var retired = struct {
	sync.Mutex
	of map[weak.Pointer[gorgonia.ExprGraph]]map[int64]bool
}{of: map[weak.Pointer[gorgonia.ExprGraph]]map[int64]bool{}}

func retiredOf(g *gorgonia.ExprGraph) map[int64]bool {
	retired.Lock()
	defer retired.Unlock()
	key := weak.Make(g)
	if retired.of[key] == nil {
		retired.of[key] = map[int64]bool{}
		runtime.AddCleanup(g, func(key weak.Pointer[gorgonia.ExprGraph]) {
			retired.Lock()
			defer retired.Unlock()
			delete(retired.of, key)
		}, key)
	}
	return retired.of[key]
}

// ancestors are the nodes, and all that they depend on.
func ancestors(nodes gorgonia.Nodes) map[*node]bool {
	found := map[*node]bool{}
	for stack := slices.Clone(nodes); len(stack) > 0; {
		n := stack[len(stack)-1]
		stack = stack[:len(stack)-1]
		if !found[n] {
			found[n], stack = true, append(stack, native.Children(n)...)
		}
	}
	return found
}

func inOrder(set map[*node]bool) gorgonia.Nodes {
	return slices.SortedFunc(maps.Keys(set), func(a, b *node) int { return cmp.Compare(a.ID(), b.ID()) })
}

// needed is what still has to run.
func needed(g *gorgonia.ExprGraph) map[*node]bool {
	var roots, markers gorgonia.Nodes
	for _, n := range g.AllNodes() {
		switch gone, known := retiredOf(n.Graph())[n.ID()]; {
		case slices.ContainsFunc(n.DerivOf(), (*node).IsVar):
			roots = append(roots, n)
		case adapter.IsMarker(n):
			markers = append(markers, n)
		case !gone && (known || !isUnwanted(n)):
			roots = append(roots, n)
		}
	}
	set := ancestors(roots)
	for _, n := range markers {
		if set[operand(n, 0)] {
			set[n] = true
		}
	}
	return set
}

// isUnwanted reports whether n is a gradient that Gorgonia made, though it leads to none that was asked for.
func isUnwanted(n *node) bool { return native.IsGradient(n) && len(n.DerivOf()) == 0 }

// Prune returns the part of g that is still needed, for any machine to be built on: no replaced
// node, unless a node that was not rewritten reads it. Call it after gorgonia.Grad.
func Prune(g *gorgonia.ExprGraph) *gorgonia.ExprGraph {
	set := needed(g)
	roots := maps.Clone(set)
	for n := range set {
		for _, child := range native.Children(n) {
			delete(roots, child)
		}
	}
	pruned := g.ExactSubgraphRoots(inOrder(roots)...)
	// Gorgonia puts the operand of a Read among the roots, where the Lisp machine takes it for a cost.
	// That is right only if nothing else reads it.
	for i, n := range pruned.Roots() {
		readers := slices.DeleteFunc(native.Readers(n), func(reader *node) bool { return !set[reader] })
		if slices.ContainsFunc(readers, hasValue) {
			pruned.Roots()[i] = readers[slices.IndexFunc(readers, func(reader *node) bool { return !hasValue(reader) })]
		}
	}
	return pruned
}

// NewTapeMachine is gorgonia.NewTapeMachine on [Prune] of g.
func NewTapeMachine(g *gorgonia.ExprGraph, opts ...gorgonia.VMOpt) gorgonia.VM {
	vm, err := machine.NewTape(Prune(g), opts...)
	if err != nil {
		return machine.Failed{Op: "fuse.NewTapeMachine", Err: err}
	}
	return vm
}
