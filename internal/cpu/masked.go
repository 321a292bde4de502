package cpu

import (
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// masking is how a masked operand is read: what is hidden becomes the x at which gain·x is −Inf.
type masking struct {
	kernel.Masks
	tanhFactor float64 // of x, if there is a cap
	scale      float64 // applied in reading, after the tanh, if there is a mask to add
	gain       float64 // left for the softmax to apply
}

func maskingOf(c kernel.MaskedSoftMax) masking {
	m := masking{Masks: c.Masks, scale: c.Scale, gain: c.Scale}
	if c.Cap != 0 {
		m.tanhFactor, m.scale, m.gain = c.Scale/c.Cap, c.Cap, c.Cap
	}
	if c.Adds() {
		m.gain = 1
	} else if math.Abs(m.gain) < leastGain {
		m.gain = math.Copysign(leastGain, m.gain)
	}
	return m
}

// leastGain stands for a scale of 0, which would make NaN of the hidden places.
const leastGain = 1e-30

func (e engine[T]) maskedSoftMax(c kernel.MaskedSoftMax) {
	problem := kernel.Problem{Lines: c.Lines, Type: c.X.Type, Writes: true, Masked: true}
	forLines(e, problem, maskedSoftMaxBody[T]{c, maskingOf(c), isCausalAtMost(&c)})
}

type maskedSoftMaxBody[T simd.Float] struct {
	kernel.MaskedSoftMax
	masking masking
	plain   bool
}

// isCausalAtMost reports whether c has no more to do than a plain group can.
func isCausalAtMost(c *kernel.MaskedSoftMax) bool {
	changesScores := c.Adds() || c.Cap != 0 || c.Hide.Present() || c.HidesLeft()
	return c.Y.Present() && !changesScores && !c.Sinks.Present() && !c.Sum.Present()
}

func (c *maskedSoftMaxBody[T]) RunGroup(g *group[T]) {
	g.masking = &c.masking
	visible := g.trim(&c.Bounds, c.Y)
	if visible && c.plain && g.resident && g.isPlain(c.X.Type) && g.normalizePlain(&c.X, &c.Y, c.masking.gain) {
		return
	}
	x := g.of(c.X)
	x.access = masked
	var sums []float64
	switch {
	case !c.Y.Present():
		g.shardStats(&c.MaskedSoftMax, x, visible)
	case !visible:
		if c.Sinks.Present() {
			fill(g.perLine(c.SinkShares), 1) // nothing else has any probability
		}
	case c.Sinks.Present():
		sums = g.normalizeWithSinks(&c.MaskedSoftMax, g.loadResident(0, x))
	case c.Sum.Present():
		sums = g.normalizeShard(&c.MaskedSoftMax, x)
	default:
		sums = g.normalize(c.X, g.loadResident(0, x), c.Y, c.masking.gain)
	}
	if slices.ContainsFunc(sums, math.IsNaN) {
		g.clearHidden(x, g.of(c.Y))
	}
}

// normalizeWithSinks returns numbers that are NaN for the rows that are.
func (g *group[T]) normalizeWithSinks(c *kernel.MaskedSoftMax, x operand) []float64 {
	gain, shares := g.masking.gain, g.perLine(c.SinkShares)
	shifts, sums := g.exponentials(c.X, x, operand{}, gain, g.prefetchNext(c.X))
	for i, sum := range sums {
		norm, share := withSink(sum, gain*float64(shifts[i]), sinkOf(&c.Masks, g.first+i))
		g.b[i], shares[i], sums[i] = T(norm), T(share), norm
	}
	g.applyLast(&pass[T]{kernel: &g.ExpAffine, x: x, out: g.of(c.Y), a: shifts, b: g.b[:], c: g.zeros[:], k: gain * math.Log2E, next: g.prefetchAhead(c.X, c.Y)})
	return sums
}

// sinkOf is a row's sink, or −Inf if there is none.
func sinkOf(m *kernel.Masks, row int) float64 {
	if !m.Sinks.Present() {
		return math.Inf(-1)
	}
	return m.Sinks.Float(m.Sinks.Offset(row))
}

// withSink takes the sum of a row's exp(score − peak). It gives the factor that makes probabilities of those, and the sink's probability.
func withSink(sum, peak, sink float64) (norm, share float64) {
	switch {
	case sum == 0 && math.IsInf(sink, -1):
		return 0, 0
	case sum == 0:
		return 0, 1
	case math.IsInf(sink, -1):
		return 1 / sum, 0
	}
	ofSink := math.Exp(sink - peak)
	return 1 / (sum + ofSink), 1 / (1 + sum/ofSink)
}

func (e engine[T]) maskedSoftMaxGrad(c kernel.MaskedSoftMaxGrad) {
	forLines(e, kernel.Problem{Lines: c.Lines, Type: c.DY.Type, Writes: true, Masked: true}, maskedSoftMaxGradBody[T](c))
}

type maskedSoftMaxGradBody[T simd.Float] kernel.MaskedSoftMaxGrad

func (c *maskedSoftMaxGradBody[T]) RunGroup(g *group[T]) {
	visible := g.trim(&c.Bounds, c.DX)
	if c.Dot.Present() {
		g.shardGradient(kernel.MaskedSoftMaxGrad(*c), visible)
	} else if visible {
		g.gradient(&g.WeightedSum, &g.KeptProduct, &kernel.SoftMaxGrad{Scale: c.Scale, Y: c.Y, DY: c.DY, DX: c.DX})
	}
}

// trim shortens the group to the columns that any of its rows sees, and clears
// the rest of any out. It reports whether any are left.
func (g *group[T]) trim(b *kernel.Bounds, out kernel.Buffer) bool {
	g.skipped = 0
	if !b.Any() {
		return true
	}
	lo, hi := g.span(b)
	g.trimEnd(hi, out)
	// Rows that may share a group keep their start, so that their sums do not depend on their neighbours.
	if g.stride > chunk/2 {
		g.trimStart(lo, out)
	}
	return g.length > 0
}

// span holds all the columns that the group's rows see. lo is that of its last row.
func (g *group[T]) span(b *kernel.Bounds) (lo, hi int) {
	if !b.HidesLeft() {
		return b.Span(min(g.first%b.Queries+g.count, b.Queries)-1, g.stride)
	}
	for i := range g.count {
		var end int
		lo, end = b.Span(g.first+i, g.stride)
		hi = max(hi, end)
	}
	return lo, hi
}

// trimStart is for a group of one row.
func (g *group[T]) trimStart(lo int, out kernel.Buffer) {
	g.skipped = lo / simd.HalfStep * simd.HalfStep
	if out.Present() && g.skipped > 0 {
		clear(kernel.Elements[byte](out.Slice(g.offset, g.skipped)))
	}
	g.offset, g.length = g.offset+g.skipped, g.length-g.skipped
}

func (g *group[T]) trimEnd(hi int, out kernel.Buffer) {
	g.length = min(kernel.RoundUp(hi, simd.HalfStep), g.stride)
	if !out.Present() || g.length == g.stride {
		return
	}
	if g.count > 1 && g.isPlain(out.Type) { // one call that prefetches is quicker than one for each row
		g.clearPlain(&out)
		return
	}
	bytes, size := kernel.Elements[byte](out.From(g.offset)), out.Type.Size()
	for i := range g.count {
		clear(bytes[(i*g.stride+g.length)*size : (i+1)*g.stride*size])
	}
}

// clearHidden puts zeros back in the rows that NaN has spoiled.
func (g *group[T]) clearHidden(x, y operand) {
	for lo, step := 0, g.chunkLength(); lo < g.length; lo += step {
		hi, tile := min(lo+step, g.length), g.chunks[0][:]
		g.loadMasked(tile, x.buffer(), lo, hi)
		for i := range g.count {
			for j, v := range tile[i*g.stride:][:hi-lo] {
				if v == T(lowest(g.masking.gain)) {
					y.buffer().SetFloat(i*g.stride+lo+j, 0)
				}
			}
		}
	}
}
