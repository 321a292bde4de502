package kernel

// Group is some processes that each hold a part of a tensor. Its calls change a
// buffer in place, to the same values in each process.
type Group interface {
	Sum(b Buffer) Call
	Max(b Buffer) Call
}

// Sharding says who holds the rest of a softmax's or a loss's operand. A group is nil if no one does.
type Sharding struct {
	SameRows  Group // hold the rest of each row
	OtherRows Group
}

// MaskedSoftMaxStats fills c.Peak and c.Sum for the whole rows.
func (s Sharding) MaskedSoftMaxStats(c MaskedSoftMax, ownPeak Buffer) Call {
	own := c
	own.Peak = ownPeak
	return Sequence{
		own, Copy{Src: ownPeak, Dst: c.Peak}, s.SameRows.Max(c.Peak),
		Rebase{Gain: c.Gain(), From: ownPeak, To: c.Peak, Sum: c.Sum}, s.SameRows.Sum(c.Sum),
	}
}

// MaskedSoftMaxGrad is c for the whole rows.
func (s Sharding) MaskedSoftMaxGrad(c MaskedSoftMaxGrad) Call {
	if s.SameRows == nil {
		return c
	}
	wide := c.DY.Type.Compute()
	return WithScratch(c.Count()*wide.Size(), func(scratch Buffer) Call {
		c.Dot = scratch.As(wide)
		own := c
		own.DX = Buffer{}
		return Sequence{own, s.SameRows.Sum(c.Dot), c}
	})
}

func (c CrossEntropy) stage(s LossStage) CrossEntropy {
	c.Only = s
	return c
}

// CrossEntropy is c for the whole batch. With SameRows, c must have no DX.
func (s Sharding) CrossEntropy(c CrossEntropy) Call {
	if s == (Sharding{}) {
		return c
	}
	return Sequence{s.BeginLoss(c), c.stage(LossRows), s.EndLoss(c)}
}

// BeginLoss is all that comes before the stage LossRows.
func (s Sharding) BeginLoss(c CrossEntropy) Call {
	if !c.SharesRows {
		return c.stage(LossBegin)
	}
	return Sequence{c.stage(LossBegin), s.OtherRows.Sum(c.State.Slice(c.TotalAt(LossNorm), 2)), c.stage(LossInvert)}
}

// EndLoss is all that comes after the stage LossRows.
func (s Sharding) EndLoss(c CrossEntropy) Call {
	var calls Sequence
	if s.SameRows != nil {
		sums := 2
		if c.Smoothing != 0 || !c.Labels.Type.IsIndex() {
			sums++
		}
		calls = Sequence{
			s.SameRows.Max(c.State.Slice(c.PlaneAt(WholePeak), c.Rows)), c.stage(LossRebase),
			s.SameRows.Sum(c.State.Slice(c.PlaneAt(ShardOthers), sums*c.Rows)), c.stage(LossMerge),
		}
	}
	calls = append(calls, c.stage(LossEnd))
	if s.OtherRows != nil {
		calls = append(calls, s.OtherRows.Sum(c.State.Slice(c.TotalAt(TotalLoss), 1)))
	}
	return calls
}

// MergeDivergenceSums follows the stage DivergenceShard. It gives every process the peaks and sums
// of the whole rows, and unless there is a true mixture, the totals for their means.
func (s Sharding) MergeDivergenceSums(c DivergenceShards) Call {
	stats := DivergenceStatsIn(c.Room)
	totals := stats.Sums
	if !Mixes(c.Beta) { // the means follow the sums
		totals = c.Room.Slice(stats.Peaks.Len, 2*totals.Len)
	}
	return Sequence{Copy{Src: stats.Peaks, Dst: c.OwnPeaks()}, s.SameRows.Max(stats.Peaks), c, s.SameRows.Sum(totals)}
}

// BeginCounted is BeginLoss for a loss without class weights, whose labels the host has checked and counted.
func (s Sharding) BeginCounted(c CrossEntropy, kept int) Call {
	counts := c.State.Slice(c.TotalAt(LossNorm), 2)
	calls := Sequence{Fill{Dst: counts, Value: float64(kept)}}
	if c.SharesRows {
		calls = append(calls, s.OtherRows.Sum(counts))
	}
	return append(calls, c.stage(LossInvert))
}
