package linearloss

import "github.com/fusegrad/fusegrad/internal/kernel"

// Divergence compares two heads, a student and then a teacher, as kernel.Divergence does. Of the
// cross-entropy's state it uses the rows' losses, the norm and the total. Labels are optional.
type Divergence struct {
	Beta float64
	// Stats has room for kernel.DivergenceStatsLen. The forward pass fills it.
	Stats kernel.Buffer
}

// Procedure is c with d as its objective.
//
// All processes must make the same exchanges, however many rows each keeps. So where the classes are
// cut, those come between traversals, and a true mixture takes a second traversal for its means.
func (d Divergence) Procedure(c Call) kernel.Call {
	at := func(stage kernel.DivergenceStage, first, last bool) kernel.Call {
		c.Objective = divergencePass{d, stage, first, last}
		return c.Procedure()
	}
	switch {
	case c.Upstream.Present() || !c.SharesClasses:
		return at(0, true, true)
	case kernel.Mixes(d.Beta):
		return kernel.Sequence{at(kernel.DivergenceShard, true, false), at(kernel.DivergenceMeans, false, true)}
	default:
		return at(kernel.DivergenceShard, true, true)
	}
}

// divergencePass is the [Objective] of one stage.
type divergencePass struct {
	Divergence
	stage       kernel.DivergenceStage
	first, last bool // of the forward pass
}

// overRows is the sharding of the mean or the sum alone.
func (r *run) overRows() kernel.Sharding { return kernel.Sharding{OtherRows: r.Sharding.OtherRows} }

func (r *run) rowLosses() kernel.Buffer { return r.State.Slice(r.PlaneAt(kernel.RowLoss), r.Rows) }

func (d divergencePass) begin(r *run) {
	r.clear(d.Stats, d.first)
	if d.last {
		r.do(r.overRows().BeginCounted(r.rowsCall(), r.kept))
	}
}

func (d divergencePass) end(r *run) {
	shards := kernel.DivergenceShards{Scale: r.Scale, Beta: d.Beta, Room: d.Stats, Labels: r.Labels, Ignore: r.Ignore}
	switch d.stage {
	case kernel.DivergenceShard:
		r.do(r.Sharding.MergeDivergenceSums(shards))
	case kernel.DivergenceMeans:
		r.do(r.Sharding.SameRows.Sum(kernel.DivergenceStatsIn(d.Stats).Means))
	}
	if !d.last {
		return
	}
	if r.SharesClasses {
		shards.Loss = r.rowLosses()
		r.do(shards)
	}
	r.do(r.overRows().EndLoss(r.rowsCall()))
}

func (d divergencePass) evaluate(r *run, t kernel.LossTile, logits [maxHeads]kernel.Buffer) {
	c := kernel.Divergence{
		Lines: kernel.Lines{Outer: t.Rows, Length: t.Classes, Inner: 1, Pitch: t.Pitch, Planning: r.Planning},
		Scale: r.Scale, Beta: d.Beta, Student: logits[0], Teacher: logits[1], Tile: t, Stats: kernel.DivergenceStatsIn(d.Stats),
		Grad: r.gradientIn(logits, 0), TeacherGrad: r.gradientIn(logits, 1), Norm: r.State.Slice(r.TotalAt(kernel.LossNorm), 1),
	}
	if r.loss {
		c.Stage, c.Factor, c.Loss = d.stage, r.Constant, r.rowLosses()
	} else {
		c.Stage, c.Factor, c.Upstream = kernel.DivergenceGradients, 1, r.upstream
	}
	r.do(c)
}
