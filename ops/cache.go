package ops

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/internal/option"
	"github.com/fusegrad/fusegrad/internal/value"
)

// PageSize is the number of positions in a page of a [KVCache].
const PageSize = 64

var _ [kernel.PageSize]struct{} = [PageSize]struct{}{}

// KVCache holds the keys and values of one layer of attention, in pages. It belongs to no graph,
// so a graph for prompts and one for single tokens can share it, as long as they run by turns.
// A GPU keeps it from its first machine on, and copies it back when a machine that has run on it is closed.
type KVCache struct {
	name     string
	contents *tensor.Dense
}

// caches numbers them, since Gorgonia merges the inputs that have one name.
var caches atomic.Int64

// NewKVCache returns a cache of some pages, for keys and values with so many heads of size dim.
// They are stored as type dt, which may be a half type though they are float32.
func NewKVCache(dt tensor.Dtype, pages, heads, dim int) (*KVCache, error) {
	const name = "ops.NewKVCache"
	spec := value.Spec{Dtype: dt, Shape: []int{pages, heads, 2 * PageSize, dim}}
	switch {
	case !spec.Type().IsFloat():
		return nil, invalid(name, fmt.Errorf("the type is %s; want %s", value.Name(dt), value.FloatNames))
	case pages < 1 || heads < 1 || dim < 1 || dim > kernel.MaxHeadSize:
		return nil, invalid(name, fmt.Errorf("pages, heads and dim are %d, %d and %d; want each 1 or more, and dim at most %d", pages, heads, dim, kernel.MaxHeadSize))
	}
	memory, err := spec.AllocHost()
	if err != nil {
		return nil, invalid(name, err)
	}
	return &KVCache{fmt.Sprint("cache of keys and values ", caches.Add(1)), spec.Dense(memory)}, nil
}

func (c *KVCache) nodeBeside(q *Node) (*Node, error) {
	if _, err := adapter.DescribeFloat("q", q); err != nil {
		return nil, err
	}
	switch {
	case c == nil || c.contents == nil:
		return nil, errors.New("the cache is nil or empty; make one with NewKVCache")
	case q.Graph() == nil:
		return nil, errors.New("q is a constant outside any graph; add it to one with gorgonia.In")
	case slices.ContainsFunc(q.Graph().ByName(c.name), hasReaders):
		return nil, errors.New("this graph uses the cache already; give each layer its own")
	}
	return gorgonia.NewTensor(q.Graph(), c.contents.Dtype(), c.contents.Dims(), gorgonia.WithName(c.name),
		gorgonia.WithShape(c.contents.Shape()...), gorgonia.WithValue(c.contents.ShallowClone())), nil
}

func hasReaders(n *Node) bool { return len(native.Readers(n)) > 0 }

// Places says where the tokens of a [CachedAttention] belong. Its nodes are integers, and may change on every run.
type Places struct {
	// Positions is [batch, seq]: each token's place in its sequence, from 0.
	Positions *Node
	// Sequences is [batch, seq]: each token's row of Pages. A negative one marks padding, which
	// stores nothing and gives zeros. If it is nil, each entry of the batch is one sequence.
	Sequences *Node
	// Pages is [sequences, n]: position p lies in page Pages[sequence, p/PageSize]. Entries that no token sees may hold
	// anything, and sequences that begin alike may share pages. If it is nil, the batch divides the pages equally.
	Pages *Node
}

// CachedAttention stores each token's key and value in the cache, and returns the causal attention of its queries on
// its sequence, whose earlier positions this run or an earlier one must have stored. q and the result are
// [batch, heads, seq, dim], and k and v are [batch, keyHeads, seq, dim]. It has no gradient.
//
// A token's result is the same bit for bit in any batch, however its sequence was cut into runs, and on any number of threads.
//
// The options are [WithScale], [WithScoreCap], [WithSinks] and the left bound of [WithWindow]. A causal option changes nothing.
func CachedAttention(q, k, v *Node, cache *KVCache, at Places, opts ...MaskOption) (*Node, error) {
	name := op.CachedAttention{}.Name()
	var m option.Mask
	if err := option.Apply(&m, opts); err != nil {
		return nil, invalid(name, err)
	}
	if len(given(m.HideNode, m.AddNode, m.BiasNode, m.DocumentsNode, m.SeedNode)) > 0 || m.Shard.Op != "" {
		return nil, invalid(name, errors.New("it takes no mask, bias, documents, dropout or shard; only a scale, a cap, sinks and a window"))
	}
	contents, err := cache.nodeBeside(q)
	if err != nil {
		return nil, invalid(name, err)
	}
	attention := op.CachedAttention{
		DefaultScale: m.Scale == nil, Cap: m.Cap, Window: m.Behind,
		Sequences: at.Sequences != nil, Pages: at.Pages != nil, Sinks: m.SinksNode != nil,
	}
	if m.Scale != nil {
		attention.Scale = *m.Scale
	}
	return adapter.ApplyOp(attention, append([]*Node{q, k, v, contents, at.Positions}, given(at.Sequences, at.Pages, m.SinksNode)...)...)
}
