package op

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// CachedAttention is a [kernel.CachedAttention]. Its operands are q, k, v, the cache, the positions, and then
// those that it names, in their order here. It writes to the cache, which is [pages, keyHeads, 2·PageSize, dim].
// To run it again stores the same, so a pass may do that.
type CachedAttention struct {
	Scale float64
	// DefaultScale stands for a Scale of 1/√dim.
	DefaultScale bool
	Cap          float64
	Window       int

	Sequences, Pages, Sinks bool
}

func (CachedAttention) Name() string { return "ops.CachedAttention" }

// UpdatedOperand tells a machine that the cache must stay on its device, and changes there.
func (CachedAttention) UpdatedOperand() int { return 3 }

const cachedOperands = 5 // that are always there

func (o CachedAttention) Define(in adapter.Operands) (adapter.Def, error) {
	q, c, err := cachedSizes(in)
	if err == nil {
		err = o.checkPlaces(in, q, &c)
	}
	if err != nil {
		return adapter.Def{}, err
	}
	if o.DefaultScale {
		o.Scale, o.DefaultScale = 1/math.Sqrt(float64(c.Dim)), false
	}
	c.Scale, c.Cap, c.Window = o.Scale, o.Cap, o.Window
	return adapter.Def{Op: o, Dtype: q.Dtype, Shape: q.Shape, Forward: func(a adapter.Args) kernel.Call {
		c, rest := c, a.In[cachedOperands:]
		c.Q, c.K, c.V, c.Cache, c.Positions, c.Out = a.In[0], a.In[1], a.In[2], a.In[3], a.In[4], a.Out
		if o.Sequences {
			c.Sequences, rest = rest[0], rest[1:]
		}
		if o.Pages {
			c.Pages, rest = rest[0], rest[1:]
		}
		if o.Sinks {
			c.Sinks = rest[0]
		}
		return c
	}}, nil
}

func cachedSizes(in adapter.Operands) (q adapter.Operand, c kernel.CachedAttention, err error) {
	q, s, err := attentionSizes(in)
	cache, cacheErr := in.Float(3, "the cache")
	switch err = cmp.Or(err, cacheErr); {
	case err != nil:
	case s.SharedKeys || s.Keys != s.Queries || s.ValueSize() != s.Dim:
		err = fmt.Errorf("q has shape %v, and v %v; want k and v of the same tokens as q, with heads of the same size",
			[]int(q.Shape), []int{s.KeyBatch(), s.KeyHeads, s.Keys, s.ValueSize()})
	case s.Heads/s.KeyHeads > kernel.MaxHeadGroup:
		err = fmt.Errorf("q has %d heads for each of k; want at most %d", s.Heads/s.KeyHeads, kernel.MaxHeadGroup)
	case cache.Shape[1] != s.KeyHeads || cache.Shape[3] != s.Dim:
		err = fmt.Errorf("k has %d heads of size %d, and the cache %d of size %d", s.KeyHeads, s.Dim, cache.Shape[1], cache.Shape[3])
	case cache.Wide() != q.Wide():
		err = fmt.Errorf("q has type %v, and the cache %v; want float64 for both or for neither", q.Dtype, cache.Dtype)
	default:
		c = kernel.CachedAttention{Batch: s.Batch, Length: s.Queries, Heads: s.Heads, KeyHeads: s.KeyHeads, Dim: s.Dim, PagesEach: cache.Shape[0]}
	}
	return q, c, err
}

// checkPlaces is given the whole cache as c.PagesEach, and leaves a sequence's share there.
func (o CachedAttention) checkPlaces(in adapter.Operands, q adapter.Operand, c *kernel.CachedAttention) error {
	if err := perToken(in, cachedOperands-1, "Positions", c); err != nil {
		return err
	}
	next := cachedOperands
	if o.Sequences {
		if err := perToken(in, next, "Sequences", c); err != nil {
			return err
		}
		next++
	}
	switch {
	case o.Pages:
		pages, err := indices(in, next, "Pages")
		if err != nil {
			return err
		}
		if len(pages.Shape) != 2 || !o.Sequences && pages.Shape[0] != c.Batch {
			return fmt.Errorf("%s; want [sequences pages], and without Sequences a row for each of the batch of %d", describe(pages), c.Batch)
		}
		c.PagesEach = pages.Shape[1]
		next++
	case c.PagesEach < c.Batch:
		return fmt.Errorf("the cache has %d pages for a batch of %d; want at least one for each", c.PagesEach, c.Batch)
	default:
		c.PagesEach /= c.Batch
	}
	if !o.Sinks {
		return nil
	}
	sinks, err := in.Float(next, "sinks")
	if err == nil && (!q.GoesWith(sinks.Dtype) || !slices.Equal(sinks.Shape, []int{c.Heads})) {
		err = fmt.Errorf("%s; want %s [%d]", describe(sinks), q.Companions(), c.Heads)
	}
	return err
}

func perToken(in adapter.Operands, i int, name string, c *kernel.CachedAttention) error {
	o, err := indices(in, i, name)
	if want := (tensor.Shape{c.Batch, c.Length}); err == nil && !value.SameLayout(o.Shape, want) {
		err = fmt.Errorf("%s; want %v, a number for each token", describe(o), []int(want))
	}
	return err
}
