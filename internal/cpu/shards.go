package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// The passes over rows whose other parts lie in other processes.

func signOf[T simd.Float](gain float64) T { return T(math.Copysign(1, -lowest(gain))) }

func (g *group[T]) shardStats(c *kernel.MaskedSoftMax, x operand, visible bool) {
	peaks, sums, gain := g.perLine(c.Peak), g.perLine(c.Sum), g.masking.gain
	fill(peaks, T(math.Inf(-1)))
	clear(sums)
	if !visible {
		return
	}
	shifts, totals := g.exponentials(c.X, g.loadResident(0, x), operand{}, gain, g.prefetchNext(c.X))
	for i, sum := range totals {
		if sum != 0 {
			peaks[i], sums[i] = signOf[T](gain)*shifts[i], T(sum)
		}
	}
}

func (g *group[T]) normalizeShard(c *kernel.MaskedSoftMax, x operand) (sums []float64) {
	peaks, gain := g.perLine(c.Peak), g.masking.gain
	for i, sum := range g.perLine(c.Sum) {
		g.a[i], g.b[i], g.totals[i] = 0, 0, float64(sum)
		if sum != 0 {
			g.a[i], g.b[i] = signOf[T](gain)*peaks[i], 1/sum
		}
	}
	g.applyLast(&pass[T]{kernel: &g.ExpAffine, x: x, out: g.of(c.Y), a: g.a[:], b: g.b[:], c: g.zeros[:], k: gain * math.Log2E, next: g.prefetchAhead(c.X, c.Y)})
	return g.totals[:g.count]
}

func (g *group[T]) shardGradient(c kernel.MaskedSoftMaxGrad, visible bool) {
	dots, p := g.perLine(c.Dot), pass[T]{x: g.of(c.DY), y: g.of(c.Y), k: c.Scale, next: g.prefetchAhead(c.DY, c.Y)}
	if !c.DX.Present() {
		clear(dots)
	}
	switch {
	case !visible:
	case c.DX.Present():
		p.kernel, p.a, p.out = &g.KeptProduct, dots, g.of(c.DX)
		g.applyLast(&p)
	default:
		p.kernel, p.a = &g.WeightedSum, g.zeros[:]
		for i, dot := range g.sum(&p) {
			dots[i] = T(dot)
		}
	}
}

func rebased[T simd.Float](sum, from, to T, gain float64) T {
	if math.IsInf(float64(from), 0) {
		return sum
	}
	return T(float64(sum) * math.Exp(gain*(float64(from)-float64(to))))
}

func rebase[T simd.Float](c kernel.Rebase) {
	from, to, sums := kernel.Elements[T](c.From), kernel.Elements[T](c.To), kernel.Elements[T](c.Sum)
	for i, sum := range sums {
		sums[i] = rebased(sum, from[i], to[i], c.Gain)
	}
}

// saveShard keeps what forward found of a part of a row.
func (r *lossRow[T]) saveShard(peak T, s rowSums) {
	sign := signOf[T](r.Gain())
	*r.saved(kernel.ShardPeak), *r.saved(kernel.WholePeak) = sign*peak, sign*peak
	*r.saved(kernel.ShardOthers), *r.saved(kernel.ShardMass), *r.saved(kernel.ShardTargetZ) = T(s.others), T(s.mass), T(s.targetZ)
	*r.saved(kernel.ShardOwn) = sign * T(s.own)
	if !r.indexed() {
		*r.saved(kernel.ShardOwn) = T(s.mass)
	}
}

func (l *loss[T]) rebaseRows() {
	gain, whole, mass := math.Abs(l.Gain()), l.plane(kernel.WholePeak), l.plane(kernel.ShardMass)
	others, targetZ := l.plane(kernel.ShardOthers), l.plane(kernel.ShardTargetZ)
	for row, peak := range l.plane(kernel.ShardPeak) {
		others[row] = rebased(others[row], peak, whole[row], gain)
		if math.IsInf(float64(peak), 0) {
			peak = 0
		}
		targetZ[row] += T(2 * weighted(float64(mass[row]), gain*halfGap(float64(peak), float64(whole[row]))))
	}
}

func (l *loss[T]) mergeRows() {
	sign := signOf[T](l.Gain())
	for row := range l.Rows {
		if l.ignores(row) {
			continue
		}
		r := lossRow[T]{loss: l, row: row}
		peak, own := *r.saved(kernel.WholePeak), float64(*r.saved(kernel.ShardOwn))
		s := rowSums{others: float64(*r.saved(kernel.ShardOthers)), mass: own, targetZ: float64(*r.saved(kernel.ShardTargetZ))}
		if l.indexed() {
			r.h = (1 - l.Smoothing) * l.weight(int(l.Labels.Index(row)))
			s.own, s.mass = float64(sign)*own, float64(*l.total(kernel.SmoothedMass))
		}
		if math.IsInf(float64(peak), 0) {
			s.others = math.NaN()
		}
		r.save(sign*peak, s)
	}
}

func (l *loss[T]) smoothedMass() float64 {
	if l.weights == nil {
		return l.Smoothing
	}
	var sum float64
	for _, w := range l.weights {
		sum += float64(w)
	}
	return l.Smoothing * sum / float64(l.Classes)
}
