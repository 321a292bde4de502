package kernel

import "cmp"

// Reduction says how the rows' losses are combined.
type Reduction int

// The reductions.
const (
	ReduceMean Reduction = iota
	ReduceSum
	ReduceNone
)

// LossParams are the constants of a cross-entropy.
type LossParams struct {
	Rows, Classes int
	Scale         float64
	Cap           float64 // 0 for none
	Smoothing     float64
	ZLoss         float64
	Ignore        int64
	Reduction     Reduction
	Planning
	Tile LossTile
	// The mean is over other processes' rows too; other processes hold more classes. See [Sharding].
	SharesRows, SharesClasses bool
}

// LossTile is the part of the logits that a call is given, and of their gradient.
// So are any probabilities; its other operands are whole. The zero LossTile is all of
// them. In the forward pass a tile has all the classes that this process holds.
type LossTile struct {
	Rows, Classes        int
	FirstRow, FirstClass int
	Pitch                int    // between the rows, or 0 if they are packed
	RowIDs               Buffer // optional, Int32: the rows, in place of FirstRow
}

// Row is the row of the batch that the i-th of the tile is.
func (t *LossTile) Row(i int) int {
	if t.RowIDs.Present() {
		return int(t.RowIDs.Index(i))
	}
	return t.FirstRow + i
}

// Lines are the rows of the tile.
func (p LossParams) Lines() Lines {
	return Lines{Outer: cmp.Or(p.Tile.Rows, p.Rows), Length: cmp.Or(p.Tile.Classes, p.Classes), Inner: 1, Pitch: p.Tile.Pitch, Planning: p.Planning}
}

// LossStage is a step of the forward pass, for a loss that goes tile by tile.
type LossStage int

// The stages, in order. The state must start as zeros if a row is in no tile.
const (
	LossBegin LossStage = iota + 1 // check the labels, and count them
	LossRows
	LossEnd // reduce the rows

	// These run only by themselves, between the exchanges of a sharded loss.

	LossInvert // turn the counts that LossBegin left into norms
	LossRebase // move each row's sums from its own peak to that of the whole row
	LossMerge  // turn the sums of the whole row into the planes
)

// Does reports whether the call includes a stage.
func (c CrossEntropy) Does(s LossStage) bool { return c.Only == s || c.Only == 0 && s <= LossEnd }

// Gain is the factor in the softmax of Gain·t, where t is the logit, or
// tanh(Scale·logit/Cap) under a soft cap. It is applied after the shift, so
// that its rounding error does not grow with the logits.
func (p LossParams) Gain() float64 {
	if p.Cap != 0 {
		return p.Cap
	}
	return p.Scale
}

// Plane is one number per row of a loss's state.
type Plane int

// The planes, in storage order. An ignored row holds zeros.
const (
	RowLoss Plane = iota
	RowZLoss
	RowLSE
	RowShift // the t at which Gain·t is largest
	RowSum   // Σ exp(Gain·(t − shift))
	RowMiss  // 1 − p[label], summed from the other classes so that it does not cancel
	RowMass  // total weight of the smoothed or given target distribution
	planes
)

// Under SharesClasses the planes hold these until LossMerge. Here t has the sign of
// Gain, and sums are about the peak, or about 0 if that is infinite.
const (
	ShardMass    = RowLoss  // Σq
	WholePeak    = RowLSE   // starts as ShardPeak
	ShardPeak    = RowShift // the largest t
	ShardOthers  = RowSum   // Σ exp(|Gain|·(t − peak)), without the label
	ShardOwn     = RowMiss  // the label's t, or 0 if it lies elsewhere; under probabilities, Σq
	ShardTargetZ = RowMass  // Σ q·|Gain|·(t − peak)
)

// Total is one number of a loss's state, stored after the planes.
type Total int

// The totals, in storage order.
const (
	TotalLoss Total = iota
	TotalZLoss
	LossNorm     // what the reduction multiplies each row's cross-entropy by
	ZLossNorm    // likewise for its z-loss
	SmoothedMass // RowMass under class labels, if SharesClasses
	totals
)

// StateLen is the length of the buffer that the forward pass fills.
func (p LossParams) StateLen() int { return p.TotalAt(totals) }

// PlaneAt is the offset of a plane in the state.
func (p LossParams) PlaneAt(plane Plane) int { return int(plane) * p.Rows }

// TotalAt is the offset of a total in the state.
func (p LossParams) TotalAt(total Total) int { return p.PlaneAt(planes) + int(total) }

// LossInputs are what both passes of a cross-entropy read.
type LossInputs struct {
	Logits  Buffer
	Labels  Buffer // class indices, or probabilities of the logits' shape, in their type or that of State
	Weights Buffer // optional, one per class
	LSE     Buffer // optional, one per row
}

// CrossEntropy fills State. If DX is present it also receives the gradient for
// the given Upstream, while each row is still in cache. DX may be Logits.
type CrossEntropy struct {
	LossParams
	LossInputs
	State    Buffer
	Upstream float64
	DX       Buffer
	Only     LossStage // or 0 for all
}

// CountKept sets kept to the number of rows that c does not ignore. It overwrites the state.
func CountKept(c CrossEntropy, kept Buffer) Call {
	c.SharesRows = true // so that the counts are left as they are
	return Sequence{c.stage(LossBegin), Copy{Src: c.State.Slice(c.TotalAt(ZLossNorm), 1), Dst: kept}}
}

// CrossEntropyGrad is the backward pass of CrossEntropy. Upstream has one
// element per row under ReduceNone, otherwise one. DX may be Logits.
type CrossEntropyGrad struct {
	LossParams
	LossInputs
	State, Upstream, DX Buffer
}

func (c CrossEntropy) dataType() Type     { return c.Logits.Type }
func (c CrossEntropyGrad) dataType() Type { return c.Logits.Type }
