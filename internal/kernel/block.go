package kernel

// Norm scales each row of X, less its mean if Centred, to a mean square of 1, and then
// sets Y to that times Gain, plus any Bias. Those two are in the type that X is computed in.
type Norm struct {
	Width            int
	Centred          bool
	Epsilon          float64
	X, Gain, Bias, Y Buffer
	// Addends, if present, are first added into X, which may be either of them.
	Addends [2]Buffer
}

// Rows is the number of rows.
func (c Norm) Rows() int { return c.X.Len / c.Width }

// Rescue is a power of two by which a row is scaled, up or down, where its mean square plus
// Epsilon is below the reciprocal of that, or overflows. The row's squares then keep their digits.
func (c Norm) Rescue() float64 {
	if c.X.Type == Float64 {
		return 0x1p600
	}
	return 0x1p90
}

// NormGrad is the backward pass of Norm, whose Y and Addends it does not read. It computes the gradients that are present.
type NormGrad struct {
	Norm
	DY, DX, DGain, DBias Buffer
	// Residual, if present, is added to DX once that is rounded to its type. DX may be Residual.
	Residual Buffer
	// DXSum, if present, receives the sum of the rows of DX, in their type or the one that they are computed in.
	DXSum Buffer
}

// Activation is a formula of the elements x, y and z. At an infinite x it has its limit.
type Activation int

// The activations.
const (
	GELU       Activation = iota // x·Φ(x)
	GELUGrad                     // y·GELU′(x)
	SwiGLU                       // y·silu(x)
	SwiGLUGrad                   // y·z·silu′(x)
)

// Dropout sets Y, which may be X, to X/(1 − Rate), or to 0 where the element's draw is below Least.
// Elements 2i and 2i + 1 draw the low DrawBits of each half of SplitMix64(SplitMix64(SplitMix64(seed) + Stream) + i).
type Dropout struct {
	Rate       float64
	Stream     uint64
	Seed, X, Y Buffer // Seed is one element of an index type
}

// DrawBits is the size of a draw of Dropout, all of which a float32 holds.
const DrawBits = 24

// Least is the smallest draw that keeps an element.
func (c Dropout) Least() float64 { return float64(int(c.Rate*(1<<DrawBits) + 0.5)) }

// SplitMix64 is the x-th number of the generator SplitMix64.
func SplitMix64(x uint64) uint64 {
	x *= 0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

func (c Norm) dataType() Type    { return c.X.Type }
func (c Dropout) dataType() Type { return c.X.Type }
