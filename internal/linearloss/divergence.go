package linearloss

import "github.com/fusegrad/fusegrad/internal/kernel"

// Divergence is the [Objective] of two heads, a student and then a teacher, as in kernel.Divergence. Of the
// cross-entropy's state it uses the rows' losses, the norm and the total. Labels are optional.
type Divergence struct {
	Beta float64
	// Stats has room for kernel.DivergenceStatsLen, where the forward pass leaves those of the kept rows.
	Stats kernel.Buffer
}

// overRows is the sharding of the mean or the sum alone.
func (r *run) overRows() kernel.Sharding { return kernel.Sharding{OtherRows: r.Sharding.OtherRows} }

func (d Divergence) begin(r *run) {
	r.clear(d.Stats, r.kept < r.Rows)
	r.do(r.overRows().BeginCounted(r.rowsCall(), r.kept))
}

func (d Divergence) end(r *run) { r.do(r.overRows().EndLoss(r.rowsCall())) }

func (d Divergence) evaluate(r *run, t kernel.LossTile, logits [maxHeads]kernel.Buffer) {
	c := kernel.Divergence{
		Lines: kernel.Lines{Outer: t.Rows, Length: t.Classes, Inner: 1, Pitch: t.Pitch, Planning: r.Planning},
		Scale: r.Scale, Beta: d.Beta, Student: logits[0], Teacher: logits[1], Tile: t,
		Grad: r.gradientIn(logits, 0), TeacherGrad: r.gradientIn(logits, 1), Norm: r.State.Slice(r.TotalAt(kernel.LossNorm), 1),
		Stats: kernel.DivergenceStatsIn(d.Stats, t.FirstRow, t.Rows),
	}
	if !r.loss {
		c.Factor, c.Upstream = 1, r.upstream
		r.do(c.At(kernel.DivergenceResults))
		return
	}
	c.Factor, c.Loss = r.Constant, r.State.Slice(r.PlaneAt(kernel.RowLoss), r.Rows)
	r.do(r.Sharding.Divergence(c))
}
