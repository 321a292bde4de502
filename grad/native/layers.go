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

// SegmentMatMul is the reference for ops.SegmentMatMul, from slices and products.
// weights is [n, in, out], and run i has lengths[i] rows and matrix indices[i]. Gorgonia
// drops the axis of a slice of one, so n, in and out must be 2 or more, and no length 1.
func SegmentMatMul(x, weights *Node, lengths, indices []int) (y *Node, err error) {
	defer caught("SegmentMatMul", &err)
	var runs gorgonia.Nodes
	start := 0
	for i, length := range lengths {
		if length > 0 {
			rows, matrix := must(gorgonia.Slice(x, gorgonia.S(start, start+length))), must(gorgonia.Slice(weights, gorgonia.S(indices[i])))
			runs, start = append(runs, must(gorgonia.Mul(rows, matrix))), start+length
		}
	}
	if len(runs) == 1 {
		return runs[0], nil
	}
	return gorgonia.Concat(0, runs...)
}
