package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// A line that holds NaN or +Inf, or only −Inf, has NaN among its x − max. That
// reaches its sum, and from there every result, with no test in any loop.

func (e engine[T]) softMax(c kernel.SoftMax) {
	e.sweep(c.Lines, func(g *group[T]) {
		x, y := g.of(c.X), g.of(c.Y)
		exp := pass[T]{kernel: &g.ExpSum, x: x, a: g.shift(x, c.Scale, g.firstRead(c.X)), k: c.Scale * math.Log2E, next: g.upcoming(c.X)}
		if c.Log {
			for i, sum := range g.sum(exp) {
				g.b[i], g.c[i] = T(c.Scale), T(-math.Log(sum))
			}
			g.emit(pass[T]{kernel: &g.Affine, x: x, out: y, a: exp.a, b: g.b[:], c: g.c[:], next: g.cached(g.soon(c.Y))})
			return
		}
		if exp.kernel, exp.out = &g.ExpStore, g.staging(y); g.ahead == 0 {
			exp.next = g.soon(c.Y)
		}
		for i, sum := range g.sum(exp) {
			g.b[i] = T(1 / sum)
		}
		g.emit(pass[T]{kernel: &g.Affine, x: exp.out, out: y, a: g.zeros[:], b: g.b[:], c: g.zeros[:], next: g.cached(g.upcoming(c.Y))})
	})
}

func (e engine[T]) softMaxGrad(c kernel.SoftMaxGrad) {
	e.sweep(c.Lines, func(g *group[T]) {
		p := pass[T]{kernel: &g.Dot, x: g.of(c.DY), y: g.of(c.Y), a: g.zeros[:], k: c.Scale}
		combine, last := &g.Product, g.upcoming(c.DY, c.Y)
		if p.next = g.cached(g.soon(c.DX)); g.ahead == 0 {
			p.next, last = g.soon(c.DY, c.Y), g.cached(g.soon(c.DX))
		}
		if c.Log {
			p.kernel, combine = &g.Sum, &g.MinusExp
		}
		for i, sum := range g.sum(p) {
			g.a[i] = T(sum)
		}
		p.kernel, p.a, p.out, p.next = combine, g.a[:], g.of(c.DX), last
		g.emit(p)
	})
}

// statistics stores each line's maximum and sum, and returns the sums unrounded.
func (g *group[T]) statistics(xs, maxima, sums kernel.Buffer) []float64 {
	x, m, s := g.of(xs), g.perLine(maxima), g.perLine(sums)
	copy(m, g.shift(x, 1, g.firstRead(xs)))
	totals := g.sum(pass[T]{kernel: &g.ExpSum, x: x, a: m, k: math.Log2E, next: g.upcoming(xs)})
	for i, sum := range totals {
		s[i] = T(sum)
		if math.IsNaN(sum) && g.hasNaN(x, i) { // the hardware's maximum drops NaN
			m[i] = s[i]
		}
	}
	return totals
}

func (e engine[T]) stats(c kernel.Stats) {
	e.sweep(c.Lines, func(g *group[T]) { g.statistics(c.X, c.Max, c.Sum) })
}

func (e engine[T]) statsGrad(c kernel.StatsGrad) {
	e.sweep(c.Lines, func(g *group[T]) {
		x, m, sum := g.of(c.X), g.perLine(c.Max), g.perLine(c.Sum)
		dMax, dSum := g.perLine(c.DMax), g.perLine(c.DSum)
		for i, ties := range g.sum(pass[T]{kernel: &g.CountEqual, x: x, a: m}) {
			g.c[i] = T((float64(dMax[i]) - float64(dSum[i])*float64(sum[i])) / ties)
		}
		g.emit(pass[T]{kernel: &g.ExpAndTies, x: x, out: g.of(c.DX), a: m, b: dSum, c: g.c[:], k: math.Log2E})
	})
}

func (e engine[T]) logSumExp(c kernel.LogSumExp) {
	e.sweep(c.Lines, func(g *group[T]) {
		m, y := g.perLine(c.Max), g.perLine(c.Y)
		for i, sum := range g.statistics(c.X, c.Max, c.Sum) {
			if y[i] = m[i]; !math.IsInf(float64(m[i]), 0) {
				y[i] = T(float64(m[i]) + math.Log(sum))
			}
		}
	})
}

func (e engine[T]) logSumExpGrad(c kernel.LogSumExpGrad) {
	e.sweep(c.Lines, func(g *group[T]) {
		dy := g.perLine(c.DY)
		for i, sum := range g.perLine(c.Sum) {
			g.b[i] = dy[i] / sum
		}
		g.emit(pass[T]{
			kernel: &g.ExpAffine, x: g.of(c.X), out: g.of(c.DX),
			a: g.perLine(c.Max), b: g.b[:], c: g.zeros[:], k: math.Log2E, next: g.cached(g.soon(c.DX)),
		})
	})
}
