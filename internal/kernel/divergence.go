package kernel

// Divergence compares, for each row, p and q: the softmaxes of Scale·Teacher and Scale·Student, where Scale is
// positive. It is KL(p ‖ q) if Beta is 0, and KL(q ‖ p) if Beta is 1. In between it is Beta·KL(p ‖ m) +
// (1 − Beta)·KL(q ‖ m), with m = Beta·p + (1 − Beta)·q. It fills those of Loss, Grad and TeacherGrad that are present.
type Divergence struct {
	Lines
	Scale, Beta            float64
	Student, Teacher, Loss Buffer
	// Grad may be Student, and TeacherGrad may be Teacher. They are for the upstream gradient
	// Factor·Norm·Upstream. Norm is one element, and Upstream one for each row or one for all. Either may be absent.
	Grad, TeacherGrad Buffer
	Norm, Upstream    Buffer
	Factor            float64
	// Labels is optional. A row whose label is Ignore has loss and gradients 0, whatever it holds.
	Labels Buffer
	Ignore int64
	// Tile says which row of Loss, Upstream and Stats each row has. Only its FirstRow and RowIDs count.
	Tile LossTile
	// Stats is optional unless there is a Stage. The whole call, which has none, fills it.
	Stats DivergenceStats
	Stage DivergenceStage
}

// DivergenceStage is a step of a [Divergence] that sees only some of each row's classes.
type DivergenceStage int

// The stages, in order.
const (
	// DivergenceShard fills Stats as if these classes were all. Under a true mixture it leaves the means 0.
	DivergenceShard DivergenceStage = iota + 1
	// DivergenceMeans is for a true mixture. From the peaks and sums of the whole rows, it finds these classes' part of the means.
	DivergenceMeans
	// DivergenceGradients reads the Stats of the whole rows.
	DivergenceGradients
)

// Mixes reports whether beta makes m a true mixture, and not one of the two softmaxes.
func Mixes(beta float64) bool { return beta != 0 && beta != 1 }

// DivergenceStats is all that the loss and the gradients need to know of the whole rows.
// Each has two numbers a row: for q, and then for p.
type DivergenceStats struct {
	Peaks Buffer // the largest logit
	Sums  Buffer // Σ exp(Scale·(logit − peak))
	// Means are KL(q ‖ m) and KL(p ‖ m). If m is one of the two, its mean is 0,
	// and the other's is that of Scale times the difference between the shifted logits.
	Means Buffer
}

// DivergenceStatsLen is the room that [DivergenceShards] takes for so many rows.
func DivergenceStatsLen(rows int) int { return 8 * rows }

// DivergenceStatsIn lays them out in that room. Its last quarter is left.
func DivergenceStatsIn(room Buffer) DivergenceStats {
	n := room.Len / 4
	return DivergenceStats{Peaks: room.Slice(0, n), Sums: room.Slice(n, n), Means: room.Slice(2*n, n)}
}

// DivergenceShards is a step in merging the statistics of rows whose classes lie in several processes.
type DivergenceShards struct {
	Scale, Beta float64
	Room        Buffer // of the statistics
	Labels      Buffer // optional, as in [Divergence]
	Ignore      int64
	// If Loss is absent, the call moves this process's sums and means from its OwnPeaks to those of the whole
	// rows, so that they can be added up. Otherwise it completes the means from those totals, and fills Loss.
	Loss Buffer
}

// OwnPeaks is the last quarter of the room.
func (c DivergenceShards) OwnPeaks() Buffer { return c.Room.From(c.Room.Len / 4 * 3) }

func (c Divergence) dataType() Type       { return c.Student.Type }
func (c DivergenceShards) dataType() Type { return c.Room.Type }
