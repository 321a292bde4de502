package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// hasShortRows reports whether the loss has rows so short that a call for each would cost more than
// their arithmetic, and options so plain that one call can take many.
func (l *loss[T]) hasShortRows() bool {
	rows := l.Lines()
	return rows.Length <= chunk/2 && rows.Length == l.Classes && rows.Pitch <= rows.Length && l.Force == kernel.Auto &&
		l.indexed() && l.Cap == 0 && !l.LSE.Present() && !l.SharesClasses && (l.Smoothing == 0 || l.weights == nil)
}

// shortRows are a group of a loss's rows.
type shortRows[T simd.Float] struct {
	*loss[T]
	g      *group[T]
	labels []int32 // −1 for an ignored row
}

func (l *loss[T]) openShortRows(g *group[T]) shortRows[T] {
	s := shortRows[T]{l, g, g.labels[:g.count]}
	for i := range s.labels {
		label := l.Labels.Index(s.row(i))
		if label == l.Ignore {
			label = -1
		}
		s.labels[i] = int32(label)
	}
	return s
}

func (s shortRows[T]) row(i int) int { return s.Tile.Row(s.g.first + i) }

func (s shortRows[T]) exponentiate(x operand, shifts []T) operand {
	g, exps := s.g, s.g.scratchOperand(1)
	g.run(&pass[T]{kernel: &g.ExpStore, x: x, out: exps, a: shifts, k: s.gain * math.Log2E, next: g.prefetchNext(s.Logits)}, 0, g.length, g.constant(&g.acc, 0))
	return exps
}

// exponentials computes again what forward returns.
func (s shortRows[T]) exponentials() operand {
	for i := range s.labels {
		s.g.a[i] = *s.at(kernel.RowShift, s.row(i))
	}
	return s.exponentiate(s.g.loadResident(0, s.g.of(s.Logits)), s.g.a[:])
}

// forward fills the planes, and returns the exponentials.
func (s shortRows[T]) forward() operand {
	g := s.g
	x := g.loadResident(0, g.of(s.Logits))
	shifts, targetZ := g.shift(x, s.gain, prefetch{}), g.keptTotals[0][:g.count]
	clear(targetZ)
	if s.Smoothing != 0 {
		sums, unit := g.sumBelowPeaks(&pass[T]{kernel: &g.Sum, x: x, a: shifts})
		factor := s.Smoothing / float64(s.Classes) * s.gain * unit
		for i, sum := range sums {
			targetZ[i] = factor * sum
		}
	}
	exps := s.exponentiate(x, shifts)
	logits, terms, owns := elementsOf[T](x), elementsOf[T](exps), g.b[:g.count]
	for i, label := range s.labels { // the others are summed apart, so that 1 − p does not cancel
		at := i*g.length + int(max(label, 0))
		owns[i], terms[at] = terms[at], 0
	}
	for i, others := range g.sum(&pass[T]{kernel: &g.Sum, x: exps, a: g.zeros[:]}) {
		label := int(s.labels[i])
		if label >= 0 {
			at := i*g.length + label
			sums := rowSums{others: others, mass: s.Smoothing, targetZ: targetZ[i]}
			s.saveRow(s.row(i), shifts[i], (1-s.Smoothing)*s.weight(label), s.gain*halfGap(float64(logits[at]), float64(shifts[i])), float64(owns[i]), sums)
			terms[at] = owns[i]
		}
	}
	return exps
}

func (s shortRows[T]) backward(exps operand, dx kernel.Buffer, upstream func(row int) float64) {
	g, terms := s.g, elementsOf[T](exps)
	spread, atLabels := s.Smoothing/float64(s.Classes), g.a[:g.count]
	for i, label := range s.labels {
		if label < 0 {
			clear(terms[i*g.length:][:g.length])
			g.b[i], g.c[i] = 0, 0
			continue
		}
		row, h := s.row(i), (1-s.Smoothing)*s.weight(int(label))
		perLoss, perP := s.factors(row, upstream(row))
		perSum, uniform := 1/float64(*s.at(kernel.RowSum, row)), -perLoss*spread
		g.b[i], g.c[i] = T((perP+perLoss*h)*perSum), T(uniform)
		atLabels[i] = T(perP*float64(terms[i*g.length+int(label)])*perSum - perLoss*h*float64(*s.at(kernel.RowMiss, row)) + uniform)
	}
	out := g.of(dx)
	dz := out
	if out.isStaged() {
		dz = exps
	}
	g.apply(&pass[T]{kernel: &g.Affine, x: exps, out: dz, a: g.zeros[:], b: g.b[:], c: g.c[:], next: g.prefetchNext(dx)})
	values := elementsOf[T](dz)
	for i, label := range s.labels {
		if label >= 0 {
			values[i*g.length+int(label)] = atLabels[i]
		}
	}
	if out.isStaged() {
		g.store(out, values, 0, g.length)
	}
}
