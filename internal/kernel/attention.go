package kernel

// MaxHeadSize bounds Attending.Dim.
const MaxHeadSize = 256

// Attending is what both passes of attention read. Q is Batch × Heads × Queries × Dim,
// and K and V are Batch × KeyHeads × Keys × Dim. The masks lie over Batch·Heads·Queries rows of Keys scores.
type Attending struct {
	Batch, Heads, KeyHeads, Queries, Keys, Dim int
	Scale                                      float64
	Masks                                      Masks
	Q, K, V                                    Buffer
}

// Attention sets Out to softmax(Scale·Q·Kᵀ)·V. Saved receives two numbers for each
// query, in the type that Q is computed in, which only this back end's AttentionGrad can read.
type Attention struct {
	Attending
	Out, Saved Buffer
}

// AttentionGrad is the backward pass of Attention. It computes the gradients that are present.
type AttentionGrad struct {
	Attention
	DOut, DQ, DK, DV Buffer
}

func (c Attending) dataType() Type { return c.Q.Type }
