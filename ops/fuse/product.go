package fuse

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/internal/value"
)

// matMul is a product, with any transposes of its factors and any bias taken in.
type matMul struct {
	kernel.MatMul
	a, b, bias *node
	path       []*node // the node, and the product itself if a bias is added to that
}

func asProduct(n *node) (m matMul, ok bool) {
	for _, pair := range eitherWay(n, "+") {
		bias := unbroadcast(pair[1])
		if !is(pair[0], "linAlgBinOp") || n.Dims() != 2 || !sameShape(pair[0], pair[1]) || !slices.Equal(bias.Shape(), []int{1, n.Shape()[1]}) {
			continue
		}
		m, ok = asProduct(pair[0])
		if ok && m.N == size(bias) {
			m.bias, m.path = bias, []*node{n, pair[0]}
			if value.SameLayout(bare(bias).Shape(), bias.Shape()) {
				m.bias = bare(bias)
			}
			return m, true
		}
	}
	m.MatMul, ok = native.Product(n)
	if !ok || !isFloat(n) {
		return m, false
	}
	m.a, m.b, m.path = operand(n, 0), operand(n, 1), []*node{n}
	if isTransposed(m.a, m.M*m.K) {
		m.a, m.TransA = operand(m.a, 0), !m.TransA
	}
	if isTransposed(m.b, m.K*m.N) {
		m.b, m.TransB = operand(m.b, 0), !m.TransB
	}
	return m, true
}

// isTransposed reports whether n exchanges just the last two axes, those of matrices of some size.
func isTransposed(n *node, size int) bool {
	if !is(n, "transposeOp") {
		return false
	}
	pattern, last := native.Ints(n, "pattern"), n.Dims()-1
	pattern[last], pattern[last-1] = pattern[last-1], pattern[last]
	return slices.IsSorted(pattern) && kernel.Product(n.Shape()[last-1:]) == size
}

func product(r *rewriter, n *node) (*node, error) {
	m, ok := asProduct(n)
	if !ok || len(m.path) > 1 && r.uses[m.path[1]] > 1 {
		return nil, nil
	}
	inputs := []*node{r.get(m.a), r.get(m.b)}
	if m.bias != nil {
		inputs = append(inputs, r.get(m.bias))
	}
	return multiply(m.MatMul, n.Shape(), inputs...)
}

// multiply applies a product to its two factors, and a bias if there is one.
func multiply(p kernel.MatMul, shape []int, inputs ...*node) (*node, error) {
	product := op.MatMul{Batch: p.Batch, M: p.M, N: p.N, K: p.K, TransA: p.TransA, TransB: p.TransB, Shape: shape}
	return adapter.ApplyAs("fuse.Product", product, inputs...)
}
