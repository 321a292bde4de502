package native

import "gorgonia.org/gorgonia"

// Linear is the reference for nn.Linear. weight is [out, in], and bias may be nil.
func Linear(x, weight, bias *Node) (y *Node, err error) {
	defer caught("Linear", &err)
	r := asRows(x, -1)
	y = must(gorgonia.Mul(r.Node, must(gorgonia.Transpose(weight))))
	if bias != nil {
		y = add(y, down(bias, y))
	}
	return reshape(y, append(r.others(), weight.Shape()[0])...), nil
}

// Embedding is the reference for nn.Embedding. ids is a vector of int, and is not checked.
func Embedding(table, ids *Node) (y *Node, err error) {
	defer caught("Embedding", &err)
	return must(gorgonia.ByIndices(table, ids, 0)), nil
}
