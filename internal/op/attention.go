package op

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Attention is softmax(Scale·q·kᵀ)·v under some masks. Its operands are q, k, v and the masks.
type Attention struct {
	Scale float64
	// DefaultScale stands for a Scale of 1/√dim.
	DefaultScale bool
	Masking
}

func (Attention) Name() string { return "ops.Attention" }

func (o Attention) Define(in adapter.Operands) (adapter.Def, error) {
	q, sizes, err := attentionSizes(in)
	if err != nil {
		return adapter.Def{}, err
	}
	if o.DefaultScale {
		o.Scale, o.DefaultScale = 1/math.Sqrt(float64(sizes.Dim)), false
	}
	sizes.Scale = o.Scale
	m, err := o.layOut(in, 3, adapter.Operand{Dtype: q.Dtype, Shape: []int{sizes.Batch, sizes.Heads, sizes.Queries, sizes.Keys}})
	if err != nil {
		return adapter.Def{}, err
	}
	forward := func(a adapter.Args) kernel.Attention {
		c := kernel.Attention{AttentionArgs: sizes, Out: a.Out, Saved: a.Saved}
		c.Q, c.K, c.V, c.Masks = a.In[0], a.In[1], a.In[2], m.with(a.In)
		return c
	}
	backward := adapter.Grad{Inputs: upTo(in.Len()), Output: true, Kernel: func(a adapter.Args) kernel.Call {
		c := kernel.AttentionGrad{Attention: forward(a), DOut: a.Upstream, DQ: a.Grads[0], DK: a.Grads[1], DV: a.Grads[2]}
		if ofMask := optional(a.Grads, 3); ofMask.Present() {
			return kernel.Sequence{c, m.attentionAdditiveGrad(c, ofMask)}
		}
		return c
	}}
	grads := gradsOfFirst(3, backward)
	if o.Learnt && o.Add {
		backward.Of = m.addAt
		grads = append(grads, backward)
	}
	return adapter.Def{
		Op: o, Dtype: q.Dtype, Shape: q.Shape, Saves: 2 * sizes.Batch * sizes.Heads * sizes.Queries, Joint: true, Grads: grads,
		Forward: func(a adapter.Args) kernel.Call { return forward(a) },
	}, nil
}

func attentionSizes(in adapter.Operands) (q adapter.Operand, sizes kernel.AttentionArgs, err error) {
	q, qErr := in.Float(0, "q")
	k, kErr := in.Float(1, "k")
	v, vErr := in.Float(2, "v")
	err = errors.Join(qErr, kErr, vErr)
	switch {
	case err != nil:
	case k.Dtype != q.Dtype || v.Dtype != q.Dtype:
		err = fmt.Errorf("q, k and v have types %v, %v and %v; want one", q.Dtype, k.Dtype, v.Dtype)
	case len(q.Shape) != 4 || len(k.Shape) != 4 || !slices.Equal(k.Shape, v.Shape) || k.Shape[0] != q.Shape[0] || k.Shape[3] != q.Shape[3]:
		err = fmt.Errorf("q, k and v have shapes %v, %v and %v; want [batch heads queries dim], and twice [batch keyHeads keys dim]",
			[]int(q.Shape), []int(k.Shape), []int(v.Shape))
	case q.Shape[1]%k.Shape[1] != 0:
		err = fmt.Errorf("q has %d heads, which is no multiple of the %d of k", q.Shape[1], k.Shape[1])
	case q.Shape[3] > kernel.MaxHeadSize:
		err = fmt.Errorf("q has heads of size %d; want at most %d", q.Shape[3], kernel.MaxHeadSize)
	default:
		sizes = kernel.AttentionArgs{Batch: q.Shape[0], Heads: q.Shape[1], KeyHeads: k.Shape[1], Queries: q.Shape[2], Keys: k.Shape[2], Dim: q.Shape[3]}
	}
	return q, sizes, err
}

// attentionAdditiveGrad has to hold the scores. Every query head has its own keys.
func (l masks) attentionAdditiveGrad(c kernel.AttentionGrad, grad kernel.Buffer) kernel.Call {
	rows := l.rows()
	dots := func(a, b, out kernel.Buffer) kernel.Call {
		return kernel.MatMul{Batch: c.Batch * c.Heads, M: c.Queries, N: c.Keys, K: c.Dim, TransB: true, A: a, B: b, C: out}
	}
	return withScratch(c.Q.Type, []int{rows.Size(), rows.Size()}, func(scratch []kernel.Buffer) kernel.Call {
		scores, p := scratch[0], scratch[1]
		return kernel.Sequence{
			dots(c.Q, c.K, scores), kernel.MaskedSoftMax{Lines: rows, Masks: c.Masks, Scale: c.Scale, X: scores, Y: p},
			dots(c.DOut, c.V, scores), kernel.MaskedSoftMaxGrad{Lines: rows, Scale: 1, Y: p, DY: scores, DX: scores},
			l.sumToAdditive(scores, p, grad),
		}
	})
}
