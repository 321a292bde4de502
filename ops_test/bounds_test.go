package ops_test

import (
	"cmp"
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/ops"
)

// The error bounds of each op: its documented formula, in the arithmetic of rounding_test.go.
// The true values come from the references, which share no code with these.

// softened is the softmax of a row, step by step.
type softened struct {
	shift                   float64
	sum, logSum             inexact
	shifted, terms, p, logP []inexact
}

// exponentiated takes the shift as exact, since any shift gives the same softmax. A kernel subtracts it and
// then applies a rounded scale, so those three roundings are relative to the difference, not to the logit.
func (a arithmetic) exponentiated(z []inexact, shift inexact) softened {
	s := softened{shift: shift.v}
	s.shifted = inexacts(len(z), func(i int) inexact { return a.round(a.sub(z[i], shift), 2) })
	s.terms = inexacts(len(z), func(i int) inexact { return a.exp(s.shifted[i]) })
	return s
}

func (a arithmetic) softMax(z []inexact) softened {
	// An online sum is multiplied by an exponential when its maximum rises, and again when it is merged. It rises
	// more often only in a row of several batches, whose sum is far less deep than total allows.
	const rescaling = 2 * (4 + 1)
	s := a.exponentiated(z, exactly(slices.MaxFunc(z, func(x, y inexact) int { return cmp.Compare(x.v, y.v) }).v))
	if s.shift == -inf { // nothing is visible
		s.p = make([]inexact, len(z))
		s.terms, s.logP = s.p, s.p
		return s
	}
	s.sum = a.round(a.sum(len(z), func(i int) inexact { return s.terms[i] }), rescaling)
	s.logSum = a.log(s.sum)
	s.p = inexacts(len(z), func(i int) inexact { return a.over(s.terms[i], s.sum) })
	s.logP = inexacts(len(z), func(i int) inexact { return a.sub(s.shifted[i], s.logSum) })
	return s
}

// scaledLogit has the error of a reference, which scales before it shifts.
func scaledLogit(x, scale float64) inexact {
	if math.IsInf(x, 0) || math.Abs(scale) == 1 {
		return exactly(scale * x)
	}
	return inexact{scale * x, referenceUnit * math.Abs(scale*x)}
}

// softMaxBounds is for y and dx. The backward pass reads y as it was stored.
func (a arithmetic) softMaxBounds(z, dy []inexact, scale float64) (y, dx []float64) {
	p := a.softMax(z).p
	stored := inexacts(len(p), func(i int) inexact { return a.stored(p[i]) })
	dot := a.dot(stored, dy)
	return errorsOf(p), errorsOf(inexacts(len(p), func(i int) inexact { return a.scaled(a.mul(stored[i], a.sub(dy[i], dot)), scale) }))
}

// familyBounds gives the bounds of a line in the place of its results.
func (a arithmetic) familyBounds(op axisOp) lineReference {
	return func(x []float64, upstream [][]float64) ([][]float64, []float64) {
		dy := allExactly(upstream[0])
		each := func(f func(i int) inexact) []float64 { return errorsOf(inexacts(len(x), f)) }
		switch op.name {
		case logSoftMaxOp.name:
			y, sum := a.softMax(allExactly(x)).logP, a.sum(len(dy), func(i int) inexact { return dy[i] })
			return [][]float64{errorsOf(y)}, each(func(i int) inexact { return a.sub(dy[i], a.mul(a.exp(a.stored(y[i])), sum)) })
		case logSumExpOp.name:
			s := a.softMax(allExactly(x))
			return [][]float64{{a.add(exactly(s.shift), s.logSum).err}}, each(func(i int) inexact { return a.mul(s.p[i], dy[0]) })
		case statsOp.name:
			s, dSum := a.softMax(allExactly(x)), exactly(upstream[1][0])
			ties := total(mapped(x, func(_ int, v float64) float64 { return truth(v == s.shift) }))
			perTie := a.over(a.sub(dy[0], a.mul(dSum, s.sum)), exactly(ties))
			return [][]float64{{0}, {s.sum.err}}, each(func(i int) inexact {
				return a.add(a.mul(s.terms[i], dSum), a.mul(perTie, exactly(truth(x[i] == s.shift))))
			})
		default:
			sign := 1 - 2*truth(op.name == softMinOp.name)
			y, dx := a.softMaxBounds(inexacts(len(x), func(i int) inexact { return scaledLogit(x[i], sign) }), dy, sign)
			return [][]float64{y}, dx
		}
	}
}

// maskedBounds rounds a score that has a mask added, because that comes before the shift.
func (a arithmetic) maskedBounds(c maskCase, dy []float64) (y, dx []float64) {
	x, shape := floats(c.x), c.x.Shape()
	hidden, add, keys := c.hidden(), expanded(c.add, shape), shape[len(shape)-1]
	z := inexacts(len(x), func(i int) inexact {
		switch {
		case hidden(i):
			return exactly(-inf)
		case c.add != nil:
			return a.add(a.mul(exactly(x[i]), exactly(c.scale)), exactly(add(i)))
		default:
			return scaledLogit(x[i], c.scale)
		}
	})
	for row := 0; row < len(x); row += keys {
		ofY, ofDX := a.softMaxBounds(z[row:][:keys], allExactly(dy[row:][:keys]), c.scale)
		y, dx = append(y, ofY...), append(dx, ofDX...)
	}
	return y, dx
}

// lossRow is a kept row's cross-entropy and log-sum-exp, and the two parts of its gradient for the scaled logits.
type lossRow struct {
	loss, lse   inexact
	ofLoss, ofZ []inexact
}

func (a arithmetic) lossRow(c lossCase, row int, x []float64) (r lossRow) {
	n := len(x)
	// The argument of a tanh has four roundings, which move it by no more than as many, and its own formula has eight.
	tanh := func(j int) inexact { return a.round(exactly(math.Tanh(c.scale*x[j]/c.cap)), 12) }
	z := inexacts(n, func(j int) inexact {
		if c.cap != 0 {
			return a.mul(tanh(j), exactly(c.cap))
		}
		return scaledLogit(x[j], c.scale)
	})
	s := a.softMax(z)
	r.lse = a.add(a.round(exactly(s.shift), 2), s.logSum)
	if c.lse != nil { // the kernel is given it rounded
		r.lse = a.round(exactly(c.lse[row]), 1)
		r.lse.err += inFloat64.softMax(z).logSum.err
		s = a.exponentiated(z, r.lse)
		s.p, s.logP = s.terms, s.shifted
	}
	q := inexacts(n, func(j int) inexact {
		target := truth(c.labels != nil && c.labels[row] == j)
		if c.labels == nil {
			target = c.probabilities[row*n+j]
		}
		smoothed := a.add(a.scaled(exactly(target), 1-c.smoothing), a.round(exactly(c.smoothing/float64(n)), 1))
		return a.mul(smoothed, exactly(c.weight(j)))
	})
	mass := a.sum(n, func(j int) inexact { return q[j] })
	// The label's term, Σq·log S and Σq·(z − m) are computed apart, and have one sign. Joining them takes three steps.
	r.loss = a.round(a.dot(q, s.logP).negated(), 3)
	slope := func(j int) inexact {
		if c.cap == 0 {
			return exactly(1)
		}
		return a.sub(exactly(1), a.mul(tanh(j), tanh(j)))
	}
	// A kernel applies the upstream gradient, the scale and the norm to each side before it subtracts.
	const factors = 6
	r.ofLoss = inexacts(n, func(j int) inexact {
		return a.mul(a.sub(a.round(a.mul(mass, s.p[j]), factors), a.round(q[j], factors)), slope(j))
	})
	r.ofZ = inexacts(n, func(j int) inexact {
		return a.mul(a.round(a.mul(a.scaled(r.lse, 2*c.zLoss), s.p[j]), factors), slope(j))
	})
	return r
}

// lossBounds is for the loss, the z-loss and the log-sum-exp, and gives the gradient as well.
func (a arithmetic) lossBounds(c lossCase) (outputs [3][]float64, dx []inexact) {
	x, n := floats(c.logits), c.classes()
	rows := len(x) / n
	norm, zNorm := c.norms(rows)
	loss, zLoss, lse := make([]inexact, rows), make([]inexact, rows), make([]inexact, rows)
	dx = make([]inexact, len(x))
	for row := range rows {
		if c.labels != nil && c.labels[row] == c.ignore {
			continue
		}
		r, outer := a.lossRow(c, row, x[row*n:][:n]), c.scale
		if c.upstream != nil {
			outer *= c.upstream[row%len(c.upstream)]
		}
		lse[row], zLoss[row] = r.lse, a.scaled(a.scaled(a.mul(r.lse, r.lse), c.zLoss), zNorm)
		loss[row] = a.add(a.scaled(r.loss, norm), zLoss[row])
		for j := range n {
			dx[row*n+j] = a.add(a.mul(r.ofLoss[j], exactly(outer*norm)), a.mul(r.ofZ[j], exactly(outer*zNorm)))
		}
	}
	reduced := func(values []inexact) []float64 {
		if c.reduction == ops.ReduceNone {
			return errorsOf(values)
		}
		// Every back end adds the rows in float64.
		return []float64{a.round(inFloat64.sum(rows, func(i int) inexact { return values[i] }), 1).err}
	}
	return [3][]float64{reduced(loss), reduced(zLoss), errorsOf(lse)}, dx
}

// linearLossBounds is for the loss and the gradients of x, w and the bias. The logits are exact, and their gradient is stored.
func (a arithmetic) linearLossBounds(c linearLossCase) [][]float64 {
	outputs, dz := a.lossBounds(c.lossCase)
	head := headCase{rows: len(c.labels), classes: c.classes(), hidden: c.hidden, x: c.x, w: c.w, bias: c.bias}
	return append(outputs[:1:1], a.headBounds(head, dz)...)
}

// accumulated doubles the bounds of sums on tensor cores, which truncate where other adders round.
func (a arithmetic) accumulated(sums []inexact) []inexact {
	if !a.onGPU || !isHalf(a.dt) {
		return sums
	}
	return inexacts(len(sums), func(i int) inexact { return inexact{sums[i].v, 2 * sums[i].err} })
}

// divergenceBounds is for the loss and both gradients. The loss is the difference of two sums, so its error is theirs.
func (a arithmetic) divergenceBounds(student, teacher, weights []float64, scale float64) (bounds [3][]float64) {
	n := len(student) / len(weights)
	for row, weight := range weights {
		softMax := func(logits []float64) softened {
			return a.softMax(inexacts(n, func(j int) inexact { return scaledLogit(logits[row*n+j], scale) }))
		}
		q, p, factor := softMax(student), softMax(teacher), weight*scale
		loss := a.sub(a.dot(p.p, p.logP), a.dot(p.p, q.logP))
		bounds[0] = append(bounds[0], loss.err)
		for j := range n {
			bounds[1] = append(bounds[1], a.sub(a.scaled(q.p[j], factor), a.scaled(p.p[j], factor)).err)
			bounds[2] = append(bounds[2], a.scaled(a.mul(p.p[j], a.sub(a.sub(p.logP[j], q.logP[j]), loss)), factor).err)
		}
	}
	return bounds
}

// scores are those of one query, or −Inf where hidden. A GPU takes them to base 2 before the shift, which is two more roundings.
func (a arithmetic) scores(c attentionCase, row int, query []inexact, key func(j int) []inexact, scale float64) []inexact {
	b, h, i := row/c.queries/c.heads, row/c.queries%c.heads, row%c.queries
	last := map[string]int{"": c.keys, "top left": i, "bottom right": i + c.keys - c.queries}[c.causal]
	return inexacts(c.keys, func(j int) inexact {
		if j > last || c.hideShape != nil && c.hide[broadcastAt(c.hideShape, b, h, i, j)] > 0 {
			return exactly(-inf)
		}
		s := a.scaled(a.dot(query, key(j)), scale)
		if c.addShape != nil {
			s = a.add(s, exactly(c.add[broadcastAt(c.addShape, b, h, i, j)]))
		}
		return a.round(s, 2)
	})
}

// attentionBounds is for the output and the gradients of q, k and v. The backward pass reads the output as it was stored.
func (a arithmetic) attentionBounds(c attentionCase) (bounds [4][]float64) {
	scale := cmp.Or(c.scale, 1/math.Sqrt(float64(c.dim)))
	q, k, v, upstream := allExactly(c.q), allExactly(c.k), allExactly(c.v), allExactly(c.upstream)
	sums := [4][]summands{make([]summands, len(q)), make([]summands, len(q)), make([]summands, len(k)), make([]summands, len(k))}
	mix := func(sums []summands, weight inexact, row []inexact) {
		weight = a.onTensorCores(weight)
		for d := 0; d < len(row) && !weight.isZero(); d++ {
			sums[d].include(a.mul(weight, row[d]))
		}
	}
	for row := range len(q) / c.dim {
		own, first := row*c.dim, row/c.queries/(c.heads/c.keyHeads)*c.keys*c.dim
		query, dOut := q[own:][:c.dim], upstream[own:][:c.dim]
		key := func(j int) []inexact { return k[first+j*c.dim:][:c.dim] }
		val := func(j int) []inexact { return v[first+j*c.dim:][:c.dim] }
		s := a.softMax(a.scores(c, row, query, key, scale))
		for j, p := range s.p {
			mix(sums[0][own:], p, val(j))
		}
		delta := a.dot(dOut, inexacts(c.dim, func(d int) inexact { return a.stored(a.total(sums[0][own+d])) }))
		for j, p := range s.p {
			if p.isZero() {
				continue
			}
			// A GPU saves the shift and log S as one number, whose roundings reach p.
			p = a.round(p, math.Abs(s.shift)+4*s.logSum.v)
			dScore := a.mul(p, a.sub(a.dot(dOut, val(j)), delta))
			mix(sums[1][own:], dScore, key(j))
			mix(sums[2][first+j*c.dim:], dScore, query)
			mix(sums[3][first+j*c.dim:], p, dOut)
		}
	}
	for i, factor := range [...]float64{1, scale, scale, 1} {
		bounds[i] = errorsOf(inexacts(len(sums[i]), func(j int) inexact { return a.scaled(a.total(sums[i][j]), factor) }))
	}
	return bounds
}

// blockBounds is for the output and each gradient of an op, whose arguments are as for its reference.
func (a arithmetic) blockBounds(op blockOp, in [][]float64, dy []float64, rows, width int) [][]float64 {
	x, other := allExactly(in[0]), allExactly(in[len(in)-1])
	each := func(f func(i int) inexact) []float64 { return errorsOf(inexacts(len(x), f)) }
	none := make([]float64, len(x))
	switch op.name {
	case "RMSNorm", "LayerNorm":
		return a.normBounds(op.name == "LayerNorm", in, allExactly(dy), width)
	case "GELU":
		return [][]float64{
			each(func(i int) inexact { return a.gelu(x[i].v).value }),
			each(func(i int) inexact { return a.mul(a.gelu(x[i].v).slope, exactly(dy[i])) }),
		}
	case "SwiGLU":
		return [][]float64{
			each(func(i int) inexact { return a.mul(a.silu(x[i].v).value, other[i]) }),
			each(func(i int) inexact { return a.mul(a.mul(a.silu(x[i].v).slope, other[i]), exactly(dy[i])) }),
			each(func(i int) inexact { return a.mul(a.silu(x[i].v).value, exactly(dy[i])) }),
		}
	case "Add":
		return [][]float64{each(func(i int) inexact { return a.add(x[i], other[i]) }), none, none}
	case "Rotary":
		return [][]float64{a.rotaryBounds(in[0], rows, width), a.rotaryBounds(dy, rows, width)}
	default: // it only moves elements
		return [][]float64{none, none}
	}
}

// rotaryBounds takes each sine and cosine at its largest, so it serves both directions. The angles are
// computed in float64, with an exponent of up to ln 100 and so some eight roundings, and are below 3 + rows.
func (a arithmetic) rotaryBounds(x []float64, rows, width int) []float64 {
	factor := a.round(inexact{1, 8 * inFloat64.unit * float64(3+rows)}, 1)
	return mapped(x, func(i int, v float64) float64 {
		partner := x[i/width*width+(i+width/2)%width]
		return a.add(a.mul(exactly(math.Abs(v)), factor), a.mul(exactly(math.Abs(partner)), factor)).err
	})
}

type activated struct{ value, slope inexact }

// activation is x times a symmetric distribution function, given its tail at −|x| and its density.
func (a arithmetic) activation(x float64, tail, density inexact) activated {
	below := tail
	if x > 0 {
		below = a.sub(exactly(1), tail)
	}
	return activated{a.mul(below, exactly(x)), a.round(a.add(below, a.mul(density, exactly(x))), 2)}
}

// gelu has the tail as exp(−x²/2) times a smooth factor, which is good to twelve roundings, or in a GPU's half types to 1e-5.
func (a arithmetic) gelu(x float64) activated {
	e := a.exp(a.round(exactly(-x*x/2), 2))
	factor := a.round(exactly(math.Erfc(math.Abs(x)/math.Sqrt2)/2/e.v), 12)
	if a.onGPU && isHalf(a.dt) {
		factor.err += 1e-5 * factor.v
	}
	f := a.activation(x, a.mul(e, factor), a.scaled(e, 1/math.Sqrt(2*math.Pi)))
	if a.onGPU && !isHalf(a.dt) { // CUDA's normcdf is good to five units in the last place of Φ, even near 1
		lost := a.round(exactly(math.Erfc(-x/math.Sqrt2)/2), 10).err
		f.value.err += lost * math.Abs(x)
		f.slope.err += lost
	}
	return f
}

func (a arithmetic) silu(x float64) activated {
	e := a.exp(exactly(-math.Abs(x)))
	larger := a.over(exactly(1), a.add(e, exactly(1)))
	smaller := a.mul(larger, e)
	density := a.mul(larger, smaller)
	if x > 0 { // the reference subtracts σ(x) from 1
		density.err += 3 * referenceUnit
	}
	return a.activation(x, smaller, density)
}

// normBounds takes the mean about a row's first element, as the kernels do.
func (a arithmetic) normBounds(centred bool, in [][]float64, dy []inexact, width int) [][]float64 {
	var y, dx []float64
	gain, dGain, dBias := allExactly(in[1]), make([]summands, width), make([]summands, width)
	mean := func(a arithmetic, term func(j int) inexact) inexact {
		return a.over(a.sum(width, term), exactly(float64(width)))
	}
	for at := 0; at < len(dy); at += width {
		x := allExactly(in[0][at:][:width])
		g := inexacts(width, func(j int) inexact { return a.mul(dy[at+j], gain[j]) })
		var meanG inexact
		if centred {
			offsets := inexacts(width, func(j int) inexact { return a.sub(x[j], x[0]) })
			centre := mean(a, func(j int) inexact { return offsets[j] })
			centre.err += mean(inFloat64, func(j int) inexact { return x[j] }).err // the reference's is about 0
			x = inexacts(width, func(j int) inexact { return a.sub(offsets[j], centre) })
			meanG = mean(a, func(j int) inexact { return g[j] })
		}
		root := a.sqrt(a.add(mean(a, func(j int) inexact { return a.mul(x[j], x[j]) }), a.round(exactly(testEpsilon), 1)))
		n := inexacts(width, func(j int) inexact { return a.over(x[j], root) })
		meanGN := mean(a, func(j int) inexact { return a.mul(g[j], n[j]) })
		for j := range width {
			y = append(y, a.add(a.mul(n[j], gain[j]), exactly(truth(centred)*in[len(in)-1][j])).err)
			// The CPU divides each term before it subtracts.
			dx = append(dx, a.sub(a.over(g[j], root), a.add(a.over(meanG, root), a.over(a.mul(n[j], meanGN), root))).err)
			dGain[j].include(a.mul(dy[at+j], n[j]))
			dBias[j].include(dy[at+j])
		}
	}
	totals := func(sums []summands) []float64 {
		return errorsOf(inexacts(width, func(j int) inexact { return a.total(sums[j]) }))
	}
	return [][]float64{y, dx, totals(dGain), totals(dBias)}
}
