package native

import (
	"strings"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Product gives the sizes of n, if it is any of Gorgonia's products of vectors and matrices.
func Product(n *Node) (p kernel.MatMul, ok bool) {
	if Kind(n) != "linAlgBinOp" {
		return p, false
	}
	operands := Children(n)
	shape, a, b := operands[0].Shape(), kernel.Product(operands[0].Shape()), kernel.Product(operands[1].Shape())
	p = kernel.MatMul{Batch: 1, M: 1, N: 1, K: 1, TransA: Bool(n, "transA"), TransB: Bool(n, "transB")}
	switch name := n.Op().String(); {
	case strings.Contains(name, "⋅"):
		p.K = a
	case strings.Contains(name, "⊗"):
		p.M, p.N = a, b
	case len(shape) >= 2:
		rows := len(shape) - 2
		p.Batch, p.M, p.K = kernel.Product(shape[:rows]), shape[rows], shape[rows+1]
		if p.TransA {
			p.M, p.K = p.K, p.M
		}
		p.N = b / max(p.Batch*p.K, 1)
	}
	return p, a > 0 && p.Batch*p.M*p.K == a && p.Batch*p.K*p.N == b && p.Batch*p.M*p.N == kernel.Product(n.Shape())
}
