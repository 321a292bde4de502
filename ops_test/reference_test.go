package ops_test

import (
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/ops"
)

// The references are plain float64 loops, written from the definitions.

// total is a compensated sum, so that the reference is right on the longest rows.
func total(values []float64) float64 {
	var sum, lost, plain float64
	for _, v := range values {
		next := sum + v
		if math.Abs(sum) >= math.Abs(v) {
			lost += sum - next + v
		} else {
			lost += v - next + sum
		}
		sum, plain = next, plain+v
	}
	if math.IsInf(plain, 0) {
		return plain
	}
	return sum + lost
}

func mapped(values []float64, f func(i int, v float64) float64) []float64 {
	out := make([]float64, len(values))
	for i, v := range values {
		out[i] = f(i, v)
	}
	return out
}

type rowStats struct {
	max, sum float64
	p        []float64
}

func statsOf(z []float64) rowStats {
	m := slices.Max(z)
	exps := mapped(z, func(_ int, v float64) float64 { return math.Exp(v - m) })
	sum := total(exps)
	return rowStats{m, sum, mapped(exps, func(_ int, e float64) float64 { return e / sum })}
}

func (s rowStats) logP(z float64) float64 { return z - s.max - math.Log(s.sum) }

// lineReference gives the outputs of one line and, from their upstream gradients, its gradient.
type lineReference func(x []float64, upstream [][]float64) (outputs [][]float64, dx []float64)

func softMaxReference(scale float64) lineReference {
	return func(x []float64, upstream [][]float64) ([][]float64, []float64) {
		p, dy := statsOf(mapped(x, func(_ int, v float64) float64 { return scale * v })).p, upstream[0]
		dot := total(mapped(p, func(i int, v float64) float64 { return v * dy[i] }))
		return [][]float64{p}, mapped(p, func(i int, v float64) float64 { return scale * v * (dy[i] - dot) })
	}
}

func logSoftMaxReference(x []float64, upstream [][]float64) ([][]float64, []float64) {
	s, sum := statsOf(x), total(upstream[0])
	return [][]float64{mapped(x, func(_ int, v float64) float64 { return s.logP(v) })},
		mapped(upstream[0], func(i int, dy float64) float64 { return dy - s.p[i]*sum })
}

func logSumExpReference(x []float64, upstream [][]float64) ([][]float64, []float64) {
	s := statsOf(x)
	y := s.max + math.Log(s.sum)
	if math.IsInf(s.max, 0) {
		y = s.max
	}
	if s.max == -inf && upstream[0][0] == 0 {
		return [][]float64{{y}}, make([]float64, len(x))
	}
	return [][]float64{{y}}, mapped(s.p, func(_ int, p float64) float64 { return p * upstream[0][0] })
}

func statsReference(x []float64, upstream [][]float64) ([][]float64, []float64) {
	s, dMax, dSum := statsOf(x), upstream[0][0], upstream[1][0]
	ties := total(mapped(x, func(_ int, v float64) float64 { return truth(v == s.max) }))
	return [][]float64{{s.max}, {s.sum}}, mapped(x, func(_ int, v float64) float64 {
		if v == s.max {
			return dSum + (dMax-dSum*s.sum)/ties
		}
		return dSum * math.Exp(v-s.max)
	})
}

// along applies a reference to each line of a tensor. An output has a whole line, or one number, per line.
func (f lineReference) along(lines kernel.Lines, x []float64, upstream [][]float64) (outputs [][]float64, dx []float64) {
	visit := func(tensor []float64, line int, each func(j, at int)) {
		length := len(tensor) / lines.Count()
		for j := range length {
			each(j, (line/lines.Inner*length+j)*lines.Inner+line%lines.Inner)
		}
	}
	take := func(tensor []float64, line int) (values []float64) {
		visit(tensor, line, func(_, at int) { values = append(values, tensor[at]) })
		return values
	}
	dx = make([]float64, len(x))
	for _, u := range upstream {
		outputs = append(outputs, make([]float64, len(u)))
	}
	for line := range lines.Count() {
		var us [][]float64
		for _, u := range upstream {
			us = append(us, take(u, line))
		}
		ys, d := f(take(x, line), us)
		for i, y := range ys {
			visit(outputs[i], line, func(j, at int) { outputs[i][at] = y[j] })
		}
		visit(dx, line, func(j, at int) { dx[at] = d[j] })
	}
	return outputs, dx
}

// lossSpec is a cross-entropy's options, and its operands other than the logits.
type lossSpec struct {
	smoothing, scale, zLoss, cap float64
	reduction                    ops.Reduction
	ignore                       int
	labels                       []int
	probabilities, weights       []float64
}

func defaultLoss(labels ...int) lossSpec { return lossSpec{scale: 1, ignore: -100, labels: labels} }

type lossResult struct{ loss, zLoss, lse, dx []float64 }

func (s lossSpec) weight(class int) float64 {
	if s.weights == nil {
		return 1
	}
	return s.weights[class]
}

// norms are what the reduction multiplies a row's cross-entropy and z-loss by.
func (s lossSpec) norms(rows int) (norm, zNorm float64) {
	if s.reduction != ops.ReduceMean {
		return 1, 1
	}
	if s.labels == nil {
		return 1 / float64(rows), 1 / float64(rows)
	}
	var kept, weight float64
	for _, y := range s.labels {
		if y != s.ignore {
			kept, weight = kept+1, weight+s.weight(y)
		}
	}
	if weight != 0 {
		norm = 1 / weight
	}
	return norm, 1 / max(kept, 1)
}

func (s lossSpec) reference(logits []float64, classes int, upstream []float64) (r lossResult) {
	rows := len(logits) / classes
	norm, zNorm := s.norms(rows)
	r = lossResult{make([]float64, rows), make([]float64, rows), make([]float64, rows), make([]float64, len(logits))}
	for row := range rows {
		if s.labels != nil && s.labels[row] == s.ignore {
			continue
		}
		z := mapped(logits[row*classes:][:classes], func(_ int, x float64) float64 {
			if s.cap != 0 {
				return s.cap * math.Tanh(s.scale*x/s.cap)
			}
			return s.scale * x
		})
		q := mapped(z, func(c int, _ float64) float64 {
			target := truth(s.labels != nil && s.labels[row] == c)
			if s.labels == nil {
				target = s.probabilities[row*classes+c]
			}
			return s.weight(c) * ((1-s.smoothing)*target + s.smoothing/float64(classes))
		})
		stats, mass := statsOf(z), total(q)
		r.lse[row] = stats.max + math.Log(stats.sum)
		r.zLoss[row] = zNorm * s.zLoss * r.lse[row] * r.lse[row]
		r.loss[row] = r.zLoss[row] - norm*total(mapped(q, func(c int, v float64) float64 {
			if v == 0 {
				return 0
			}
			return v * stats.logP(z[c])
		}))
		for c, p := range stats.p {
			dz := norm*(mass*p-q[c]) + zNorm*2*s.zLoss*r.lse[row]*p
			if s.cap != 0 {
				dz *= 1 - z[c]*z[c]/(s.cap*s.cap)
			}
			r.dx[row*classes+c] = upstream[row%len(upstream)] * s.scale * dz
		}
	}
	if s.reduction != ops.ReduceNone {
		r.loss, r.zLoss = []float64{total(r.loss)}, []float64{total(r.zLoss)}
	}
	return r
}
