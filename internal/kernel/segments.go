package kernel

import "fmt"

// Segments cuts Rows rows into runs, and gives each run one of Weights matrices.
type Segments struct {
	Rows, Weights int
	Bounds        Buffer // a length for each run, or one more offset than there are runs
	Offsets       bool
	Indices       Buffer // optional; by default run i has matrix i
	SegmentTuning
}

// SegmentTuning is the user's say in how a GPU multiplies segments.
type SegmentTuning struct {
	Generation   int // the compute capability of the kernels to use, or 0 for the newest
	ScratchLimit int
}

// Count is the number of runs.
func (s Segments) Count() int {
	if s.Offsets {
		return s.Bounds.Len - 1
	}
	return s.Bounds.Len
}

// ScheduleBytes is the least scratch memory that a back end needs for so many runs and matrices.
func ScheduleBytes(segments, weights int) int { return 4*(5*segments+weights) + 8<<10 }

// LengthError reports a run that cannot be.
func (s Segments) LengthError(segment, length int64) error {
	if s.Offsets {
		return fmt.Errorf("offsets %d and %d are %d apart; want 0 to %d", segment, segment+1, length, s.Rows)
	}
	return fmt.Errorf("segment %d has length %d; want 0 to %d", segment, length, s.Rows)
}

// CoverError reports runs that do not cover the rows.
func (s Segments) CoverError(from, to int64) error {
	return fmt.Errorf("the segments cover rows [%d, %d), and x has rows [0, %d)", from, to, s.Rows)
}

// WeightError reports a run without a matrix.
func (s Segments) WeightError(segment, index int64) error {
	return fmt.Errorf("weight index %d of segment %d is outside [0, %d)", index, segment, s.Weights)
}

// SegmentMatMul sets each run of Y, which is Rows×N, to that of X, which is
// Rows×K, times its matrix of W. Those are K×N, or N×K if TransW.
// W may be of a half type where X and Y are float32, which a back end may refuse.
type SegmentMatMul struct {
	Segments
	K, N    int
	TransW  bool
	X, W, Y Buffer
}

// SegmentWeightGrad sets each K×N matrix of DW to the sum of Aᵀ·B over its runs,
// in their order. A is Rows×K, and B is Rows×N. DW may be of any type that W may.
type SegmentWeightGrad struct {
	Segments
	K, N     int
	A, B, DW Buffer
}

// Route gives each of Tokens rows of Scores to the K of Experts columns that are
// largest; ties go to the lowest, and NaN is least. The pairs so made are sorted
// by expert, and then by token, into slots, unless Slot, Token and Load are absent. All results are Int32.
type Route struct {
	Tokens, Experts, K int
	Scores             Buffer
	// For each pair, token by token: its expert, its place in Scores, and its slot.
	Expert, Choice, Slot Buffer
	Token                Buffer // for each slot
	Load                 Buffer // the number of slots of each expert
}

func (c SegmentMatMul) dataType() Type     { return c.Y.Type }
func (c SegmentWeightGrad) dataType() Type { return c.DW.Type }
func (c Route) dataType() Type             { return c.Scores.Type }
