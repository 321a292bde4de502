package native

import (
	"cmp"
	"reflect"
	"slices"

	"github.com/chewxy/hm"
	"gorgonia.org/gorgonia"
)

// Gorgonia knows a node by a hash of 32 bits. It merges a new node with an old one of the same
// hash, op and shape without comparing their children, and its tape machine compares nothing else.

// member is an unexported field of a node or a graph.
func member[T any, Owner Node | gorgonia.ExprGraph](owner *Owner, name string) *T {
	f := reflect.ValueOf(owner).Elem().FieldByName(name)
	return reflect.NewAt(f.Type(), f.Addr().UnsafePointer()).Interface().(*T)
}

// byHash has nil for a hash that several nodes have had.
func byHash(g *gorgonia.ExprGraph) map[uint32]*Node { return *member[map[uint32]*Node](g, "byHash") }

func setHash(n *Node, hash uint32) {
	*member[uint32](n, "hash"), *member[bool](n, "hashed") = hash, true
}

// freeHash is the first hash, from the given one on, that g has not seen.
func freeHash(g *gorgonia.ExprGraph, hash uint32) uint32 {
	for nodes := byHash(g); ; hash++ {
		if _, taken := nodes[hash]; !taken {
			return hash
		}
	}
}

// HashHolder reports whether g already has the hash that a node would get, and the one node that has it, if any.
func HashHolder(g *gorgonia.ExprGraph, op gorgonia.Op, t hm.Type, shape []int, children gorgonia.Nodes) (holder *Node, taken bool) {
	n := new(Node)
	for _, set := range []gorgonia.NodeConsOpt{gorgonia.WithShape(shape...), gorgonia.WithType(t), gorgonia.WithOp(op), gorgonia.WithChildren(children)} {
		set(n)
	}
	holder, taken = byHash(g)[n.Hashcode()]
	return holder, taken
}

// Collisions lists pairs of nodes of g, or of the graph that it is part of, that have one hash.
func Collisions(g *gorgonia.ExprGraph) (pairs [][2]*Node) {
	for hash, nodes := range *member[map[uint32]gorgonia.Nodes](g, "evac") {
		for i := 1; i < len(nodes); i++ {
			if nodes[i].Hashcode() == hash {
				pairs = append(pairs, [2]*Node{nodes[0], nodes[i]})
			}
		}
	}
	slices.SortFunc(pairs, func(a, b [2]*Node) int { return cmp.Compare(a[1].ID(), b[1].ID()) })
	return pairs
}

// SeparateHashes gives the later node of each collision a hash of its own.
func SeparateHashes(g *gorgonia.ExprGraph) {
	for _, pair := range Collisions(g) {
		hash := freeHash(g, pair[1].Hashcode())
		setHash(pair[1], hash)
		byHash(g)[hash] = pair[1]
	}
}
