package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// distribution is a softmax whose terms are kept, not yet divided by their sums.
type distribution[T any] struct {
	logits, terms operand
	shifts        []T
	sums          []float64
}

func (g *group[T]) distribution(i int, logits kernel.Buffer, scale float64) distribution[T] {
	d := distribution[T]{logits: g.loadResident(i, g.of(logits)), terms: g.scratchOperand(2 + i), shifts: g.area(4+i, g.count), sums: g.keptTotals[i][:g.count]}
	shifts, sums := g.exponentials(logits, d.logits, d.terms, scale, g.prefetchNext(logits))
	copy(d.shifts, shifts)
	copy(d.sums, sums)
	return d
}

func (e engine[T]) divergence(c kernel.Divergence) {
	problem := writing(c.Lines, c.Student)
	problem.Offline = true
	if problem.Force == kernel.Online { // the terms are kept, which needs the maximum first
		problem.Force = kernel.Auto
	}
	forLines(e, problem, divergenceBody[T](c))
}

type divergenceBody[T simd.Float] kernel.Divergence

func (c *divergenceBody[T]) RunGroup(g *group[T]) {
	q, p := g.distribution(0, c.Student, c.Scale), g.distribution(1, c.Teacher, c.Scale)
	// A row's gap is the teacher's mean of the difference between the shifted logits.
	gaps := g.keptTotals[2][:g.count]
	if c.Loss.Present() || c.OfTeacher {
		copy(gaps, g.sum(pass[T]{kernel: &g.WeightedSum, x: p.logits, y: p.terms, a: p.shifts, next: g.prefetchNext(c.Teacher)}))
		for i, sum := range g.sum(pass[T]{kernel: &g.WeightedSum, x: q.logits, y: p.terms, a: q.shifts, next: g.prefetchNext(c.Student)}) {
			gaps[i] = (gaps[i]-sum)/p.sums[i] + 0*q.sums[i] // which passes on NaN
		}
	}
	for i := 0; i < g.count && c.Loss.Present(); i++ {
		g.perLine(c.Loss)[i] = T(c.Scale*gaps[i] + math.Log(q.sums[i]/p.sums[i]))
	}
	if c.Grad.Present() {
		c.gradient(g, p, q, gaps)
	}
}

func (c *divergenceBody[T]) gradient(g *group[T], p, q distribution[T], gaps []float64) {
	for i := range g.count {
		factor := c.Scale * c.Factor
		if c.Upstream.Present() {
			factor *= c.Upstream.Float((g.first + i) % c.Upstream.Len)
		}
		g.a[i], g.b[i] = T(factor/q.sums[i]), T(-factor/p.sums[i])
		if c.OfTeacher {
			g.b[i], g.c[i] = T(c.Scale*factor/p.sums[i]), T(-gaps[i])
		}
	}
	if !c.OfTeacher {
		g.applyLast(pass[T]{kernel: &g.Combine, x: q.terms, y: p.terms, out: g.of(c.Grad), a: g.a[:], b: g.b[:], c: g.zeros[:], next: g.unlessStreaming(g.prefetchAhead(c.Grad))})
		return
	}
	ones, difference, shifted := g.constant(&g.acc, 1), q.terms, g.scratchOperand(6)
	g.apply(pass[T]{kernel: &g.Affine, x: q.logits, out: difference, a: q.shifts, b: g.constant(&g.a, -1), c: g.c[:]})
	g.apply(pass[T]{kernel: &g.Affine, x: p.logits, out: shifted, a: p.shifts, b: ones, c: g.zeros[:]})
	g.apply(pass[T]{kernel: &g.Axpby, x: shifted, y: difference, out: difference, a: ones, b: ones})
	g.apply(pass[T]{kernel: &g.KeptProduct, x: difference, y: p.terms, out: difference, a: g.zeros[:], k: 1})
	g.applyLast(pass[T]{kernel: &g.Affine, x: difference, out: g.of(c.Grad), a: g.zeros[:], b: g.b[:], c: g.zeros[:]})
}
