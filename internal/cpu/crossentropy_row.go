package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// The areas of scratch memory that a row may use, besides the first for its logits or exponentials.
const (
	cappedArea = iota + 1
	targetsArea
	gradientArea
	shrunkArea
)

// lossRow is one kept row of a cross-entropy.
type lossRow[T simd.Float] struct {
	*loss[T]
	g      *group[T]
	t      operand // the logits, or their tanh under a soft cap
	dx     operand
	exps   operand // left by the forward pass, if the backward pass can use them
	nextDX prefetch
	row    int // of the batch
	label  int // within the tile, or −1
	h      float64
	// q[c] is spread·targets[c], or spread alone if there are no targets.
	spread  float64
	targets operand
}

// openRow prepares g's row. An ignored one only has its gradient cleared.
func (l *loss[T]) openRow(g *group[T], dx kernel.Buffer) (r lossRow[T], kept bool) {
	r = lossRow[T]{loss: l, g: g, t: g.of(l.Logits), row: l.Tile.Row(g.first), label: -1, spread: l.Smoothing / float64(l.Classes)}
	if dx.Present() {
		r.dx = g.of(dx)
		if dx.Host != l.Logits.Host {
			r.nextDX = g.unlessStreaming(g.prefetchNext(dx))
		}
	}
	if l.ignores(r.row) {
		if dx.Present() {
			clear(kernel.Elements[byte](r.dx.buffer().Slice(0, g.length)))
		}
		return r, false
	}
	if l.Cap != 0 {
		capped := g.scratchOperand(cappedArea)
		g.apply(&pass[T]{kernel: &g.Tanh, x: r.t, out: capped, k: tanhGain * l.Scale / l.Cap})
		r.t = capped
	} else if !l.LSE.Present() {
		r.t = g.loadResident(0, r.t)
	}
	if !l.indexed() {
		r.targets, r.spread = l.probabilities(g), 1
		return r, true
	}
	label := int(l.Labels.Index(r.row))
	r.h = (1 - l.Smoothing) * l.weight(label)
	if label >= l.Tile.FirstClass && label < l.Tile.FirstClass+g.length {
		r.label = label - l.Tile.FirstClass
	}
	if l.Smoothing != 0 && l.Weights.Present() {
		r.targets = operandOf(kernel.Elements[T](l.Weights.Slice(l.Tile.FirstClass, g.length)))
	}
	return r, true
}

// probabilities returns the row's targets, smoothed and weighted.
func (l *loss[T]) probabilities(g *group[T]) operand {
	q := g.of(l.Labels)
	if l.Smoothing != 0 {
		smoothed := g.scratchOperand(targetsArea)
		g.apply(&pass[T]{
			kernel: &g.Affine, x: q, out: smoothed, a: g.zeros[:],
			b: g.constant(&g.b, 1-l.Smoothing), c: g.constant(&g.c, l.Smoothing/float64(l.Classes)),
		})
		q = smoothed
	}
	if l.Weights.Present() {
		scaled := g.scratchOperand(targetsArea)
		g.apply(&pass[T]{kernel: &g.Product, x: q, y: operandOf(kernel.Elements[T](l.Weights.Slice(l.Tile.FirstClass, g.length))), out: scaled, a: g.zeros[:], k: 1})
		q = scaled
	}
	return q
}

// plain reports whether the gradient takes one pass.
func (r *lossRow[T]) plain() bool { return !r.targets.present() && r.Cap == 0 }

func (r *lossRow[T]) saved(p kernel.Plane) *T { return r.at(p, r.row) }

// rowSums are what the forward pass sums, about the row's shift.
type rowSums struct {
	own                   float64 // the label's t
	others, mass, targetZ float64
}

func (r *lossRow[T]) forward() {
	g, gain := r.g, r.gain
	var m []T
	var s rowSums
	switch {
	case r.LSE.Present():
		m = kernel.Elements[T](r.LSE)[r.row:]
	case g.online:
		m, s.others = r.sumOthersOnline()
	default:
		m = g.shift(r.t, gain, g.prefetchFirstRead(r.Logits))
	}
	peak := m[0]
	if r.SharesClasses && peak == T(lowest(gain)) {
		m = g.zeros[:]
	}

	// All that reads t comes before the exponentials, which may overwrite it.
	if r.label >= 0 {
		s.own = r.t.buffer().Float(r.label)
	}
	if r.targets.present() {
		s.mass = r.spread * g.sum(&pass[T]{kernel: &g.Sum, x: r.targets, a: g.zeros[:]})[0]
		sums, unit := g.sumBelowPeaks(&pass[T]{kernel: &g.WeightedSum, x: r.t, y: r.targets, a: m})
		s.targetZ = r.spread * gain * sums[0] * unit
	} else if r.spread != 0 {
		s.mass = r.Smoothing * (float64(g.length) / float64(r.Classes))
		sums, unit := g.sumBelowPeaks(&pass[T]{kernel: &g.Sum, x: r.t, a: m})
		s.targetZ = r.spread * gain * sums[0] * unit
	}
	if !r.LSE.Present() && !g.online {
		s.others = r.sumOthers(m)
	}
	if r.SharesClasses {
		r.saveShard(peak, s)
	} else {
		r.save(peak, s)
	}
}

// save fills the planes from the sums of a whole row.
func (r *lossRow[T]) save(shift T, s rowSums) {
	var halfZ, own float64
	if r.indexed() {
		halfZ = r.gain * halfGap(s.own, float64(shift))
		own = math.Exp(2 * halfZ)
	}
	r.saveRow(r.row, shift, r.h, halfZ, own, s)
}

// sumOthers sums the exponentials of every class but the label.
func (r *lossRow[T]) sumOthers(m []T) float64 {
	g := r.g
	p := pass[T]{kernel: &g.ExpSum, x: r.t, a: m, k: r.gain * math.Log2E, next: g.prefetchNext(r.Logits)}
	if r.dx.present() && (r.plain() || r.Cap == 0 && !r.indexed()) {
		r.exps = g.intermediate(r.t, r.dx)
		if r.exps.present() {
			p.kernel, p.out = &g.ExpStore, r.exps
		}
	}
	before := g.sumOver(&p, 0, r.label)[0]
	return before + g.sumOver(&p, r.label+1, g.length)[0]
}

// sumOthersOnline finds the shift and sumOthers together.
func (r *lossRow[T]) sumOthersOnline() (m []T, others float64) {
	g := r.g
	s := onlineSum{scale: r.gain, shift: lowest(r.gain)}
	g.onlineRow(&s, r.t, 0, r.label, g.prefetchAhead(r.Logits))
	g.onlineRow(&s, r.t, r.label+1, g.length, g.prefetchAhead(r.Logits))
	if r.label >= 0 {
		s.merge(r.t.buffer().Float(r.label), 0)
	}
	if math.IsInf(s.shift, 0) && !r.SharesClasses {
		s.sum = math.NaN()
	}
	return g.constant(&g.a, s.shift), s.sum
}

func (r *lossRow[T]) backward(upstream float64) {
	g, gain := r.g, r.gain
	m, sum := g.constant(&g.a, float64(*r.saved(kernel.RowShift))), float64(*r.saved(kernel.RowSum))
	perLoss, perP := r.factors(r.row, upstream)

	var atLabel float64
	if r.label >= 0 {
		p := math.Exp(gain*(r.t.buffer().Float(r.label)-float64(m[0]))) / sum
		atLabel = perP*p - perLoss*r.h*float64(*r.saved(kernel.RowMiss))
	}
	uniform := -perLoss * r.spread
	if r.targets.present() {
		uniform = 0
	}

	p := pass[T]{
		kernel: &g.ExpAffine, x: r.t, out: r.dx, a: m, k: gain * math.Log2E, next: g.prefetchNext(r.Logits),
		b: g.constant(&g.b, (perP+perLoss*r.h)/sum), c: g.constant(&g.c, uniform),
	}
	if r.exps.present() && !r.indexed() {
		g.applyLast(&pass[T]{kernel: &g.Combine, x: r.exps, y: r.targets, out: r.dx, a: p.b, b: g.constant(&g.a, -perLoss), c: p.c, next: g.prefetchNext(r.Labels)})
		return
	}
	if r.exps.present() {
		p.kernel, p.x, p.a, p.next = &g.Affine, r.exps, g.zeros[:], r.nextDX
	}
	if r.plain() {
		g.applyLast(&p)
	} else {
		if r.dx.isStaged() { // so that the gradient is rounded once
			p.out = g.scratchOperand(gradientArea)
		}
		g.apply(&p)
	}
	dz := p.out
	if r.label >= 0 {
		dz.buffer().SetFloat(r.label, atLabel+uniform)
	}
	if r.targets.present() {
		axpby := pass[T]{kernel: &g.Axpby, x: dz, y: r.targets, out: r.dx, a: g.constant(&g.a, 1), b: g.constant(&g.b, -perLoss*r.spread)}
		if r.Cap != 0 {
			axpby.out = dz
		}
		g.apply(&axpby)
	}
	if r.Cap != 0 {
		g.apply(&pass[T]{kernel: &g.TanhGrad, x: dz, y: r.t, out: r.dx})
	}
}
