package kernel

import (
	"cmp"
	"math"
)

// MaxMaskAxes bounds Broadcast.Axes.
const MaxMaskAxes = 6

// Broadcast lays a mask over rows without expanding it.
type Broadcast struct {
	Axes           int
	Sizes, Strides [MaxMaskAxes]int // of the axes that number the rows, the fastest first
	Step           int              // along a row: 1, or 0 to repeat one element
	Start          int
}

// NewBroadcast lays a mask over a tensor of the same rank, where each size of
// the mask is 1, or at least the tensor's. It fails if there are too many separate axes.
func NewBroadcast(mask, shape []int) (b Broadcast, ok bool) {
	last, strides := len(shape)-1, PackedStrides(mask)
	b.Step = min(mask[last]-1, 1)
	for axis := last - 1; axis >= 0; axis-- {
		stride, top := strides[axis]*min(mask[axis]-1, 1), b.Axes-1
		switch {
		case shape[axis] == 1:
		case top >= 0 && stride == b.Strides[top]*b.Sizes[top]:
			b.Sizes[top] *= shape[axis]
		case b.Axes == MaxMaskAxes:
			return b, false
		default:
			b.Sizes[b.Axes], b.Strides[b.Axes] = shape[axis], stride
			b.Axes++
		}
	}
	return b, true
}

// Offset is where the mask of a row begins.
func (b *Broadcast) Offset(row int) (offset int) {
	offset = b.Start
	for axis, size := range b.Sizes[:b.Axes] {
		offset, row = offset+row%size*b.Strides[axis], row/size
	}
	return offset
}

// Mask is an optional mask over rows.
type Mask struct {
	Buffer
	Broadcast
}

// Masks say how scores become probabilities. A scaled score s becomes Cap·tanh(s/Cap), unless
// Cap is 0; then Add and Bias are added, and then some scores are hidden.
type Masks struct {
	Bounds
	Cap  float64
	Hide Mask // of any type but an index; it hides where it is above 0
	// These are of the rows' type, or the type that they are computed in; Sinks may be of any float type. A row's one
	// element of Sinks is a further score, which only adds to the denominator.
	Add, Bias, Sinks Mask
}

// Adds reports whether anything is added to the scores.
func (m *Masks) Adds() bool { return m.Add.Present() || m.Bias.Present() }

// Buffers lists all that m may read.
func (m *Masks) Buffers() []*Buffer {
	return []*Buffer{&m.Hide.Buffer, &m.Add.Buffer, &m.Bias.Buffer, &m.Sinks.Buffer, &m.Documents.Spans}
}

// MaskedSoftMax sets each row of Y to the softmax of Scale·X under the Masks.
// Hidden places, and rows with nothing above −Inf, are 0.
type MaskedSoftMax struct {
	Lines
	Masks
	Scale float64
	X, Y  Buffer
	// Peak and Sum, one number per row, serve rows that are a shard of longer ones.
	// Without Y the call writes them: the largest score over Gain, and the sum of
	// exp(score − Gain·Peak). With Y it takes them to be those of the whole rows.
	Peak, Sum Buffer
	// SinkShares must go with Sinks, and receives the probability of each row's sink.
	SinkShares Buffer
}

// Gain is the factor that Peak leaves out.
func (c MaskedSoftMax) Gain() float64 {
	if c.Adds() {
		return 1
	}
	return cmp.Or(c.Cap, math.Abs(c.Scale))
}

// Rebase multiplies each Sum by exp(Gain·(From − To)), unless From is infinite.
type Rebase struct {
	Gain          float64
	From, To, Sum Buffer
}

// MaskedSoftMaxGrad is the backward pass of MaskedSoftMax, but for the cap. It needs no mask: where
// Y is 0, DY counts for nothing and DX is 0. The Bounds only save work. DX may be DY.
type MaskedSoftMaxGrad struct {
	Lines
	Bounds
	Scale     float64
	Y, DY, DX Buffer
	// Dot is each row's Σ Y·DY, and is to DX as MaskedSoftMax.Sum is to Y.
	Dot Buffer
}

func (c MaskedSoftMax) dataType() Type     { return c.X.Type }
func (c MaskedSoftMaxGrad) dataType() Type { return c.DY.Type }
func (c Rebase) dataType() Type            { return c.Sum.Type }
