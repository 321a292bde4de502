package kernel

import "math"

// AdamW advances the moments M and V by the gradient G·GradScale, and then sets
//
//	W = Decay·W − StepSize·M / (√V·RootScale + Epsilon)
//
// where a quotient of 0 by 0 is 0. A gradient's square may lie beyond its type, so
// a second moment outside [AdamW.Range] is kept in V as the negative of its root.
type AdamW struct {
	Beta1, Beta2, GradScale             float64
	Decay, StepSize, RootScale, Epsilon float64
	W, G, M, V                          Buffer
}

// Range is the second moments that V holds as they are. One that underflows is among them, unless
// Epsilon is too small to hide the digits that it loses.
func (c AdamW) Range() (least, most float64) {
	least, most = c.V.Type.normalRange()
	if c.Epsilon >= math.Sqrt(least)*c.RootScale {
		least = 0
	}
	return least, most / 2
}

// Gains are what the moments take of G and of its square. If the type cannot hold
// the second, ok is false, and G must be scaled before it is squared.
func (c AdamW) Gains() (first, second float64, ok bool) {
	least, most := c.V.Type.normalRange()
	first, second = (1-c.Beta1)*c.GradScale, (1-c.Beta2)*c.GradScale*c.GradScale
	return first, second, second >= least && second <= most
}

// normalRange is the magnitudes at which arithmetic on elements of type t keeps all its digits.
func (t Type) normalRange() (least, most float64) {
	if t == Float64 {
		return 0x1p-1022, math.MaxFloat64
	}
	return 0x1p-126, math.MaxFloat32
}

// SumSquares adds the squares of all elements of X, which are of one type, to *Total. It waits for the result.
// Unless Scale is 0, each element is first multiplied by it in float64, which is slower. See [Length].
type SumSquares struct {
	X     []Buffer
	Scale float64
	Total *float64
}

// Length is the root of a sum of squares, even one that overflows or underflows. sum returns the total of
// some calls of SumSquares with that Scale. It is called a second time only if the first total is extreme,
// so processes that share the total all call it equally often.
func Length(sum func(scale float64) (float64, error)) (float64, error) {
	const (
		small  = 0x1p-60 // above this, squares that underflow in float32 are of no account
		grow   = 0x1p530 // takes a small total to at most 2^1000
		shrink = 0x1p-600
	)
	total, err := sum(0)
	if err != nil {
		return 0, err
	}
	var scale float64
	switch {
	case total < small:
		scale = grow
	case math.IsInf(total, 1):
		scale = shrink
	default:
		return math.Sqrt(total), nil
	}
	total, err = sum(scale)
	return math.Sqrt(total) / scale, err
}

func (c AdamW) dataType() Type      { return c.W.Type }
func (c SumSquares) dataType() Type { return c.X[0].Type }
