package program

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

const batch, seq, heads, dim = 2, 40, 2, 4

func (b *builder) splitHeads(x *Value) *Value {
	return b.view(x, 0, []int{batch, heads, seq, dim}, []int{seq * heads * dim, dim, heads * dim, 1})
}

func (b *builder) mergeHeads(x *Value) *Value {
	merged := b.view(x, 0, []int{batch, seq, heads, dim}, []int{heads * seq * dim, dim, seq * dim, 1})
	merged.Shape = []int{batch * seq, heads * dim}
	return merged
}

// attention returns the output, and a function that adds the backward pass.
func (b *builder) attention(q, k, v *Value) (out *Value, backward func(dOut *Value) []*Value) {
	like := func() *Value { return &Value{Type: b.t, Shape: q.Shape} }
	forward := func(in []kernel.Buffer, saved, out kernel.Buffer) kernel.Attention {
		args := kernel.AttentionArgs{Batch: batch, Heads: heads, KeyHeads: heads, Queries: seq, Keys: seq, Dim: dim, Scale: 1, Q: in[0], K: in[1], V: in[2]}
		return kernel.Attention{AttentionArgs: args, Saved: saved, Out: out}
	}
	out, saved := like(), &Value{Type: b.t.Compute(), Shape: []int{2 * batch * heads * seq}}
	op := testOp{"attention", func(r, w []kernel.Buffer) kernel.Call { return forward(r, w[0], w[1]) }}
	b.Program = append(b.Program, Instruction{Op: op, Reads: []*Value{q, k, v}, Writes: []*Value{saved, out}})
	return out, func(dOut *Value) []*Value {
		grads := []*Value{like(), like(), like()}
		op := testOp{"attentionGrad", func(r, w []kernel.Buffer) kernel.Call {
			return kernel.AttentionGrad{Attention: forward(r, r[3], r[4]), DOut: r[5], DQ: w[0], DK: w[1], DV: w[2]}
		}}
		b.Program = append(b.Program, Instruction{Op: op, Reads: []*Value{q, k, v, saved, out, dOut}, Writes: grads})
		return grads
	}
}

func (b *builder) merged(name string) *Value { return b.input(name, batch*seq, heads*dim) }

func TestSplittingAndMergingHeadsIsFree(t *testing.T) {
	b := newBuilder()
	out, backward := b.attention(b.splitHeads(b.merged("q")), b.splitHeads(b.merged("k")), b.splitHeads(b.merged("v")))
	result("y", b.mergeHeads(out))
	for i, grad := range backward(b.splitHeads(b.merged("dy"))) {
		result("d"+"qkv"[i:i+1], b.mergeHeads(grad))
	}
	strided := UseStrides(b.Program)
	requireText(t, strided,
		"%0 float32[320], y float32[80 8] = attention(q, k, v)",
		"dq float32[80 8], dk float32[80 8], dv float32[80 8] = attentionGrad(q, k, v, %0, y, dy)")
	require.Equal(t, run(t, b.Program), run(t, strided))
}

func TestACopyStaysWhereAKernelCannotDoWithoutIt(t *testing.T) {
	b := newBuilder()
	shape := []int{batch, heads, seq, dim}
	transposed := b.view(b.merged("q"), 0, shape, []int{heads * seq * dim, seq * dim, 1, seq})
	repeated := b.view(b.merged("k"), 0, shape, []int{seq * dim, 0, dim, 1})
	partOfMuch := b.view(b.unary(kernel.Neg, b.input("v", 4*batch*heads*seq*dim)), 0, shape, kernel.PackedStrides(shape))
	out, _ := b.attention(transposed, repeated, partOfMuch)
	result("y", b.mergeHeads(out))
	result("sum", b.sum(b.unary(kernel.Neg, out)))
	require.Equal(t, b.String(), UseStrides(b.Program).String())
}

func TestSelfAttentionHasOneProductForEachPurpose(t *testing.T) {
	b := &builder{t: kernel.BFloat16}
	x := b.merged("x")
	var weights, projected []*Value
	for _, name := range []string{"q", "k", "v"} {
		weights = append(weights, b.master(name, heads*dim, heads*dim))
		projected = append(projected, b.splitHeads(b.multiply(x, weights[len(weights)-1], false, true)))
	}
	out, backward := b.attention(projected[0], projected[1], projected[2])
	result("y", b.cast(b.mergeHeads(out), kernel.Float32))
	grads := backward(b.splitHeads(b.merged("dy")))
	var dx *Value
	for _, i := range []int{2, 1, 0} {
		dy := b.mergeHeads(grads[i])
		term := b.multiply(dy, weights[i], false, false)
		result("d"+"qkv"[i:i+1], b.cast(b.multiply(dy, x, true, false), kernel.Float32))
		result("b"+"qkv"[i:i+1], b.cast(b.sum(dy), kernel.Float32))
		if dx != nil {
			term = b.binary(kernel.Add, dx, term)
		}
		dx = term
	}
	result("dx", b.cast(dx, kernel.Float32))
	joined := joinAndFold(b.Program)
	for op, n := range map[string]int{"product": 3, "sum": 1, "concat": 1} {
		require.Equal(t, n, count(joined, op), "%s in\n%v", op, joined)
	}
	require.Contains(t, joined.String(), "bfloat16[80 24] = attentionGrad(")
	requireClose(t, b.Program, joined, 1.0/128)
}
