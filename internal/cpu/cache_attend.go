package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// spanPitch is no power of two, so that a column of scores does not fall into one set of the cache.
const spanPitch = spanSize + simd.HalfStep

// The areas of scratch memory that attention on a cache uses.
const (
	runQueries = iota
	runScores
	widenedPage
	spanResult
	runResult
)

// softmaxPart is attention on some of the keys, for rows of queries. With e = exp(score − peak), it has for each
// row Σ e·value, the peak, and Σ e. A total of 0 marks a row that has seen nothing.
type softmaxPart[T simd.Float] struct{ sums, peaks, totals []T }

func (c *cachedCall[T]) partLen(rows int) int {
	return kernel.RoundUp(rows*(c.pitch+2), simd.HalfStep)
}

func (c *cachedCall[T]) partIn(space []T, rows int) softmaxPart[T] {
	sums := rows * c.pitch
	return softmaxPart[T]{space[:sums], space[sums:][:rows], space[sums+rows:][:rows]}
}

// sharedPart is the i-th of those that pass from the tasks to the merges.
func (c *cachedCall[T]) sharedPart(i int) softmaxPart[T] {
	return c.partIn(c.partSpace[i*c.partLen(c.group):], c.group)
}

func (p softmaxPart[T]) clear() {
	clear(p.sums)
	clear(p.totals)
}

// attender does one task at a time. Its rows are the queries of the task's tokens, token by token.
type attender[T simd.Float] struct {
	r rows[T]
	*cachedCall[T]
	spanTask
	gain float64 // turns what is kept of a score into the score
}

func (c *cachedCall[T]) newAttender() attender[T] {
	a := attender[T]{r: c.e.newRows(), cachedCall: c, gain: 1}
	if c.Cap > 0 {
		a.gain = c.Cap
	}
	return a
}

func (a *attender[T]) rowCount() int { return a.count * a.group }

func (a *attender[T]) newPart(area int) softmaxPart[T] {
	p := a.partIn(a.r.area(area, a.partLen(a.rowCount())), a.rowCount())
	p.clear()
	return p
}

type spanLoop[T simd.Float] struct{ cachedCall[T] }

func (l *spanLoop[T]) Run(lo, hi int) {
	a := l.newAttender()
	defer a.r.release()
	for _, a.spanTask = range l.tasks[lo:hi] {
		queries := a.readQueries()
		if a.part >= 0 {
			part := l.sharedPart(a.part)
			part.clear()
			a.attend(part, queries, a.from)
			continue
		}
		result := a.newPart(runResult)
		for span := a.from; span < a.to; span++ {
			part := a.newPart(spanResult)
			a.attend(part, queries, span)
			a.merge(result, part)
		}
		a.finish(result)
	}
}

type mergeLoop[T simd.Float] struct{ cachedCall[T] }

func (l *mergeLoop[T]) Run(lo, hi int) {
	a := l.newAttender()
	defer a.r.release()
	for _, a.spanTask = range l.merges[lo:hi] {
		result := a.newPart(runResult)
		for i := range a.to - a.from {
			a.merge(result, l.sharedPart(a.part+i))
		}
		a.finish(result)
	}
}

// ofToken is where the task's heads of its i-th token lie in Q or Out, and among rows that are pitch apart.
func (a *attender[T]) ofToken(i, pitch int) rectangle {
	return rectangle{headStart(&a.CachedAttention, a.first+i, a.head*a.group, a.Heads), a.group, a.Dim, a.Length * a.Dim, pitch}
}

// readQueries returns the rows, scaled.
func (a *attender[T]) readQueries() []T {
	r := a.r
	queries := r.area(runQueries, a.rowCount()*a.Dim)
	for i := range a.count {
		r.widen(queries[i*a.group*a.Dim:], a.Q, a.ofToken(i, a.Dim))
	}
	r.b[0] = T(a.Scale)
	r.run(&r.Affine, simd.Tile[T]{X: queries, Out: queries, A: r.zeros[:], B: r.b[:], C: r.zeros[:], Rows: 1, Cols: len(queries)})
	return queries
}

// visible is the part of the positions [from, to) that the task's i-th token sees. It may be empty.
func (a *attender[T]) visible(i, from, to int) (lo, hi int) {
	return max(a.FirstVisible(a.position+i), from), min(a.position+i+1, to)
}

// attend adds one span to an empty part.
func (a *attender[T]) attend(part softmaxPart[T], queries []T, span int) {
	c, start := &a.CachedAttention, span*spanSize
	scores := a.r.area(runScores, a.rowCount()*spanPitch)
	first := max(a.FirstVisible(a.position)/pageSize*pageSize, start)
	end := min(a.position+a.count, start+spanSize)
	values := func(position int) int { return pageStart(c, a.sequence, position, a.head) }
	keys := func(position int) int { return values(position) + pageSize*a.Dim }

	for page := first; page < end; page += pageSize {
		next := values(first)
		if page+pageSize < end {
			next = keys(page + pageSize)
		}
		b, ahead := a.readPage(keys(page), next)
		a.multiply(simd.Product[T]{
			A: queries, ARow: a.Dim, B: b, BRow: pageSize, Depth: a.Dim, Panels: pageSize / a.r.GEMM.Width,
			C: scores[page-start:], CRow: spanPitch, Next: ahead,
		}, a.rowCount())
	}
	for i := range a.count {
		if lo, hi := a.visible(i, start, end); lo < hi {
			a.exponentiate(scores[i*a.group*spanPitch+lo-start:], hi-lo, part.peaks[i*a.group:][:a.group], part.totals[i*a.group:][:a.group])
		}
	}
	for page := first; page < end; page += pageSize {
		next := values(page)
		if page+pageSize < end {
			next = values(page + pageSize)
		} else if page+pageSize < a.position+a.count {
			next = keys(page + pageSize)
		}
		b, ahead := a.readPage(values(page), next)
		a.addValues(part.sums, scores[page-start:], b, page, ahead)
	}
}

// readPage returns the keys or the values that begin at some element of the cache, and the address to prefetch
// meanwhile. A panel may reach past the last value, where there are keys or spare room: those sums are not used.
func (a *attender[T]) readPage(at, next int) (page []T, ahead uintptr) {
	if a.Cache.Type == typeOf[T]() {
		cache := kernel.Elements[T](a.Cache)
		return cache[at:], uintptr(address(cache[next:]))
	}
	page = a.r.area(widenedPage, pageSize*a.Dim+a.pitch)
	a.r.widen(page, a.Cache, span(at, pageSize*a.Dim))
	return page, uintptr(address(page))
}

// multiply runs the microkernel down n rows. Without Init the product is not added to anything.
func (a *attender[T]) multiply(p simd.Product[T], n int) {
	next, left, out := &a.r.product, p.A, p.C
	*next = p
	for i := 0; i < n; i += simd.PanelRows {
		next.A, next.C = left[i*p.ARow:], out[i*p.CRow:]
		next.Init, next.InitRow = a.r.zeros[:], 0
		if p.Init != nil {
			next.Init, next.InitRow = next.C, p.CRow
		}
		a.r.GEMM.MultiplyInPlace[min(simd.PanelRows, n-i)-1](next)
		next.Next = uintptr(address(p.B))
	}
}

// exponentiate turns one token's n visible scores into weights. It takes no other columns, since the order
// of a row's sum depends on its length.
func (a *attender[T]) exponentiate(scores []T, n int, peaks, totals []T) {
	r, least := a.r, T(math.Inf(-1))
	t := simd.Tile[T]{X: scores, Out: scores, A: peaks, Acc: peaks, Rows: a.group, Cols: n, Stride: spanPitch}
	if a.Cap > 0 {
		t.K = T(2 * math.Log2E / a.Cap)
		r.run(&r.Tanh, t)
	}
	fill(peaks, least)
	r.run(&r.Max, t)
	for i, peak := range peaks {
		if peak == least {
			peaks[i] = 0
		}
	}
	t.Acc, t.K = totals, T(a.gain*math.Log2E)
	r.run(&r.ExpStore, t)
}

// addValues adds a page's weighted values to the sums. No token takes a value that it does not see, which may be NaN.
func (a *attender[T]) addValues(sums, weights, values []T, page int, ahead uintptr) {
	for i, n := 0, 0; i < a.count; i += n {
		lo, hi := a.visible(i, page, page+pageSize)
		for n = 1; i+n < a.count; n++ {
			if nextLo, nextHi := a.visible(i+n, page, page+pageSize); nextLo != lo || nextHi != hi {
				break
			}
		}
		if lo >= hi {
			continue
		}
		row := i * a.group
		a.multiply(simd.Product[T]{
			A: weights[row*spanPitch+lo-page:], ARow: spanPitch, B: values[(lo-page)*a.Dim:], BRow: a.Dim, Depth: hi - lo,
			Panels: a.pitch / a.r.GEMM.Width, C: sums[row*a.pitch:], Init: sums, CRow: a.pitch, Next: ahead,
		}, n*a.group)
	}
}

func (a *attender[T]) merge(into, part softmaxPart[T]) {
	r := a.r
	kept, added := r.a[:len(into.peaks)], r.b[:len(into.peaks)]
	for i, peak := range part.peaks {
		kept[i], added[i] = 1, 1
		switch rise := a.gain * (float64(peak) - float64(into.peaks[i])); {
		case part.totals[i] == 0:
		case into.totals[i] == 0:
			into.peaks[i] = peak
		case rise > 0:
			into.peaks[i], kept[i] = peak, T(math.Exp(-rise))
		default:
			added[i] = T(math.Exp(rise))
		}
		into.totals[i] = into.totals[i]*kept[i] + part.totals[i]*added[i]
	}
	r.run(&r.Axpby, simd.Tile[T]{X: into.sums, Y: part.sums, Out: into.sums, A: kept, B: added, Rows: len(kept), Cols: a.Dim, Stride: a.pitch})
}

// finish divides the sums by the totals, and writes them.
func (a *attender[T]) finish(p softmaxPart[T]) {
	r := a.r
	factors := r.b[:len(p.totals)]
	for i, sum := range p.totals {
		total := float64(sum)
		if a.Sinks.Present() {
			total += math.Exp(a.Sinks.Float(a.head*a.group+i%a.group) - a.gain*float64(p.peaks[i]))
		}
		factors[i] = 0
		if sum != 0 {
			factors[i] = T(1 / total)
		}
	}
	r.run(&r.Affine, simd.Tile[T]{X: p.sums, Out: p.sums, A: r.zeros[:], B: factors, C: r.zeros[:], Rows: len(factors), Cols: a.Dim, Stride: a.pitch})
	for i := range a.count {
		r.narrow(a.Out, p.sums[i*a.group*a.pitch:], a.ofToken(i, a.pitch))
	}
}
