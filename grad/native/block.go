package native

import (
	"fmt"
	"math"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// Attention is the reference for ops.Attention with as many key heads as query heads. mask is as for [ScaledSoftMax].
func Attention(q, k, v *Node, scale float64, mask *Node) (y *Node, err error) {
	defer caught("Attention", &err)
	scores := must(gorgonia.BatchedMatMul(q, k, false, true))
	return gorgonia.BatchedMatMul(must(ScaledSoftMax(scores, scale, mask)), v)
}

func rowMean(m *Node) *Node { return scaled(rowSum(m), 1/float64(m.Shape()[1])) }

// normalised divides by a root, because the gradient of InverseSqrt is wrong.
func normalised(m, gain *Node, epsilon float64) *Node {
	root := must(gorgonia.Sqrt(add(rowMean(must(gorgonia.Square(m))), number(m, epsilon))))
	return mul(div(m, across(root, m)), down(gain, m))
}

// RMSNorm is the reference for ops.RMSNorm.
func RMSNorm(x, gain *Node, epsilon float64) (y *Node, err error) {
	defer caught("RMSNorm", &err)
	r := asRows(x, -1)
	return r.restore(normalised(r.Node, gain, epsilon)), nil
}

// LayerNorm is the reference for ops.LayerNorm with a bias.
func LayerNorm(x, gain, bias *Node, epsilon float64) (y *Node, err error) {
	defer caught("LayerNorm", &err)
	r := asRows(x, -1)
	return r.restore(add(normalised(sub(r.Node, across(rowMean(r.Node), r.Node)), gain, epsilon), down(bias, r.Node))), nil
}

// GELU is the reference for ops.GELU where |x| < 5. Gorgonia has no error function, so this sums a series.
func GELU(x *Node) (y *Node, err error) {
	defer caught("GELU", &err)
	square := must(gorgonia.Square(x))
	series := add(scaled(square, 0), number(x, 1))
	for n := 121; n > 1; n -= 2 {
		series = add(scaled(mul(series, square), 1/float64(n)), number(x, 1))
	}
	density := scaled(must(gorgonia.Exp(scaled(square, -0.5))), 1/math.Sqrt(2*math.Pi))
	return add(scaled(x, 0.5), mul(mul(square, series), density)), nil
}

// SwiGLU is the reference for ops.SwiGLU.
func SwiGLU(gate, up *Node) (y *Node, err error) {
	defer caught("SwiGLU", &err)
	return mul(mul(gate, must(gorgonia.Sigmoid(gate))), up), nil
}

// Rotary is the reference for ops.Rotary of float64. Each row is multiplied by its own matrix.
func Rotary(x *Node, base float64, first int) (y *Node, err error) {
	defer caught("Rotary", &err)
	r := asRows(x, -1)
	count, dim, positions := r.Shape()[0], r.Shape()[1], r.shape[len(r.shape)-2]
	turns := make([]float64, count*dim*dim)
	for i := range count * dim / 2 {
		row, j := i/(dim/2), i%(dim/2)
		sine, cosine := math.Sincos(float64(first+row%positions) / math.Pow(base, float64(2*j)/float64(dim)))
		at := turns[row*dim*dim+j*(dim+1):]
		at[0], at[dim/2], at[dim/2*dim], at[dim/2*(dim+1)] = cosine, sine, -sine, cosine
	}
	matrices := gorgonia.NodeFromAny(x.Graph(), tensor.New(tensor.WithShape(count, dim, dim), tensor.WithBacking(turns)),
		gorgonia.WithName(fmt.Sprint("rotations ", base, first, r.shape)))
	products := mul(matrices, reshape(across(reshape(x, count*dim), reshape(matrices, count*dim, dim)), count, dim, dim))
	return reshape(rowSum(asRows(products, 1).Node), r.shape...), nil
}

// SplitHeads is the reference for ops.SplitHeads.
func SplitHeads(x *Node, heads int) (y *Node, err error) {
	defer caught("SplitHeads", &err)
	s := x.Shape()
	return gorgonia.Transpose(reshape(x, s[0], s[1], heads, s[2]/heads), 0, 2, 1, 3)
}

// MergeHeads is the reference for ops.MergeHeads.
func MergeHeads(x *Node) (y *Node, err error) {
	defer caught("MergeHeads", &err)
	s := x.Shape()
	return reshape(must(gorgonia.Transpose(x, 0, 2, 1, 3)), s[0], s[2], s[1]*s[3]), nil
}
