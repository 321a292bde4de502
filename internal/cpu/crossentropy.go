package cpu

import (
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Every form of the loss is one formula. A row's target puts weight h on its
// label and q[c] on each class c, from smoothing or given probabilities:
//
//	loss = −h·log p[label] − Σ q[c]·log p[c]
//	dz   = (h + Σq)·p − h·[c = label] − q

// loss is one call's view of its operands.
type loss[T simd.Float] struct {
	kernel.LossParams
	kernel.LossInputs
	state, totals, weights []T
	exactNorm              float64 // if this call has counted the rows
	gain                   float64 // since Gain would copy the parameters for each row
	short                  bool    // a group has many rows, not one
}

func newLoss[T simd.Float](p kernel.LossParams, in kernel.LossInputs, state kernel.Buffer) loss[T] {
	l := loss[T]{LossParams: p, LossInputs: in, state: kernel.Elements[T](state), weights: kernel.Elements[T](in.Weights), gain: p.Gain()}
	l.totals, l.short = l.state[p.TotalAt(0):], l.hasShortRows()
	return l
}

func (l *loss[T]) partition() partition {
	problem := writing(l.Lines(), l.Logits)
	if l.short {
		return partitionOf(problem, plan{resident: l.Logits.Type.IsHalf()})
	}
	problem.Loss = true
	return partitionOf(problem, planFor(problem))
}

func (l *loss[T]) plane(p kernel.Plane) []T { return l.state[l.PlaneAt(p):][:l.Rows] }

func (l *loss[T]) at(p kernel.Plane, row int) *T { return &l.state[int(p)*l.Rows+row] }

func (l *loss[T]) total(t kernel.Total) *T { return &l.totals[t] }

func (l *loss[T]) indexed() bool { return l.Labels.Type.IsIndex() }

func (l *loss[T]) ignores(row int) bool { return l.indexed() && l.Labels.Index(row) == l.Ignore }

func (l *loss[T]) weight(class int) float64 {
	if l.weights == nil {
		return 1
	}
	return float64(l.weights[class])
}

// countKept checks the labels, before anything is overwritten, and returns the
// number and the total weight of the rows that count.
func (l *loss[T]) countKept() (rows, weight float64, err error) {
	if !l.indexed() {
		return float64(l.Rows), float64(l.Rows), nil
	}
	for row := range l.Rows {
		label := l.Labels.Index(row)
		if label == l.Ignore {
			continue
		}
		if label < 0 || label >= int64(l.Classes) {
			return 0, 0, kernel.IndexError{Noun: "label", Value: label, Row: row, Choices: l.Classes}
		}
		rows, weight = rows+1, weight+l.weight(int(label))
	}
	return rows, weight, nil
}

func (l *loss[T]) norm(count float64) float64 {
	switch {
	case l.Reduction != kernel.ReduceMean:
		return 1
	case count == 0:
		return 0
	default:
		return 1 / count
	}
}

func (e engine[T]) crossEntropy(c kernel.CrossEntropy) error {
	l := newLoss[T](c.LossParams, c.LossInputs, c.State)
	if c.Does(kernel.LossBegin) {
		rows, weight, err := l.countKept()
		if err != nil {
			return err
		}
		clear(l.state)
		if !l.SharesRows {
			weight, rows = l.norm(weight), l.norm(rows)
			l.exactNorm = weight
		}
		*l.total(kernel.LossNorm), *l.total(kernel.ZLossNorm) = T(weight), T(rows)
		if l.SharesClasses {
			*l.total(kernel.SmoothedMass) = T(l.smoothedMass())
		}
	}
	if c.Does(kernel.LossRows) {
		forGroups(e, l.partition(), crossEntropyBody[T]{l, c.DX, c.Upstream})
	}
	if c.Does(kernel.LossEnd) {
		l.reduce()
	}
	switch c.Only {
	case kernel.LossInvert:
		for _, count := range []*T{l.total(kernel.LossNorm), l.total(kernel.ZLossNorm)} {
			*count = T(l.norm(float64(*count)))
		}
	case kernel.LossRebase:
		l.rebaseRows()
	case kernel.LossMerge:
		l.mergeRows()
	}
	return nil
}

type crossEntropyBody[T simd.Float] struct {
	loss[T]
	dx       kernel.Buffer
	upstream float64
}

func (c *crossEntropyBody[T]) RunGroup(g *group[T]) {
	if c.short {
		s := c.openShortRows(g)
		exps := s.forward()
		if c.dx.Present() {
			s.backward(exps, c.dx, func(int) float64 { return c.upstream })
		}
		return
	}
	r, kept := c.openRow(g, c.dx)
	if !kept {
		return
	}
	r.forward()
	if c.dx.Present() {
		r.backward(c.upstream)
	}
}

// lossNorm is the state's, before it was rounded.
func (l *loss[T]) lossNorm() float64 {
	if l.SharesRows {
		return float64(*l.total(kernel.LossNorm))
	}
	if l.exactNorm != 0 {
		return l.exactNorm
	}
	_, weight, _ := l.countKept() // the labels have passed
	return l.norm(weight)
}

func (l *loss[T]) reduce() {
	var sum, zSum float64
	losses, norm, zNorm := l.plane(kernel.RowLoss), l.lossNorm(), float64(*l.total(kernel.ZLossNorm))
	for row, z := range l.plane(kernel.RowZLoss) {
		// Each term takes the norm, since a sum may overflow where the mean does not.
		sum, zSum = sum+weighted(norm, float64(losses[row])), zSum+zNorm*float64(z)
		losses[row] += z
	}
	*l.total(kernel.TotalLoss), *l.total(kernel.TotalZLoss) = T(sum+zSum), T(zSum)
}

func (e engine[T]) crossEntropyGrad(c kernel.CrossEntropyGrad) {
	l := newLoss[T](c.LossParams, c.LossInputs, c.State)
	forGroups(e, l.partition(), crossEntropyGradBody[T]{l, c.DX, kernel.Elements[T](c.Upstream)})
}

type crossEntropyGradBody[T simd.Float] struct {
	loss[T]
	dx       kernel.Buffer
	upstream []T // one for each row, or one for all
}

func (c *crossEntropyGradBody[T]) RunGroup(g *group[T]) {
	upstream := func(row int) float64 { return float64(c.upstream[min(row, len(c.upstream)-1)]) }
	if c.short {
		s := c.openShortRows(g)
		s.backward(s.exponentials(), c.dx, upstream)
		return
	}
	g.resident = false // it has but one pass
	if r, kept := c.openRow(g, c.dx); kept {
		r.backward(upstream(r.row))
	}
}

// saveRow fills a row's planes. halfZ is half the label's shifted logit, and own the exponential of the whole.
func (l *loss[T]) saveRow(row int, shift T, h, halfZ, own float64, s rowSums) {
	var sum, logSum, miss float64
	if l.LSE.Present() {
		sum, miss = 1, -math.Expm1(2*halfZ)
	} else {
		sum = own + s.others
		// Log is much faster, and has digits to spare for float32 unless the sum is very near 1.
		logSum, miss = math.Log(sum), s.others/sum
		if sizeOf[T]() == 8 || sum < 1+1e-6 {
			logSum = math.Log1p(own - 1 + s.others)
		}
	}
	lse := l.gain*float64(shift) + logSum
	*l.at(kernel.RowLoss, row) = T(2*weighted(h, logSum/2-halfZ) + s.mass*logSum - s.targetZ)
	*l.at(kernel.RowZLoss, row) = T(weighted(l.ZLoss, lse*lse))
	*l.at(kernel.RowLSE, row), *l.at(kernel.RowShift, row), *l.at(kernel.RowSum, row) = T(lse), shift, T(sum)
	*l.at(kernel.RowMiss, row), *l.at(kernel.RowMass, row) = T(miss), T(s.mass)
}

// factors gives what multiplies a row's target, and what multiplies p apart from the label's weight.
func (l *loss[T]) factors(row int, upstream float64) (perLoss, perP float64) {
	outer := upstream * l.Scale
	perLoss = outer * float64(*l.total(kernel.LossNorm))
	return perLoss, perLoss*float64(*l.at(kernel.RowMass, row)) +
		outer*float64(*l.total(kernel.ZLossNorm))*weighted(2*l.ZLoss, float64(*l.at(kernel.RowLSE, row)))
}

// halfGap is (a − b)/2, which unlike a − b cannot overflow.
func halfGap(a, b float64) float64 { return a/2 - b/2 }

// sumBelowPeaks is the sum under p, a pass that is linear in x − a, in some unit. That is 1 unless a line's sum
// overflows, as it does beside the lowest finite number, which is a common mask.
func (g *group[T]) sumBelowPeaks(p *pass[T]) (sums []float64, unit float64) {
	const largeUnit = 0x1p40 // more than a row has classes
	sums = g.sum(p)
	if !slices.ContainsFunc(sums, func(sum float64) bool { return math.IsInf(sum, 0) }) {
		return sums, 1
	}
	shrunk := g.scratchOperand(shrunkArea)
	g.apply(&pass[T]{kernel: &g.Affine, x: p.x, out: shrunk, a: g.zeros[:], b: g.constant(&g.b, 1/largeUnit), c: g.zeros[:]})
	for i, peak := range p.a[:g.count] {
		g.c[i] = peak / largeUnit
	}
	p.x, p.a = shrunk, g.c[:]
	return g.sum(p), largeUnit
}

// weighted is w·v, where no weight cancels an infinite v but keeps NaN.
func weighted(w, v float64) float64 {
	if w == 0 && math.IsInf(v, 0) {
		return 0
	}
	return w * v
}
