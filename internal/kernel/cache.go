package kernel

import "fmt"

// PageSize is the number of positions in a page of a cache of keys and values.
const PageSize = 64

// MaxHeadGroup bounds the heads of queries that read one head of a cache.
const MaxHeadGroup = 1024

// CachedAttention stores the key and the value of each of Batch·Length tokens in Cache, and then sets Out
// to the attention of each token's queries on the positions of its sequence up to its own.
//
// Q and Out are Batch × Heads × Length × Dim, and K and V the same with KeyHeads. For each page and each
// head of keys, Cache holds PageSize × Dim values and then Dim × PageSize keys.
//
// The bits of a token's result must depend on nothing but its queries and what it sees: not on the other
// tokens, on where its pages lie, or on what else they hold.
type CachedAttention struct {
	Batch, Length, Heads, KeyHeads, Dim int
	Scale                               float64
	Cap                                 float64 // of the scores, or 0 for none
	Window                              int     // how many keys a query sees, its own included, or 0 for all

	Q, K, V, Cache, Out Buffer
	Sinks               Buffer // optional: a logit for each head

	// Positions has each token's place in its sequence.
	Positions Buffer
	// Sequences has each token's row of Pages, or a negative number for a token that is only padding,
	// which stores nothing and gives zeros. If it is absent, each entry of the batch is a sequence.
	Sequences Buffer
	// Pages has PagesEach pages for each sequence. If it is absent, they are those of Cache, in order.
	Pages     Buffer
	PagesEach int
}

func (c CachedAttention) dataType() Type { return c.Q.Type }

// PageElements is the size of one head's part of a page.
func (c *CachedAttention) PageElements() int { return 2 * PageSize * c.Dim }

// CachePages is the number of pages in Cache.
func (c *CachedAttention) CachePages() int { return c.Cache.Len / (c.KeyHeads * c.PageElements()) }

// FirstVisible is the first position that the query at some position sees.
func (c *CachedAttention) FirstVisible(position int) int {
	if c.Window == 0 {
		return 0
	}
	return max(position+1-c.Window, 0)
}

// SequenceCount is the number of sequences that have pages.
func (c *CachedAttention) SequenceCount() int {
	if c.Pages.Present() {
		return c.Pages.Len / c.PagesEach
	}
	return c.Batch
}

// PageError reports an entry of Pages that is no page of the cache.
func (c *CachedAttention) PageError(page int64, sequence, entry int) error {
	return fmt.Errorf("page %d, entry %d of sequence %d, is outside [0, %d)", page, entry, sequence, c.CachePages())
}
