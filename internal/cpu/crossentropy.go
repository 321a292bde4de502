package cpu

import (
	"math"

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
	state   []T
	weights []T
}

func newLoss[T simd.Float](p kernel.LossParams, in kernel.LossInputs, state kernel.Buffer) *loss[T] {
	return &loss[T]{p, in, kernel.Elements[T](state), kernel.Elements[T](in.Weights)}
}

func (l *loss[T]) sweep() kernel.Sweep {
	return kernel.Sweep{Lines: l.Lines(), Type: l.Logits.Type, Writes: true, Loss: true}
}

func (l *loss[T]) plane(p kernel.Plane) []T { return l.state[l.PlaneAt(p):][:l.Rows] }

func (l *loss[T]) total(t kernel.Total) *T { return &l.state[l.TotalAt(t)] }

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
	rows, weight, err := l.countKept()
	if err != nil {
		return err
	}
	clear(l.state)
	lossNorm, zNorm := l.norm(weight), l.norm(rows)
	*l.total(kernel.LossNorm), *l.total(kernel.ZLossNorm) = T(lossNorm), T(zNorm)

	e.sweep(l.sweep(), func(g *group[T]) {
		r, kept := l.openRow(g, c.DX)
		if !kept {
			return
		}
		r.forward()
		if r.dx.Present() {
			r.backward(c.Upstream)
		}
	})

	var sum, zSum float64
	losses := l.plane(kernel.RowLoss)
	for row, z := range l.plane(kernel.RowZLoss) {
		sum, zSum = sum+float64(losses[row]), zSum+float64(z)
		losses[row] += z
	}
	*l.total(kernel.TotalLoss) = T(weighted(lossNorm, sum) + zSum*zNorm)
	*l.total(kernel.TotalZLoss) = T(zSum * zNorm)
	return nil
}

func (e engine[T]) crossEntropyGrad(c kernel.CrossEntropyGrad) error {
	l := newLoss[T](c.LossParams, c.LossInputs, c.State)
	if _, _, err := l.countKept(); err != nil {
		return err
	}
	upstream := kernel.Elements[T](c.Upstream)
	e.sweep(l.sweep(), func(g *group[T]) {
		g.resident = false // it has but one pass
		if r, kept := l.openRow(g, c.DX); kept {
			r.backward(float64(upstream[g.first%len(upstream)]))
		}
	})
	return nil
}

// weighted is w·v, where no weight cancels an infinite v but keeps NaN.
func weighted(w, v float64) float64 {
	if w == 0 && math.IsInf(v, 0) {
		return 0
	}
	return w * v
}
