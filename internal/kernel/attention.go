package kernel

import "cmp"

// MaxHeadSize bounds AttentionArgs.Dim and ValueDim.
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

	ValueDim   int  // the size of the heads of V and Out, or 0 for Dim
	SharedKeys bool // K and V have a batch of 1
	// Dropout, if it has a Seed, drops what it would of all the probabilities, were they held. It has no X or Y.
	Dropout Dropout
}

// ValueSize is the size of the heads of V and Out.
func (c *AttentionArgs) ValueSize() int { return cmp.Or(c.ValueDim, c.Dim) }

// KeyBatch is the size of the batch of K and V.
func (c *AttentionArgs) KeyBatch() int {
	if c.SharedKeys {
		return 1
	}
	return c.Batch
}

// Rows counts the queries of all heads.
func (c *AttentionArgs) Rows() int { return c.Batch * c.Heads * c.Queries }

// Attention sets Out to softmax(Scale·Q·Kᵀ)·V. Saved receives two numbers for each query, and a third
// if there are sinks, in the type that Q is computed in, which only this back end's AttentionGrad can read.
type Attention struct {
	AttentionArgs
	Out, Saved Buffer
	OutStrides HeadStrides
	// LSE, if present, receives the logarithm of each query's denominator. It, Out and their gradients then have the type of Saved.
	LSE Buffer
}

// AttentionGrad is the backward pass of Attention. It computes the gradients that are present.
// They may interleave in one buffer: nothing is written between a tensor's elements.
type AttentionGrad struct {
	Attention
	DOut, DQ, DK, DV                             Buffer
	DOutStrides, DQStrides, DKStrides, DVStrides HeadStrides

	DLSE          Buffer // the upstream gradient of LSE, if that is present
	DBias, DSinks Buffer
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
	return newHeadTensor(b, s, c.Batch, c.Heads, c.Queries, c.Dim)
}

// OfKeys describes a tensor of the shape of K.
func (c *AttentionArgs) OfKeys(b Buffer, s HeadStrides) HeadTensor {
	return newHeadTensor(b, s, c.KeyBatch(), c.KeyHeads, c.Keys, c.Dim)
}

// OfValues describes a tensor of the shape of V.
func (c *AttentionArgs) OfValues(b Buffer, s HeadStrides) HeadTensor {
	return newHeadTensor(b, s, c.KeyBatch(), c.KeyHeads, c.Keys, c.ValueSize())
}

// OfResults describes a tensor of the shape of Out.
func (c *AttentionArgs) OfResults(b Buffer, s HeadStrides) HeadTensor {
	return newHeadTensor(b, s, c.Batch, c.Heads, c.Queries, c.ValueSize())
}

func newHeadTensor(b Buffer, s HeadStrides, batch, heads, length, dim int) HeadTensor {
	packed := HeadStrides{Batch: heads * length * dim, Head: length * dim, Position: dim}
	return HeadTensor{Buffer: b, HeadStrides: cmp.Or(s, packed), Batches: batch, Heads: heads, Length: length, Dim: dim}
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
	add(c.OfValues, &c.V, &c.VStrides, false)
	add(c.OfResults, &c.Out, &c.OutStrides, !c.DOut.Present())
	add(c.OfResults, &c.DOut, &c.DOutStrides, false)
	add(c.OfQueries, &c.DQ, &c.DQStrides, true)
	add(c.OfKeys, &c.DK, &c.DKStrides, true)
	add(c.OfValues, &c.DV, &c.DVStrides, true)
	return list
}
