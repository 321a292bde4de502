package fuse

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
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
		if m, ok = asProduct(pair[0]); ok && m.N == size(bias) {
			if m.bias, m.path = bias, []*node{n, pair[0]}; value.SameLayout(bare(bias).Shape(), bias.Shape()) {
				m.bias = bare(bias)
			}
			return m, true
		}
	}
	if m.MatMul, ok = native.Product(n); !ok || !isFloat(n) {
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
	return adapter.Apply(adapter.Def{
		Name: "fuse.Product", Params: fmt.Sprint(p.Batch, p.M, p.N, p.K, p.TransA, p.TransB), Dtype: inputs[0].Dtype(), Shape: shape,
		Forward: func(a adapter.Args) kernel.Call {
			c := p
			if c.A, c.B, c.C = a.In[0], a.In[1], a.Out; len(a.In) > 2 {
				c.Bias = a.In[2]
			}
			return c
		},
		Grads: []adapter.Grad{
			{Of: 0, Inputs: []int{1}, Kernel: func(a adapter.Args) kernel.Call {
				return transposedIf(p.TransA, kernel.MatMul{Batch: p.Batch, M: p.M, N: p.K, K: p.N, TransB: !p.TransB, A: a.Upstream, B: a.In[1], C: a.Grad})
			}},
			{Of: 1, Inputs: []int{0}, Kernel: func(a adapter.Args) kernel.Call {
				return transposedIf(p.TransB, kernel.MatMul{Batch: p.Batch, M: p.K, N: p.N, K: p.M, TransA: !p.TransA, A: a.In[0], B: a.Upstream, C: a.Grad})
			}},
			{Of: 2, Kernel: func(a adapter.Args) kernel.Call {
				return kernel.Reduce{Lines: kernel.Lines{Outer: 1, Length: p.M, Inner: p.N}, X: a.Upstream, Y: a.Grad}
			}},
		}[:len(inputs)],
	}, inputs...)
}

// transposedIf gives the transpose of c's result.
func transposedIf(transpose bool, c kernel.MatMul) kernel.MatMul {
	if transpose {
		c.M, c.N, c.A, c.B, c.TransA, c.TransB = c.N, c.M, c.B, c.A, !c.TransB, !c.TransA
	}
	return c
}
