package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

func writing(lines kernel.Lines, t kernel.Buffer) kernel.Problem {
	return kernel.Problem{Lines: lines, Type: t.Type, Writes: true}
}

func (e engine[T]) softMax(c kernel.SoftMax) {
	forLines(e, writing(c.Lines, c.X), softMaxBody[T](c))
}

type softMaxBody[T simd.Float] kernel.SoftMax

func (c *softMaxBody[T]) RunGroup(g *group[T]) {
	if !c.Log && !g.resident && g.isPlain(c.X.Type) {
		g.normalizePlain(&c.X, &c.Y, c.Scale)
		return
	}
	x := g.loadResident(0, g.of(c.X))
	if !c.Log {
		g.normalize(c.X, x, c.Y, c.Scale)
		return
	}
	shifts, sums := g.exponentials(c.X, x, operand{}, c.Scale, g.prefetchNext(c.X))
	for i, sum := range sums {
		g.b[i], g.c[i] = T(c.Scale), T(-math.Log(sum))
	}
	g.applyLast(&pass[T]{kernel: &g.Affine, x: x, out: g.of(c.Y), a: shifts, b: g.b[:], c: g.c[:], next: g.unlessStreaming(g.prefetchAhead(c.Y))})
}

// normalize writes the softmax of scale·x, the group's part of tensor, and returns the lines' sums.
func (g *group[T]) normalize(tensor kernel.Buffer, x operand, y kernel.Buffer, scale float64) []float64 {
	last := &pass[T]{kernel: &g.Affine, out: g.of(y), a: g.zeros[:], b: g.b[:], c: g.zeros[:], next: g.unlessStreaming(g.prefetchNext(y))}
	last.x = g.intermediate(x, last.out)
	next := g.prefetchNext(tensor)
	if g.ahead == 0 && last.x.present() { // the first pass has read x, so memory is free for y
		next, last.next = g.unlessStreaming(g.prefetchAhead(y)), prefetch{}
		if !g.columns && !g.split {
			// The last pass is short, so it takes on only the first half of the next row.
			last.next = g.prefetchAt(g.stride, []kernel.Buffer{tensor})
			last.next.size /= 2
		}
	}
	shifts, sums := g.exponentials(tensor, x, last.x, scale, next)
	for i, sum := range sums {
		g.b[i] = 0
		if sum != 0 {
			g.b[i] = T(1 / sum)
		}
	}
	if !last.x.present() {
		last.kernel, last.x, last.a, last.k = &g.ExpAffine, x, shifts, scale*math.Log2E
		if !g.canStream() {
			last.next = g.prefetchAhead(tensor, y)
		}
	}
	g.applyLast(last)
	return sums
}

func (e engine[T]) softMaxGrad(c kernel.SoftMaxGrad) {
	forLines(e, writing(c.Lines, c.DX), softMaxGradBody[T](c))
}

type softMaxGradBody[T simd.Float] kernel.SoftMaxGrad

func (c *softMaxGradBody[T]) RunGroup(g *group[T]) {
	if c.Log {
		g.gradient(&g.Sum, &g.MinusExp, (*kernel.SoftMaxGrad)(c))
	} else {
		g.gradient(&g.Dot, &g.Product, (*kernel.SoftMaxGrad)(c))
	}
}

// gradient takes a total of each line, and then combines it with dy and y.
func (g *group[T]) gradient(total, combine *simd.Kernel[T], c *kernel.SoftMaxGrad) {
	if g.isPlain(c.DY.Type) {
		g.gradientPlain(total, combine, c)
		return
	}
	dy, y := g.of(c.DY), g.of(c.Y)
	if g.columns {
		dy, y = g.loadResident(0, dy), g.loadResident(1, y)
	}
	p := &pass[T]{kernel: total, x: dy, y: y, a: g.zeros[:], k: c.Scale, next: g.unlessStreaming(g.prefetchAhead(c.DX))}
	last := g.prefetchNext(c.DY, c.Y)
	if g.ahead == 0 {
		p.next, last = g.prefetchAhead(c.DY, c.Y), p.next
	}
	if g.columns { // the strip has left the cache again
		last = g.prefetchAhead(c.DX, c.Y)
	}
	if c.Log {
		p.y = operand{}
	}
	for i, sum := range g.sum(p) {
		g.a[i] = T(sum)
	}
	g.applyLast(&pass[T]{kernel: combine, x: dy, y: y, out: g.of(c.DX), a: g.a[:], k: c.Scale, next: last})
}

// statistics stores each line's maximum and sum, and returns the sums unrounded.
func (g *group[T]) statistics(x, maxima, sums kernel.Buffer) []float64 {
	m, s := g.perLine(maxima), g.perLine(sums)
	shifts, totals := g.exponentials(x, g.loadResident(0, g.of(x)), operand{}, 1, g.prefetchNext(x))
	for i, sum := range totals {
		m[i], s[i] = shifts[i], T(sum)
		if math.IsNaN(sum) && g.lineHas(x, i, math.IsNaN) { // the hardware's maximum drops NaN
			m[i] = s[i]
		}
	}
	return totals
}

func (e engine[T]) stats(c kernel.Stats) {
	forLines(e, kernel.Problem{Lines: c.Lines, Type: c.X.Type}, statsBody[T](c))
}

type statsBody[T simd.Float] kernel.Stats

func (c *statsBody[T]) RunGroup(g *group[T]) { g.statistics(c.X, c.Max, c.Sum) }

func (e engine[T]) statsGrad(c kernel.StatsGrad) {
	forLines(e, writing(c.Lines, c.X), statsGradBody[T](c))
}

type statsGradBody[T simd.Float] kernel.StatsGrad

func (c *statsGradBody[T]) RunGroup(g *group[T]) {
	x, m, sum := g.loadResident(0, g.of(c.X)), g.perLine(c.Max), g.perLine(c.Sum)
	dMax, dSum := g.perLine(c.DMax), g.perLine(c.DSum)
	for i, ties := range g.sum(&pass[T]{kernel: &g.CountEqual, x: x, a: m}) {
		g.c[i] = T((float64(dMax[i]) - float64(dSum[i])*float64(sum[i])) / ties)
	}
	g.applyLast(&pass[T]{kernel: &g.ExpAndTies, x: x, out: g.of(c.DX), a: m, b: dSum, c: g.c[:], k: math.Log2E})
}

func (e engine[T]) logSumExp(c kernel.LogSumExp) {
	forLines(e, kernel.Problem{Lines: c.Lines, Type: c.X.Type}, logSumExpBody[T](c))
}

type logSumExpBody[T simd.Float] kernel.LogSumExp

func (c *logSumExpBody[T]) RunGroup(g *group[T]) {
	m, y := g.perLine(c.Max), g.perLine(c.Y)
	for i, sum := range g.statistics(c.X, c.Max, c.Sum) {
		y[i] = m[i]
		if !math.IsInf(float64(m[i]), 0) {
			y[i] = T(float64(m[i]) + math.Log(sum))
		}
	}
}

func (e engine[T]) logSumExpGrad(c kernel.LogSumExpGrad) {
	forLines(e, writing(c.Lines, c.X), logSumExpGradBody[T](c))
}

type logSumExpGradBody[T simd.Float] kernel.LogSumExpGrad

func (c *logSumExpGradBody[T]) RunGroup(g *group[T]) {
	dy, m := g.perLine(c.DY), g.perLine(c.Max)
	for i, sum := range g.perLine(c.Sum) {
		g.a[i], g.b[i] = m[i], dy[i]/sum
		if dy[i] == 0 && math.IsInf(float64(m[i]), -1) {
			g.a[i], g.b[i] = 0, 0
		}
	}
	g.applyLast(&pass[T]{
		kernel: &g.ExpAffine, x: g.of(c.X), out: g.of(c.DX),
		a: g.a[:], b: g.b[:], c: g.zeros[:], k: math.Log2E, next: g.unlessStreaming(g.prefetchAhead(c.DX)),
	})
}
