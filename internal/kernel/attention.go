package kernel

import "cmp"

// MaxHeadSize bounds AttentionArgs.Dim.
const MaxHeadSize = 256

// HeadStrides counts the elements from one entry of the batch, one head and one position to
// the next. A head's own elements are always adjacent. The zero HeadStrides is packed.
type HeadStrides struct{ Batch, Head, Position int }

// AttentionArgs is what both passes of attention read. Q is Batch × Heads × Queries × Dim,
// and K and V are Batch × KeyHeads × Keys × Dim. The masks lie over Batch·Heads·Queries rows of Keys scores.
type AttentionArgs struct {
	Batch, Heads, KeyHeads, Queries, Keys, Dim int
	Scale                                      float64
	Masks                                      Masks
	Q, K, V                                    Buffer
	QStrides, KStrides, VStrides               HeadStrides
}

// Attention sets Out to softmax(Scale·Q·Kᵀ)·V. Saved receives two numbers for each
// query, in the type that Q is computed in, which only this back end's AttentionGrad can read.
type Attention struct {
	AttentionArgs
	Out, Saved Buffer
	OutStrides HeadStrides
}

// AttentionGrad is the backward pass of Attention. It computes the gradients that are present.
// They may interleave in one buffer: nothing is written between a tensor's elements.
type AttentionGrad struct {
	Attention
	DOut, DQ, DK, DV                             Buffer
	DOutStrides, DQStrides, DKStrides, DVStrides HeadStrides
}

func (c AttentionArgs) dataType() Type { return c.Q.Type }

// HeadTensor is an operand of attention with its shape, and with strides even if it is packed.
type HeadTensor struct {
	Buffer
	HeadStrides
	Batches, Heads, Length, Dim int
}

// OfQueries describes a tensor of the shape of Q.
func (c *AttentionArgs) OfQueries(b Buffer, s HeadStrides) HeadTensor {
	return c.tensor(b, s, c.Heads, c.Queries)
}

// OfKeys describes a tensor of the shape of K.
func (c *AttentionArgs) OfKeys(b Buffer, s HeadStrides) HeadTensor {
	return c.tensor(b, s, c.KeyHeads, c.Keys)
}

func (c *AttentionArgs) tensor(b Buffer, s HeadStrides, heads, length int) HeadTensor {
	packed := HeadStrides{Batch: heads * length * c.Dim, Head: length * c.Dim, Position: c.Dim}
	return HeadTensor{Buffer: b, HeadStrides: cmp.Or(s, packed), Batches: c.Batch, Heads: heads, Length: length, Dim: c.Dim}
}

// Offset is where a position of a head begins. Heads are counted through the batch.
func (t HeadTensor) Offset(head, position int) int {
	return head/t.Heads*t.Batch + head%t.Heads*t.Head + position*t.Position
}

// Layout gives t's four axes.
func (t HeadTensor) Layout() Layout {
	return Layout{Shape: []int{t.Batches, t.Heads, t.Length, t.Dim}, Strides: []int{t.Batch, t.Head, t.Position, 1}}
}

// HeadOperand is one of the tensors of a call, with the way to put another in its place.
type HeadOperand struct {
	HeadTensor
	Written bool
	buffer  *Buffer
	strides *HeadStrides
}

// Replace changes the call that o is from.
func (o HeadOperand) Replace(b Buffer, s HeadStrides) { *o.buffer, *o.strides = b, s }

// Operands lists the tensors of heads that are present. Without DOut, c stands for the forward pass.
func (c *AttentionGrad) Operands() (list []HeadOperand) {
	add := func(describe func(Buffer, HeadStrides) HeadTensor, b *Buffer, s *HeadStrides, written bool) {
		if b.Present() {
			list = append(list, HeadOperand{describe(*b, *s), written, b, s})
		}
	}
	add(c.OfQueries, &c.Q, &c.QStrides, false)
	add(c.OfKeys, &c.K, &c.KStrides, false)
	add(c.OfKeys, &c.V, &c.VStrides, false)
	add(c.OfQueries, &c.Out, &c.OutStrides, !c.DOut.Present())
	add(c.OfQueries, &c.DOut, &c.DOutStrides, false)
	add(c.OfQueries, &c.DQ, &c.DQStrides, true)
	add(c.OfKeys, &c.DK, &c.DKStrides, true)
	add(c.OfKeys, &c.DV, &c.DVStrides, true)
	return list
}
