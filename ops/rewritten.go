package ops

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// A rewrite cannot tell a mask from a learnt bias, nor targets from a teacher that is trained
// too. So there these get gradients, which cost nothing unless they are asked for.

// sumToMask sums full, the gradient of scores of some shape, along the axes on which the additive
// mask is broadcast. It overwrites full, and spare, which is as large.
func (m *masking) sumToMask(shape []int, full, spare, grad kernel.Buffer) kernel.Call {
	var calls kernel.Sequence
	shape, mask := slices.Clone(shape), m.AddNode.Shape()
	for axis, missing := 0, len(shape)-len(mask); axis < len(shape); axis++ {
		if shape[axis] > 1 && (axis < missing || mask[axis-missing] == 1) {
			lines := kernel.Along(shape, axis)
			calls = append(calls, kernel.Reduce{Lines: lines, X: full, Y: spare.Slice(0, lines.Count())})
			shape[axis], full, spare = 1, spare.Slice(0, lines.Count()), full
		}
	}
	return append(calls, kernel.Copy{Src: full, Dst: grad})
}

// withPair lends two buffers of n elements.
func withPair(t kernel.Type, n int, call func(first, second kernel.Buffer) kernel.Call) kernel.Call {
	const alignment = 64
	apart := (n + alignment - 1) / alignment * alignment
	return kernel.WithScratch(2*apart*t.Size(), func(scratch kernel.Buffer) kernel.Call {
		return call(scratch.As(t).Slice(0, n), scratch.As(t).Slice(apart, n))
	})
}

func (m *masking) softMaxMaskGrad(shape []int) adapter.Grad {
	return adapter.Grad{Of: len(m.nodes()), Output: true, Kernel: func(a adapter.Args) kernel.Call {
		return withPair(a.Out.Type, a.Out.Len, func(full, spare kernel.Buffer) kernel.Call {
			return kernel.Sequence{
				kernel.MaskedSoftMaxGrad{Lines: kernel.Along(shape, len(shape)-1), Scale: 1, Y: a.Out, DY: a.Upstream, DX: full},
				m.sumToMask(shape, full, spare, a.Grad),
			}
		})
	}}
}

// attentionMaskGrad has to hold the scores. Every query head has its own keys.
func (m *masking) attentionMaskGrad(c kernel.AttentionGrad, grad kernel.Buffer) kernel.Call {
	shape := []int{c.Batch, c.Heads, c.Queries, c.Keys}
	rows := kernel.Along(shape, 3)
	dots := func(a, b, out kernel.Buffer) kernel.Call {
		return kernel.MatMul{Batch: c.Batch * c.Heads, M: c.Queries, N: c.Keys, K: c.Dim, TransB: true, A: a, B: b, C: out}
	}
	return withPair(c.Q.Type, rows.Size(), func(scores, p kernel.Buffer) kernel.Call {
		return kernel.Sequence{
			dots(c.Q, c.K, scores), kernel.MaskedSoftMax{Lines: rows, Masks: c.Masks, Scale: c.Scale, X: scores, Y: p},
			dots(c.DOut, c.V, scores), kernel.MaskedSoftMaxGrad{Lines: rows, Scale: 1, Y: p, DY: scores, DX: scores},
			m.sumToMask(shape, scores, p, grad),
		}
	})
}

// targetsGrad is −upstream·log p, for a loss that is summed or not reduced. logits may be grad.
// If upstream is absent, it is constant.
func (l *crossEntropy) targetsGrad(logits, upstream kernel.Buffer, constant float64, grad kernel.Buffer) kernel.Call {
	return kernel.WithScratch(grad.Bytes(), func(scratch kernel.Buffer) kernel.Call {
		logs := scratch.As(grad.Type)
		calls := kernel.Sequence{kernel.SoftMax{Lines: kernel.Lines{Outer: l.Rows, Length: l.Classes, Inner: 1}, Scale: 1, Log: true, X: logits, Y: logs}}
		if !upstream.Present() {
			return append(calls, kernel.Blend{A: -constant, X: logs, Out: grad})
		}
		return append(calls,
			kernel.MatMul{Batch: upstream.Len, M: 1, K: 1, N: grad.Len / upstream.Len, A: upstream, B: logs, C: grad},
			kernel.Blend{A: -1, X: grad, Out: grad})
	})
}
