package cpu

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// A sequence is cut into spans at fixed positions. Attention on each span is computed from nothing, and the
// spans are merged in order. So it changes no bit whether one task takes them all, or each has its own.
const (
	pageSize = kernel.PageSize
	spanSize = 4 * pageSize
	// runRows is how many queries of consecutive tokens go past a page while it is in the first-level cache.
	runRows = 8 * simd.PanelRows
)

// tokenRun is some consecutive tokens of the call that are consecutive in one sequence too.
type tokenRun struct{ first, count, sequence, position int }

// spanTask is the work of a run on one head of keys, over the spans [from, to).
type spanTask struct {
	tokenRun
	head, from, to int
	part           int // where among the plan's parts it leaves its result, or −1 if it has all the spans
}

// cachePlan is the scratch memory of one call.
type cachePlan struct {
	runs   []tokenRun
	tasks  []spanTask
	merges []spanTask // one for each group of tasks that leave parts
	parts  int
	keys   int // that the queries of one head see, in all
}

var cachePlans parallel.FreeList[cachePlan]

// pageOf is the page that holds a position of a sequence.
func pageOf(c *kernel.CachedAttention, sequence, position int) int64 {
	entry := sequence*c.PagesEach + position/pageSize
	if !c.Pages.Present() {
		return int64(entry)
	}
	return c.Pages.Index(entry)
}

// pageStart is where a head's part of the page that holds a position begins in the cache.
func pageStart(c *kernel.CachedAttention, sequence, position, head int) int {
	return (int(pageOf(c, sequence, position))*c.KeyHeads + head) * c.PageElements()
}

// headStart is where one of a token's heads begins, in a tensor with so many.
func headStart(c *kernel.CachedAttention, token, head, heads int) int {
	return ((token/c.Length*heads+head)*c.Length + token%c.Length) * c.Dim
}

// findRuns checks the tokens' places, and groups them. Padding is in runs of a negative sequence.
func (p *cachePlan) findRuns(c *kernel.CachedAttention) error {
	p.runs = p.runs[:0]
	longest, sequences := max(runRows/(c.Heads/c.KeyHeads), 1), c.SequenceCount()
	for token := range c.Batch * c.Length {
		sequence, position := int64(token/c.Length), c.Positions.Index(token)
		if c.Sequences.Present() {
			sequence = c.Sequences.Index(token)
		}
		switch {
		case sequence < 0:
			p.runs = append(p.runs, tokenRun{first: token, count: 1, sequence: -1})
			continue
		case sequence >= int64(sequences):
			return kernel.IndexError{Noun: "sequence", Value: sequence, Row: token, Choices: sequences}
		case position < 0 || position >= int64(c.PagesEach)*pageSize:
			return kernel.IndexError{Noun: "position", Value: position, Row: token, Choices: c.PagesEach * pageSize}
		}
		next := tokenRun{token, 1, int(sequence), int(position)}
		if n := len(p.runs); n > 0 && p.runs[n-1].count < longest && p.runs[n-1].leadsTo(next) {
			p.runs[n-1].count++
		} else {
			p.runs = append(p.runs, next)
		}
	}
	return nil
}

func (r tokenRun) leadsTo(next tokenRun) bool {
	return r.sequence == next.sequence && r.position+r.count == next.position
}

// checkPages looks only at the pages that a run sees.
func (r tokenRun) checkPages(c *kernel.CachedAttention) error {
	pages := int64(c.CachePages())
	for entry := c.FirstVisible(r.position) / pageSize; entry*pageSize < r.position+r.count; entry++ {
		if page := pageOf(c, r.sequence, entry*pageSize); page < 0 || page >= pages {
			return c.PageError(page, r.sequence, entry)
		}
	}
	return nil
}

// cut makes the tasks. A lone token has too few heads to occupy the workers, so it gets a task for each span.
func (p *cachePlan) cut(c *kernel.CachedAttention) error {
	p.tasks, p.merges, p.parts, p.keys = p.tasks[:0], p.merges[:0], 0, 0
	splits := parallel.Workers() > 1
	for _, run := range slices.Backward(p.runs) { // a prompt's longest first
		if run.sequence < 0 {
			continue
		}
		if err := run.checkPages(c); err != nil {
			return err
		}
		first, end := c.FirstVisible(run.position), run.position+run.count
		p.keys += run.count * (end - first)
		for head := range c.KeyHeads {
			whole := spanTask{run, head, first / spanSize, kernel.CeilDiv(end, spanSize), -1}
			if !splits || run.count > 1 || whole.to-whole.from == 1 {
				p.tasks = append(p.tasks, whole)
				continue
			}
			whole.part = p.parts
			p.merges = append(p.merges, whole)
			for span := whole.from; span < whole.to; span++ {
				p.tasks = append(p.tasks, spanTask{run, head, span, span + 1, p.parts})
				p.parts++
			}
		}
	}
	return nil
}

// cachedCall is a call with its plan. The body of each of its loops embeds it.
type cachedCall[T simd.Float] struct {
	kernel.CachedAttention
	*cachePlan
	e         engine[T]
	group     int // the heads of queries for one of keys
	pitch     int // between rows of sums: Dim, rounded up to whole panels
	partSpace []T
}

func (e engine[T]) cachedAttention(c kernel.CachedAttention) error {
	plan := cachePlans.Get()
	defer cachePlans.Put(plan)
	if err := plan.findRuns(&c); err != nil {
		return err
	}
	if err := plan.cut(&c); err != nil {
		return err
	}
	call := cachedCall[T]{CachedAttention: c, cachePlan: plan, e: e, group: c.Heads / c.KeyHeads}
	call.pitch = kernel.RoundUp(c.Dim, e.GEMM.Width)
	partLen := call.partLen(call.group)
	if plan.parts > 0 {
		space := borrow(plan.parts * partLen * sizeOf[T]())
		defer lentScratch.Put(space)
		call.partSpace = kernel.Elements[T](*space)
	}
	parallel.Loop(c.KeyHeads, kernel.CeilDiv(grain/8, c.Batch*c.Length*c.Dim), storeLoop[T]{call})
	if len(plan.tasks) > 0 {
		// A task reads its keys from memory, so far less arithmetic than a product's is worth a worker.
		parallel.LoopBy(len(plan.tasks), kernel.CeilDiv(grain*len(plan.tasks), plan.keys*c.Heads*c.Dim), spanLoop[T]{call})
	}
	if len(plan.merges) > 0 {
		parallel.Loop(len(plan.merges), kernel.CeilDiv(grain*len(plan.merges), plan.parts*partLen), mergeLoop[T]{call})
	}
	return nil
}

// storeLoop has an iteration for each head of keys, so of two tokens in one place the later always stays.
type storeLoop[T simd.Float] struct{ cachedCall[T] }

func (l *storeLoop[T]) Run(lo, hi int) {
	c, r := &l.CachedAttention, l.e.newRows()
	defer r.release()
	for head := lo; head < hi; head++ {
		for _, run := range l.runs {
			if run.sequence < 0 {
				l.clearOutput(run.first, head)
				continue
			}
			for i := range run.count {
				from, slot := headStart(c, run.first+i, head, c.KeyHeads), (run.position+i)%pageSize
				page := pageStart(c, run.sequence, run.position+i, head)
				r.narrow(c.Cache, r.read(0, c.V, from, c.Dim), span(page+slot*c.Dim, c.Dim))
				storeKey(r, c.Cache.From(page+pageSize*c.Dim+slot), r.read(0, c.K, from, c.Dim))
			}
		}
	}
}

func (l *storeLoop[T]) clearOutput(token, keyHead int) {
	for head := keyHead * l.group; head < (keyHead+1)*l.group; head++ {
		clear(kernel.Elements[byte](l.Out.Slice(headStart(&l.CachedAttention, token, head, l.Heads), l.Dim)))
	}
}

// storeKey writes a key down a column of a page.
func storeKey[T simd.Float](r rows[T], column kernel.Buffer, key []T) {
	if column.Type == typeOf[T]() {
		storeColumn(kernel.Elements[T](column), key)
		return
	}
	rounded := bufferOf(r.area(1, len(key))).As(column.Type).Slice(0, len(key))
	r.narrow(rounded, key, span(0, len(key)))
	storeColumn(kernel.Elements[uint16](column), kernel.Elements[uint16](rounded))
}

func storeColumn[E any](column, key []E) {
	for i, v := range key {
		column[i*pageSize] = v
	}
}
