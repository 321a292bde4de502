package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// masking is how a masked operand is read: what is hidden becomes the x at which gain·x is −Inf.
type masking struct {
	kernel.Masks
	scale float64 // applied in reading, if there is a mask to add
	gain  float64 // left for the softmax to apply
}

func newMasking(c kernel.MaskedSoftMax) *masking {
	m := &masking{Masks: c.Masks, scale: c.Scale, gain: c.Scale}
	if c.Add.Present() {
		m.gain = 1
	} else if math.Abs(m.gain) < leastGain {
		m.gain = math.Copysign(leastGain, m.gain)
	}
	return m
}

// leastGain stands for a scale of 0, which would make NaN of the hidden places.
const leastGain = 1e-30

func (e engine[T]) maskedSoftMax(c kernel.MaskedSoftMax) {
	m := newMasking(c)
	e.sweep(kernel.Sweep{Lines: c.Lines, Type: c.X.Type, Writes: true, Masked: true}, func(g *group[T]) {
		if g.masking = m; !g.trim(c.Causal, c.Y) {
			return
		}
		x := g.of(c.X)
		x.staged, x.masked = true, true
		for i, sum := range g.normalize(c.X, g.hold(0, x), c.Y, m.gain) {
			if math.IsNaN(sum) {
				g.clearHidden(x, g.of(c.Y), i)
			}
		}
	})
}

func (e engine[T]) maskedSoftMaxGrad(c kernel.MaskedSoftMaxGrad) {
	e.sweep(kernel.Sweep{Lines: c.Lines, Type: c.DX.Type, Writes: true, Masked: true}, func(g *group[T]) {
		if g.resident = g.resident && c.DX.Type.IsHalf(); g.trim(c.Causal, c.DX) {
			g.gradient(&g.WeightedSum, &g.KeptProduct, kernel.SoftMaxGrad{Scale: c.Scale, Y: c.Y, DY: c.DY, DX: c.DX})
		}
	})
}

// trim shortens the group to the columns that any of its rows sees, and clears
// the rest of out. It reports whether any are left.
func (g *group[T]) trim(causal kernel.Causal, out kernel.Buffer) bool {
	if causal.Queries == 0 {
		return true
	}
	const wholeVectors = 16
	longest := min(g.first%causal.Queries+g.count, causal.Queries) - 1
	g.length = min(ceilDiv(causal.Visible(longest, g.stride), wholeVectors)*wholeVectors, g.stride)
	bytes, size := kernel.Elements[byte](g.of(out).Buffer), out.Type.Size()
	for i := range g.count {
		clear(bytes[(i*g.stride+g.length)*size : (i+1)*g.stride*size])
	}
	return g.length > 0
}

func (g *group[T]) loadMasked(dst []T, x kernel.Buffer, lo, hi int) {
	for i := range g.count {
		g.loadMaskedRow(dst[i*g.stride:][:hi-lo], x, i, lo)
	}
}

// loadMaskedRow fills dst from row i of the group, from column lo on.
func (g *group[T]) loadMaskedRow(dst []T, x kernel.Buffer, i, lo int) {
	m, row, hidden := g.masking, g.first+i, T(lowest(g.masking.gain))
	visible := min(max(m.Visible(row, g.stride)-lo, 0), len(dst))
	if fill(dst[visible:], hidden); visible == 0 {
		return
	}
	dst, src := dst[:visible], dst[:visible]
	if start := i*g.stride + lo; x.Type == typeOf[T]() {
		src = kernel.Elements[T](x)[start:][:visible]
	} else {
		g.widen(dst, x, span(start, visible))
	}
	t, numbers := &g.maskTile, g.maskNumbers[:]
	numbers[0], numbers[1], numbers[2] = T(m.scale), 1, hidden
	t.Out, t.A, t.B, t.C, t.Rows, t.Cols = dst, numbers[0:], numbers[1:], numbers[2:], 1, visible
	if m.Add.Present() {
		t.X, t.Y = src, g.readMask(&m.Add, row, lo, visible)
		g.Blend.Rows(t)
		src = dst
	}
	if m.Hide.Present() {
		t.X, t.Y = src, g.readMask(&m.Hide, row, lo, visible)
		g.Hide.Rows(t)
	} else if &src[0] != &dst[0] {
		copy(dst, src)
	}
}

// readMask returns n elements of a row's mask. Of one that is wider than T, it keeps only whether they are above 0.
func (g *group[T]) readMask(m *kernel.Mask, row, lo, n int) []T {
	start, values := m.Offset(row)+lo*m.Step, g.temporary[:n]
	read := values[:1+(n-1)*m.Step]
	switch {
	case m.Type == typeOf[T]() && m.Step == 1:
		return kernel.Elements[T](m.Buffer)[start:][:n]
	case m.Type == typeOf[T]() || sizeOf[T]() == 4 && m.Type != kernel.Float64:
		g.widen(read, m.Buffer, span(start, len(read)))
	case m.Type == kernel.Uint8:
		for j, v := range kernel.Elements[uint8](m.Buffer)[start:][:len(read)] {
			read[j] = T(v)
		}
	default:
		for j := range read {
			if read[j] = 0; m.Float(start+j) > 0 {
				read[j] = 1
			}
		}
	}
	fill(values[len(read):], read[0])
	return values
}

// clearHidden puts zeros back in a row that NaN has spoiled.
func (g *group[T]) clearHidden(x, y operand, i int) {
	for lo := 0; lo < g.length; lo += chunk {
		values := g.chunks[0][:min(chunk, g.length-lo)]
		g.loadMaskedRow(values, x.Buffer, i, lo)
		for j, v := range values {
			if v == T(lowest(g.masking.gain)) {
				y.SetFloat(i*g.stride+lo+j, 0)
			}
		}
	}
}
