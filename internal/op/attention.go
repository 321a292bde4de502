package op

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Attention is softmax(Scale·q·kᵀ)·v under some masks. Its operands are q, k, v, the masks and any dropout's seed.
type Attention struct {
	Scale float64
	// DefaultScale stands for a Scale of 1/√dim.
	DefaultScale bool
	Masking
	Dropout Dropout
	// LSE adds each query's log-sum-exp as a second result. Both then have the type that q is computed in.
	LSE bool
}

func (o Attention) Name() string {
	if o.LSE {
		return "ops.AttentionWithLSE"
	}
	return "ops.Attention"
}

func (o Attention) Define(in adapter.Operands) (adapter.Def, error) {
	q, sizes, err := attentionSizes(in)
	if err != nil {
		return adapter.Def{}, err
	}
	if o.DefaultScale {
		o.Scale, o.DefaultScale = 1/math.Sqrt(float64(sizes.Dim)), false
	}
	sizes.Scale = o.Scale
	m, err := o.layOut(in, 3, o.Scale, adapter.Operand{Dtype: q.Dtype, Shape: []int{sizes.Batch, sizes.Heads, sizes.Queries, sizes.Keys}})
	if err == nil && o.Dropout.Rate != 0 {
		err = o.Dropout.check(in, m.end)
	}
	if err != nil {
		return adapter.Def{}, err
	}
	def := adapter.Def{Op: o, Dtype: q.Dtype, Shape: withAxis(q.Shape, 3, sizes.ValueSize()), Saves: 2 * sizes.Rows(), Joint: true}
	if o.Sinks {
		def.Saves += sizes.Rows()
	}
	calls := attentionCalls{o, sizes, m}
	if o.LSE {
		out, lse := calls.results()
		def.Dtype, def.Shape, def.Results = q.Wide(), []int{lse.Offset + sizes.Rows() + def.Saves}, []adapter.Result{out, lse}
		def.Saves = 0 // they lie in the pack
	}
	def.Forward = func(a adapter.Args) kernel.Call { return calls.forward(a) }
	backward := adapter.Grad{Inputs: upTo(in.Len()), Output: true, Kernel: calls.backward}
	def.Grads = gradsOfFirst(3, backward)
	for _, backward.Of = range []int{m.biasAt, m.sinksAt} {
		if backward.Of != 0 {
			def.Grads = append(def.Grads, backward)
		}
	}
	return def, nil
}

// attentionCalls makes the calls of an op whose operands are checked.
type attentionCalls struct {
	Attention
	sizes kernel.AttentionArgs
	masks masks
}

// results are those of an op with LSE.
func (o attentionCalls) results() (out, lse adapter.Result) {
	s := &o.sizes
	out = result(0, []int{s.Batch, s.Heads, s.Queries, s.ValueSize()})
	lse = result(s.Rows()*s.ValueSize(), []int{s.Batch, s.Heads, s.Queries})
	out.Optional, lse.Optional = true, true
	return out, lse
}

func (o attentionCalls) forward(a adapter.Args) kernel.Attention {
	c := kernel.Attention{AttentionArgs: o.sizes, Out: a.Out, Saved: a.Saved}
	c.Q, c.K, c.V, c.Masks = a.In[0], a.In[1], a.In[2], o.masks.with(a.In)
	if o.Dropout.Rate != 0 {
		c.Dropout = o.Dropout.call(a.In[o.masks.end], kernel.Buffer{}, kernel.Buffer{})
	}
	if o.LSE {
		out, lse := o.results()
		c.Out, c.LSE, c.Saved = out.In(a.Out), lse.In(a.Out), a.Out.From(lse.Offset+c.Rows())
	}
	return c
}

func (o attentionCalls) backward(a adapter.Args) kernel.Call {
	c := kernel.AttentionGrad{Attention: o.forward(a), DOut: a.Upstream, DQ: a.Grads[0], DK: a.Grads[1], DV: a.Grads[2]}
	if o.LSE {
		out, lse := o.results()
		c.DOut, c.DLSE = out.In(a.Upstream), lse.In(a.Upstream)
	}
	if o.Sinks {
		c.DSinks = a.Grads[len(a.Grads)-1]
	}
	if o.Bias {
		c.DBias = a.Grads[3]
	}
	return c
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
	case len(q.Shape) != 4 || len(k.Shape) != 4 || len(v.Shape) != 4 || !slices.Equal(k.Shape[:3], v.Shape[:3]) ||
		k.Shape[0] != q.Shape[0] && k.Shape[0] != 1 || k.Shape[3] != q.Shape[3]:
		err = fmt.Errorf("q, k and v have shapes %v, %v and %v; want [batch heads queries dim], [batch keyHeads keys dim] and [batch keyHeads keys valueDim], "+
			"or a batch of 1 for both k and v", []int(q.Shape), []int(k.Shape), []int(v.Shape))
	case q.Shape[1]%k.Shape[1] != 0:
		err = fmt.Errorf("q has %d heads, which is no multiple of the %d of k", q.Shape[1], k.Shape[1])
	case q.Shape[3] > kernel.MaxHeadSize:
		err = fmt.Errorf("q has heads of size %d; want at most %d", q.Shape[3], kernel.MaxHeadSize)
	case v.Shape[3] > kernel.MaxHeadSize:
		err = fmt.Errorf("v has heads of size %d; want at most %d", v.Shape[3], kernel.MaxHeadSize)
	default:
		sizes = kernel.AttentionArgs{Batch: q.Shape[0], Heads: q.Shape[1], KeyHeads: k.Shape[1], Queries: q.Shape[2], Keys: k.Shape[2], Dim: q.Shape[3]}
		sizes.SharedKeys = k.Shape[0] != q.Shape[0]
		if v.Shape[3] != sizes.Dim {
			sizes.ValueDim = v.Shape[3]
		}
	}
	return q, sizes, err
}
