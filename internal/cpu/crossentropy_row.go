package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// lossRow is one kept row of a cross-entropy.
type lossRow[T simd.Float] struct {
	*loss[T]
	g      *group[T]
	t      []T // the logits, or their tanh under a soft cap
	dx     []T
	exps   []T // left by the forward pass, if the backward pass can use them
	nextDX prefetch
	label  int // −1 for probability targets
	h      float64
	// q[c] is spread·targets[c], or spread alone if there are no targets.
	spread  float64
	targets []T
}

// openRow prepares g's row. An ignored one only has its gradient cleared.
func (l *loss[T]) openRow(g *group[T], dx kernel.Buffer) (r lossRow[T], kept bool) {
	if !g.split && l.Classes*sizeOf[T]() <= prefetchedLossBytes {
		g.ahead = l.Classes
	}
	r = lossRow[T]{loss: l, g: g, t: g.of(l.Logits), label: -1, spread: l.Smoothing / float64(l.Classes)}
	if dx.Present() {
		if r.dx = g.of(dx)[:l.Classes]; dx.Host != l.Logits.Host {
			r.nextDX = g.cached(g.upcoming(dx))
		}
	}
	if l.ignores(g.first) {
		clear(r.dx)
		return r, false
	}
	if l.Cap != 0 {
		capped := g.area(1, l.Classes)
		g.apply(pass[T]{kernel: &g.Tanh, x: r.t, out: capped, k: tanhGain * l.Scale / l.Cap})
		r.t = capped
	}
	if !l.indexed() {
		r.targets, r.spread = l.probabilities(g), 1
		return r, true
	}
	r.label = int(l.Labels.Index(g.first))
	r.h = (1 - l.Smoothing) * l.weight(r.label)
	if l.Smoothing != 0 {
		r.targets = l.weights
	}
	return r, true
}

// probabilities returns the row's targets, smoothed and weighted.
func (l *loss[T]) probabilities(g *group[T]) []T {
	q := g.of(l.Labels)
	if l.Smoothing != 0 {
		smoothed := g.area(2, l.Classes)
		g.apply(pass[T]{
			kernel: &g.Affine, x: q, out: smoothed, a: g.zeros[:],
			b: g.constant(&g.b, 1-l.Smoothing), c: g.constant(&g.c, l.Smoothing/float64(l.Classes)),
		})
		q = smoothed
	}
	if l.weights != nil {
		scaled := g.area(2, l.Classes)
		g.apply(pass[T]{kernel: &g.Product, x: q, y: l.weights, out: scaled, a: g.zeros[:], k: 1})
		q = scaled
	}
	return q
}

func (r *lossRow[T]) saved(p kernel.Plane) *T { return &r.state[r.PlaneAt(p)+r.g.first] }

func (r *lossRow[T]) forward() {
	g, gain := r.g, r.Gain()
	shift := r.LSE
	var m []T
	if shift.Present() {
		m = g.perLine(shift)
	} else {
		m = g.shift(r.t, gain, g.firstRead(r.Logits))
	}

	// All that reads t comes before the exponentials, which may overwrite it.
	var z, mass, targetZ float64
	if r.label >= 0 {
		z = gain * (float64(r.t[r.label]) - float64(m[0]))
	}
	if r.targets != nil {
		mass = r.spread * g.sum(pass[T]{kernel: &g.Sum, x: r.targets, a: g.zeros[:]})[0]
		targetZ = r.spread * gain * g.sum(pass[T]{kernel: &g.WeightedSum, x: r.t, y: r.targets, a: m})[0]
	} else if r.spread != 0 {
		mass = r.Smoothing
		targetZ = r.spread * gain * g.sum(pass[T]{kernel: &g.Sum, x: r.t, a: m})[0]
	}

	sum, logSum, miss := 1.0, 0.0, 0.0
	if shift.Present() {
		miss = -math.Expm1(z)
	} else {
		others, own := r.sumOthers(m), 0.0
		if r.label >= 0 {
			own = math.Exp(z)
		}
		sum = own + others
		logSum, miss = math.Log1p(own-1+others), others/sum
	}

	lse := gain*float64(m[0]) + logSum
	*r.saved(kernel.RowLoss) = T(weighted(r.h, logSum-z) + mass*logSum - targetZ)
	*r.saved(kernel.RowZLoss) = T(weighted(r.ZLoss, lse*lse))
	*r.saved(kernel.RowLSE), *r.saved(kernel.RowShift), *r.saved(kernel.RowSum) = T(lse), m[0], T(sum)
	*r.saved(kernel.RowMiss), *r.saved(kernel.RowMass) = T(miss), T(mass)
}

// sumOthers sums the exponentials of every class but the label.
func (r *lossRow[T]) sumOthers(m []T) float64 {
	g := r.g
	p := pass[T]{kernel: &g.ExpSum, x: r.t, a: m, k: r.Gain() * math.Log2E, next: g.upcoming(r.Logits)}
	if r.dx != nil && r.targets == nil && r.Cap == 0 {
		if r.exps = r.dx; &r.dx[0] != &r.t[0] {
			r.exps = g.staging(r.dx)
		}
		p.kernel, p.out = &g.ExpStore, r.exps
	}
	before := g.sumOver(p, 0, r.label)[0]
	return before + g.sumOver(p, r.label+1, r.Classes)[0]
}

func (r *lossRow[T]) backward(upstream float64) {
	g, gain := r.g, r.Gain()
	m, sum := g.constant(&g.a, float64(*r.saved(kernel.RowShift))), float64(*r.saved(kernel.RowSum))
	outer := upstream * r.Scale
	perLoss := outer * float64(*r.total(kernel.LossNorm))
	// What multiplies p, apart from the label's weight.
	perP := perLoss*float64(*r.saved(kernel.RowMass)) +
		outer*float64(*r.total(kernel.ZLossNorm))*weighted(2*r.ZLoss, float64(*r.saved(kernel.RowLSE)))

	var atLabel float64
	if r.label >= 0 {
		p := math.Exp(gain*(float64(r.t[r.label])-float64(m[0]))) / sum
		atLabel = perP*p - perLoss*r.h*float64(*r.saved(kernel.RowMiss))
	}
	uniform := -perLoss * r.spread
	if r.targets != nil {
		uniform = 0
	}

	p := pass[T]{
		kernel: &g.ExpAffine, x: r.t, out: r.dx, a: m, k: gain * math.Log2E, next: g.upcoming(r.Logits),
		b: g.constant(&g.b, (perP+perLoss*r.h)/sum), c: g.constant(&g.c, uniform),
	}
	if r.exps != nil {
		p.kernel, p.x, p.a, p.next = &g.Affine, r.exps, g.zeros[:], r.nextDX
	}
	if r.targets == nil && r.Cap == 0 {
		g.emit(p)
	} else {
		g.apply(p)
	}
	if r.label >= 0 {
		r.dx[r.label] = T(atLabel + uniform)
	}
	if r.targets != nil {
		g.apply(pass[T]{
			kernel: &g.Blend, x: r.dx, y: r.targets, out: r.dx,
			a: g.constant(&g.a, 1), b: g.constant(&g.b, -perLoss*r.spread),
		})
	}
	if r.Cap != 0 {
		g.apply(pass[T]{kernel: &g.TanhGrad, x: r.dx, y: r.t, out: r.dx})
	}
}
