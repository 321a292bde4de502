package linearloss

import "github.com/fusegrad/fusegrad/internal/kernel"

// CrossEntropy is the [Objective] of one head against the labels. The forward pass fills those of its buffers that are present.
type CrossEntropy struct {
	Kept           kernel.Buffer // one element: the number of rows that are not ignored
	Class, Entropy kernel.Buffer // as in kernel.Predictions
}

func (c CrossEntropy) begin(r *run) {
	r.do(r.Sharding.BeginLoss(r.rowsCall()))
	r.clear(c.Class, r.kept < r.Rows)
	r.clear(c.Entropy, r.kept < r.Rows)
	if c.Kept.Present() {
		r.do(kernel.Fill{Dst: c.Kept, Value: float64(r.kept)})
	}
}

func (c CrossEntropy) end(r *run) {
	r.do(r.Sharding.EndLoss(r.rowsCall()))
	if others := r.Sharding.OtherRows; others != nil && c.Kept.Present() {
		r.do(others.Sum(c.Kept))
		r.do(others.Sum(r.State.Slice(r.TotalAt(kernel.TotalZLoss), 1)))
	}
}

func (c CrossEntropy) evaluate(r *run, t kernel.LossTile, logits [maxHeads]kernel.Buffer) {
	loss := r.rowsCall()
	loss.Tile, loss.Logits, loss.DX = t, logits[0], r.gradientIn(logits, 0)
	loss.Tile.FirstClass += r.Tile.FirstClass
	if r.Labels.Type.IsFloat() {
		loss.Labels = rowsOf(r.Labels, t.Classes, t.FirstRow, t.Rows)
	}
	if !r.loss {
		r.do(kernel.CrossEntropyGrad{LossParams: loss.LossParams, LossInputs: loss.LossInputs, State: r.State, Upstream: r.upstream, DX: loss.DX})
		return
	}
	if c.Class.Present() {
		r.do(kernel.Predictions{LossParams: loss.LossParams, LossInputs: loss.LossInputs, Class: c.Class, Entropy: c.Entropy})
	}
	r.do(loss)
}
