package op

import (
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// ScaledLogSoftMax is the logarithm of a [ScaledSoftMax] that holds whole rows.
// It is too rare to have kernels, so it is composed of those that there are.
type ScaledLogSoftMax ScaledSoftMax

func (o ScaledLogSoftMax) Name() string { return ScaledSoftMax(o).Name() }

func (o ScaledLogSoftMax) Define(in adapter.Operands) (adapter.Def, error) {
	x, m, err := ScaledSoftMax(o).check(in)
	if err != nil {
		return adapter.Def{}, err
	}
	grads := []adapter.Grad{{Inputs: upTo(in.Len()), Kernel: func(a adapter.Args) kernel.Call {
		return o.withScores(m, a, func(w logWork) kernel.Call {
			c := w.gradient(o.Scale, a.Upstream, a.Grad)
			if o.Cap == 0 {
				return c
			}
			return kernel.Sequence{c, ScaledSoftMax(o).throughCap(a.In[0], a.Grad)}
		})
	}}}
	if o.Bias {
		grads = append(grads, adapter.Grad{Of: m.biasAt, Inputs: upTo(in.Len()), Kernel: func(a adapter.Args) kernel.Call {
			return o.withScores(m, a, func(w logWork) kernel.Call {
				return kernel.Sequence{w.gradient(1, a.Upstream, w.scores), m.sumToBias(w.scores, w.spare, a.Grad)}
			})
		}})
	}
	if o.Sinks {
		grads = append(grads, adapter.Grad{Of: m.sinksAt, Inputs: upTo(in.Len()), Kernel: func(a adapter.Args) kernel.Call {
			return o.withScores(m, a, func(w logWork) kernel.Call {
				s := m.sinkSums()
				return kernel.Sequence{
					w.gradient(1, a.Upstream, w.scores),
					evaluate(w.sums, neg(mul(element(0), element(1))), laidOut{Buffer: w.sums}, laidOut{Buffer: w.peaks}),
					s.through(w.sums, []kernel.Buffer{w.spare, w.scores}, a.Grad),
				}
			})
		}})
	}
	return adapter.Def{
		Dtype: x.Dtype, Shape: x.Shape, Grads: grads,
		Forward: func(a adapter.Args) kernel.Call {
			return o.withScores(m, a, func(w logWork) kernel.Call { return w.logs(a.Out) })
		},
	}, nil
}

// logWork is the working memory of a ScaledLogSoftMax, in the type that it is computed in.
type logWork struct {
	rows    kernel.Lines
	scores  kernel.Buffer // scaled and masked, with −Inf in the hidden places
	visible kernel.Buffer // 1 or 0
	spare   kernel.Buffer
	sinks   kernel.Mask
	// These have one number for each row.
	sums, peaks, logSums kernel.Buffer
}

var minusInf = constant(math.Inf(-1))

// withScores fills in the scores and which are visible, for a call that follows.
func (o ScaledLogSoftMax) withScores(m masks, a adapter.Args, then func(logWork) kernel.Call) kernel.Call {
	x, masks, rows := a.In[0], m.with(a.In), m.rows()
	return withScratch(x.Type.Compute(), []int{x.Len, x.Len, x.Len, rows.Outer, rows.Outer, rows.Outer}, func(scratch []kernel.Buffer) kernel.Call {
		w := logWork{rows, scratch[0], scratch[1], scratch[2], masks.Sinks, scratch[3], scratch[4], scratch[5]}
		score, operands := mul(element(1), constant(o.Scale)), []laidOut{{Buffer: w.visible}, {Buffer: x}}
		if o.Cap != 0 {
			score = mul(ScaledSoftMax(o).tanhOf(element(1)), constant(o.Cap))
		}
		for _, added := range []kernel.Mask{masks.Add, masks.Bias} {
			if added.Present() {
				score, operands = add(score, element(len(operands))), append(operands, overRows(added, rows))
			}
		}
		return kernel.Sequence{
			// The softmax of zeros, with a peak of 0 and a sum of 1, is 1 in each visible place.
			kernel.Fill{Dst: w.spare}, kernel.Fill{Dst: w.peaks}, kernel.Fill{Value: 1, Dst: w.sums},
			kernel.MaskedSoftMax{
				Lines: rows, Masks: kernel.Masks{Bounds: masks.Bounds, Hide: masks.Hide}, Scale: 1,
				X: w.spare, Peak: w.peaks, Sum: w.sums, Y: w.visible,
			},
			evaluate(w.scores, where(element(0), score, minusInf), operands...),
			then(w),
		}
	})
}

func overRows(m kernel.Mask, rows kernel.Lines) laidOut {
	shape := append([]int{rows.Length}, m.Sizes[:m.Axes]...)
	strides := append([]int{m.Step}, m.Strides[:m.Axes]...)
	slices.Reverse(shape)
	slices.Reverse(strides)
	return laidOut{m.From(m.Start), kernel.Layout{Shape: shape, Strides: strides}}
}

// logs is the log-softmax of the scores. A row of −Inf has one of NaN, but probabilities of 0.
func (w logWork) logs(y kernel.Buffer) kernel.Call {
	calls := kernel.Sequence{kernel.SoftMax{Lines: w.rows, Scale: 1, Log: true, X: w.scores, Y: w.spare}}
	score, log, operands := element(0), element(1), []laidOut{{Buffer: w.scores}, {Buffer: w.spare}}
	if w.sinks.Present() { // what the sink takes of the probability is sigmoid(sink − L)
		calls = append(calls, kernel.LogSumExp{Lines: w.rows, X: w.scores, Max: w.peaks, Sum: w.sums, Y: w.logSums})
		log = sub(log, apply(kernel.Softplus, sub(element(2), element(3))))
		operands = append(operands, overRows(w.sinks, w.rows), laidOut{w.logSums, w.eachRow()})
	}
	return append(calls, evaluate(y, where(combine(kernel.Equal, score, minusInf), minusInf, log), operands...))
}

func (w logWork) eachRow() kernel.Layout {
	return kernel.Layout{Shape: []int{w.rows.Outer, w.rows.Length}, Strides: []int{1, 0}}
}

// gradient sets dx to factor·(dy − p·Σdy), without the hidden places of dy. It leaves Σdy in sums, and any sinks' probabilities in peaks.
func (w logWork) gradient(factor float64, upstream, dx kernel.Buffer) kernel.Call {
	dy, p, sum := element(0), element(1), element(2)
	softMax := kernel.MaskedSoftMax{Lines: w.rows, Scale: 1, X: w.scores, Y: w.spare}
	if w.sinks.Present() {
		softMax.Sinks, softMax.SinkShares = w.sinks, w.peaks
	}
	return kernel.Sequence{
		softMax,
		evaluate(w.scores, where(element(1), dy, constant(0)), laidOut{Buffer: upstream}, laidOut{Buffer: w.visible}),
		kernel.Reduce{Lines: w.rows, X: w.scores, Y: w.sums},
		evaluate(dx, mul(sub(dy, where(p, mul(p, sum), constant(0))), constant(factor)),
			laidOut{Buffer: w.scores}, laidOut{Buffer: w.spare}, laidOut{w.sums, w.eachRow()}),
	}
}
