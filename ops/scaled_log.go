package ops

import (
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// logDef describes the logarithm of a ScaledSoftMax that holds whole rows, for when gorgonia.Log
// is applied to that. It is too rare to have kernels, so it is composed of those that there are.
func (m *masking) logDef(softMax adapter.Def, scale float64) *adapter.Def {
	shape := softMax.Shape
	with := func(a adapter.Args, calls func(maskedLog) kernel.Call) kernel.Call {
		return newMaskedLog(kernel.MaskedSoftMax{
			Lines: kernel.Along(shape, len(shape)-1), Masks: m.with(a.In[1:]), Scale: scale, X: a.In[0],
		}, calls)
	}
	log := &adapter.Def{
		Name: softMax.Name, Params: softMax.Params + " log", Dtype: softMax.Dtype, Shape: shape,
		Forward: func(a adapter.Args) kernel.Call {
			return with(a, func(l maskedLog) kernel.Call { return l.forward(a.Out) })
		},
	}
	for _, g := range softMax.Grads {
		log.Grads = append(log.Grads, adapter.Grad{Of: g.Of, Inputs: upTo(1 + len(m.nodes())), Kernel: func(a adapter.Args) kernel.Call {
			return with(a, func(l maskedLog) kernel.Call {
				if g.Of == 0 {
					return kernel.Sequence{l.backward(a.Upstream), kernel.Blend{A: scale, X: l.scores, Out: a.Grad}}
				}
				return kernel.Sequence{l.backward(a.Upstream), m.sumToMask(shape, l.scores, l.spare, a.Grad)}
			})
		}})
	}
	return log
}

// maskedLog is a masked softmax, with the working memory of its logarithm.
type maskedLog struct {
	kernel.MaskedSoftMax
	scores, visible, spare kernel.Buffer // like X
	rowZeros, rowSums      kernel.Buffer
}

func newMaskedLog(c kernel.MaskedSoftMax, calls func(maskedLog) kernel.Call) kernel.Call {
	const alignment = 64
	t, rows := c.X.Type, c.Count()
	whole, column := kernel.CeilDiv(c.X.Len, alignment)*alignment, kernel.CeilDiv(rows, alignment)*alignment
	return kernel.WithScratch((3*whole+2*column)*t.Size(), func(scratch kernel.Buffer) kernel.Call {
		s, n := scratch.As(t), c.X.Len
		return calls(maskedLog{
			MaskedSoftMax: c, scores: s.Slice(0, n), visible: s.Slice(whole, n), spare: s.Slice(2*whole, n),
			rowZeros: s.Slice(3*whole, rows), rowSums: s.Slice(3*whole+column, rows),
		})
	})
}

func (l maskedLog) largest() float64 {
	if l.X.Type == kernel.Float64 {
		return math.MaxFloat64
	}
	return math.MaxFloat32
}

func (l maskedLog) forward(y kernel.Buffer) kernel.Call {
	calls := kernel.Sequence{kernel.Blend{A: l.Scale, X: l.X, Out: l.scores}}
	if l.Add.Present() {
		calls = append(calls, l.expand(l.Add, l.spare), kernel.Blend{A: 1, B: 1, X: l.scores, Y: l.spare, Out: l.scores})
	}
	if l.Hide.Present() || l.Queries > 0 {
		calls = append(calls, l.setHiddenToMinusInf(l.hiding(), l.scores))
	}
	// A row of −Inf has a log-softmax of NaN, but probabilities of 0. Only at −Inf is −score − largest above 0.
	infinite := kernel.Mask{Buffer: l.scores}
	infinite.Broadcast, _ = kernel.NewBroadcast([]int{l.Outer, l.Length}, []int{l.Outer, l.Length})
	return append(calls,
		kernel.SoftMax{Lines: l.Lines, Scale: 1, Log: true, X: l.scores, Y: y},
		kernel.Fill{Value: -l.largest(), Dst: l.spare},
		kernel.Blend{A: -1, B: 1, X: l.scores, Y: l.spare, Out: l.scores},
		l.setHiddenToMinusInf(kernel.Masks{Hide: infinite}, y))
}

// backward sets scores to dy − p·Σdy, without the hidden places of dy.
func (l maskedLog) backward(dy kernel.Buffer) kernel.Call {
	probabilities := l.MaskedSoftMax
	probabilities.Y = l.visible
	return kernel.Sequence{
		l.clearHidden(l.hiding(), dy, l.scores),
		kernel.Reduce{Lines: l.Lines, X: l.scores, Y: l.rowSums},
		probabilities,
		kernel.MaskedSoftMaxGrad{Lines: l.Lines, Scale: 1, Y: probabilities.Y, DY: l.spare, Dot: l.rowSums, DX: l.spare},
		kernel.Blend{A: 1, B: 1, X: l.scores, Y: l.spare, Out: l.scores},
	}
}

func (l maskedLog) hiding() kernel.Masks { return kernel.Masks{Causal: l.Causal, Hide: l.Hide} }

func (l maskedLog) expand(m kernel.Mask, dst kernel.Buffer) kernel.Call {
	shape, strides := append([]int{l.Length}, m.Sizes[:m.Axes]...), append([]int{m.Step}, m.Strides[:m.Axes]...)
	slices.Reverse(shape)
	slices.Reverse(strides)
	return kernel.StridedCopy{Shape: shape, SrcStrides: strides, DstStrides: kernel.PackedStrides(shape), Src: m.From(m.Start), Dst: dst}
}

// clearHidden copies src to dst, with 0 in the hidden places. It leaves visible as 1 or 0, and spare as 0.
func (l maskedLog) clearHidden(masks kernel.Masks, src, dst kernel.Buffer) kernel.Call {
	return kernel.Sequence{
		kernel.Fill{Dst: l.spare}, kernel.Fill{Dst: l.rowZeros}, kernel.Fill{Value: 1, Dst: l.rowSums},
		kernel.MaskedSoftMax{Lines: l.Lines, Masks: masks, Scale: 1, X: l.spare, Peak: l.rowZeros, Sum: l.rowSums, Y: l.visible},
		kernel.MaskedSoftMaxGrad{Lines: l.Lines, Scale: 1, Y: l.visible, DY: src, Dot: l.rowZeros, DX: dst},
	}
}

// setHiddenToMinusInf gets there by overflow, since 0 times an infinity would be NaN in the other places.
func (l maskedLog) setHiddenToMinusInf(masks kernel.Masks, x kernel.Buffer) kernel.Call {
	return kernel.Sequence{
		l.clearHidden(masks, x, x),
		kernel.Fill{Value: -l.largest(), Dst: l.spare},
		kernel.Blend{A: l.largest(), B: 1, X: l.visible, Y: l.spare, Out: l.spare},
		kernel.Blend{A: 1, B: 2, X: x, Y: l.spare, Out: x},
	}
}
