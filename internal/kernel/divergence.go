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
	// Tile says which element of Loss and of Upstream each row has. Only its FirstRow and RowIDs count.
	Tile LossTile
	// Stats is optional unless there is a Stage. The whole call, which has none, fills it.
	Stats DivergenceStats
	Stage DivergenceStage
}

// DivergenceStage is a step of a [Divergence] that sees only some of each row's classes. A stage reads what those before it
// gave for the whole rows, and gives its own for these classes.
type DivergenceStage int

// The stages, in order. All but the last give one of [DivergenceStats].
const (
	DivergencePeaks DivergenceStage = iota + 1
	DivergenceSums
	DivergenceMeans
	DivergenceResults
)

// DivergenceStats is all that the loss and the gradients need to know of the whole rows.
// Each has two numbers a row: for q, and then for p.
type DivergenceStats struct {
	Peaks Buffer // the largest logit
	Sums  Buffer // Σ exp(Scale·(logit − peak))
	// Means are KL(q ‖ m) and KL(p ‖ m). If m is one of the two, its mean is 0,
	// and the other's is that of Scale times the difference between the shifted logits.
	Means Buffer
}

// DivergenceStatsLen is the room that the statistics of so many rows take.
func DivergenceStatsLen(rows int) int { return 6 * rows }

// DivergenceStatsIn lays out those of some rows in the room for all.
func DivergenceStatsIn(room Buffer, first, rows int) DivergenceStats {
	plane := func(i int) Buffer { return room.Slice(i*room.Len/3+2*first, 2*rows) }
	return DivergenceStats{Peaks: plane(0), Sums: plane(1), Means: plane(2)}
}

// At is c at some stage.
func (c Divergence) At(stage DivergenceStage) Divergence {
	c.Stage = stage
	return c
}

func (c Divergence) dataType() Type { return c.Student.Type }
