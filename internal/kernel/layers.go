package kernel

import "cmp"

// MatMul sets each of Batch M×N matrices C to A·B, plus Bias (optional, N long) on
// every row. A is stored M×K, or K×M if TransA; B likewise K×N or N×K. C has
// their type, or without a bias may have the one that they are computed in.
// A mixed product, which a back end may refuse, has float32 and one half type in any of the four.
type MatMul struct {
	Batch, M, N, K int
	TransA, TransB bool
	A, B, Bias, C  Buffer
	// Accumulate adds to C, which must then have no bias and not be of a half type.
	Accumulate bool
	// The strides between stored rows, for a Batch of 1. They are 0 for a packed matrix.
	StrideA, StrideB, StrideC int
	// Epilogue, if set, runs on the product as if it were the next call. Its first input is C, which must be packed and
	// may be one of its outputs too. No other operand of the Map overlaps C, and no output overlaps A, B or Bias.
	Epilogue *Map
}

// Mixed reports whether the factors differ in type, or are wider than C.
func (c MatMul) Mixed() bool { return c.A.Type != c.B.Type || c.C.Type.Size() < c.A.Type.Size() }

// Strides fills in those of packed matrices.
func (c MatMul) Strides() (a, b, out int) {
	a, b = c.K, c.N
	if c.TransA {
		a = c.M
	}
	if c.TransB {
		b = c.K
	}
	return cmp.Or(c.StrideA, a), cmp.Or(c.StrideB, b), cmp.Or(c.StrideC, c.N)
}

// Scatter sets row IDs[i] of Table to row i of Y. The ids are valid, and none repeats.
type Scatter Gather

// Axpby sets Out to A·X + B·Y, or to A·X if Y is absent. Out may be either.
type Axpby struct {
	A, B      float64
	X, Y, Out Buffer
}

// Gather sets row i of Y to row IDs[i] of Table. Rows are Width long.
type Gather struct {
	Width         int
	Table, IDs, Y Buffer
	Valid         bool // the ids are known to be in range, so a back end need not check them
}

// GatherGrad is the backward pass of Gather. Repeated ids add up in order.
type GatherGrad struct {
	Width           int
	IDs, DY, DTable Buffer
	Accumulate      bool // add to DTable, which must not be of a half type
}

// Rescale multiplies X by Factor, and sets the one element of NonFinite, an
// Int32, to 1 if X holds NaN or an infinity. Otherwise it leaves that alone.
type Rescale struct {
	Factor       float64
	X, NonFinite Buffer
}

func (c Rescale) dataType() Type    { return c.X.Type }
func (c MatMul) dataType() Type     { return c.C.Type }
func (c Gather) dataType() Type     { return c.Y.Type }
func (c GatherGrad) dataType() Type { return c.DY.Type }
func (c Scatter) dataType() Type    { return c.Y.Type }
func (c Axpby) dataType() Type      { return c.Out.Type }
