package program

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// sumAllProducts makes one call of the products in a tree of additions, where the back end takes it.
// Unlike [JoinProducts], it leaves their factors where they lie.
func sumAllProducts(p Program, fuser kernel.Fuser) Program {
	return sumProducts(p, fuser, func(product) bool { return true })
}

// sumShallowProducts is sumAllProducts for the sums that have a term of little depth, as a low-rank adapter gives.
// By itself such a term would take the time of writing its result, and so would its addition.
func sumShallowProducts(p Program, fuser kernel.Fuser) Program {
	const deepest = 128
	return sumProducts(p, fuser, func(term product) bool { return term.K <= deepest })
}

func sumProducts(p Program, fuser kernel.Fuser, needed func(product) bool) Program {
	j := newProductJoiner(p)
	j.each(func(first product) {
		tree := j.treeOf(first, func(other product) bool {
			return other.isUniform() && !other.TransA && other.M == first.M && other.N == first.N && other.TransB == first.TransB
		})
		for _, member := range tree.products {
			j.tried[member.c] = true
		}
		if len(tree.products) > 1 && slices.ContainsFunc(tree.products, needed) {
			j.sum(tree, fuser)
		}
	})
	return j.finished()
}

// isUniform reports whether all of p's matrices are of one type.
func (p product) isUniform() bool {
	return !p.Mixed() && p.C.Type == p.A.Type && (p.bias == nil || p.Bias.Type == p.A.Type)
}

func (j *productJoiner) sum(tree sumTree, fuser kernel.Fuser) {
	group := tree.products
	j.sortByPosition(group)
	first, last := group[0], group[len(group)-1]
	result := &Value{Type: first.c.Type, Shape: tree.root.Shape}
	var d draft
	call := kernel.ProductSum{M: first.M, N: first.N, TransB: first.TransB, C: d.buffer(result)}
	var replaced []Instruction
	replacements := map[int]Program{}
	for _, member := range group {
		if member.bias != nil && call.Bias.Present() {
			return
		}
		if member.bias != nil {
			call.Bias = d.buffer(member.bias)
		}
		call.Terms = append(call.Terms, kernel.Factors{K: member.K, A: d.buffer(member.a), B: d.buffer(member.b)})
		replaced, replacements[j.writer[member.c]] = append(replaced, member.in), nil
	}
	if !fuser.Takes(call) {
		return
	}
	slices.SortStableFunc(call.Terms, func(x, y kernel.Factors) int { return y.K - x.K })
	slices.SortStableFunc(replaced, func(x, y Instruction) int { return y.Traffic() - x.Traffic() })
	replacements[j.writer[last.c]] = Program{d.instruction(call, fmt.Sprintf(" plus %d more", len(replaced)-1), replaced...)}
	j.replaceAddends(tree, group, result, replacements)
	j.splice(replacements)
}
