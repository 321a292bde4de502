package cpu

import (
	"math"
	"slices"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// A line is summed in blocks, whose sums are added in float64: the error of a
// long line is then that of one block.
const (
	rowBlock    = 2048
	columnBlock = 16
)

// group is some adjacent lines that a kernel covers together: short rows, one
// long row, or a strip of columns. An op is a few passes over a group.
type group[T simd.Float] struct {
	*simd.Set[T]
	*scratch[T]
	pool *scratchPool[T]

	first, count int // of its lines
	offset       int // of its first element
	length       int
	stride       int
	ahead        int // elements to the next group, or 0 if the cache cannot hold both
	columns      bool
	split        bool // each pass over its one row is shared among the workers
	streams      bool
}

// pass is one microkernel with its operands, which begin at the group's first element.
type pass[T simd.Float] struct {
	kernel       *simd.Kernel[T]
	x, y, z, out []T
	a, b, c      []T
	k            float64
	// next is what to prefetch meanwhile, so that memory is busy in every pass.
	next prefetch
}

// prefetch is one or two runs of memory, of elements of the given size.
type prefetch struct {
	first, second uintptr
	size          int
}

// fetch prefetches the group's part of one or two tensors, or a part so many elements on.
func (g *group[T]) fetch(ahead int, tensors ...kernel.Buffer) prefetch {
	size := tensors[0].Type.Size()
	skip := uintptr((g.offset + ahead) * size)
	return prefetch{uintptr(tensors[0].Host) + skip, uintptr(tensors[len(tensors)-1].Host) + skip, size}
}

// upcoming prefetches what the next group will read, or failing that what this pass soon will.
func (g *group[T]) upcoming(tensors ...kernel.Buffer) prefetch {
	if g.ahead == 0 {
		return g.soon(tensors...)
	}
	return g.fetch(g.ahead, tensors...)
}

// soon prefetches just ahead of the pass.
func (g *group[T]) soon(tensors ...kernel.Buffer) prefetch {
	const rows, elements = 4, 512
	if g.columns {
		return g.fetch(rows*g.stride, tensors...)
	}
	return g.fetch(elements, tensors...)
}

// firstRead is for the pass that is first to read tensors, which the last group may have fetched already.
func (g *group[T]) firstRead(tensors ...kernel.Buffer) prefetch {
	if g.ahead != 0 {
		return prefetch{}
	}
	return g.soon(tensors...)
}

// cached gives p unless the output is streamed, and so not to be brought into the cache.
func (g *group[T]) cached(p prefetch) prefetch {
	if g.canStream() {
		return prefetch{}
	}
	return p
}

// of returns the group's part of a tensor.
func (g *group[T]) of(b kernel.Buffer) []T { return kernel.Elements[T](b)[g.offset:] }

// perLine returns the group's part of a buffer with one number per line.
func (g *group[T]) perLine(b kernel.Buffer) []T {
	return kernel.Elements[T](b)[g.first : g.first+g.count]
}

// tileOf is the part of p that lies in [lo, hi) along the lines. Slicing here is
// the bounds check that the microkernels leave out.
func (g *group[T]) tileOf(p *pass[T], lo, hi int) *simd.Tile[T] {
	t, start := &g.tile, lo
	t.Rows, t.Cols = g.count, hi-lo
	if g.columns {
		start, t.Rows, t.Cols = lo*g.stride, hi-lo, g.count
	}
	end := start + (t.Rows-1)*g.stride + t.Cols
	cut := func(s []T, start, end int) []T {
		if s == nil {
			return nil
		}
		return s[start:end:len(s)]
	}
	t.X, t.Y, t.Z, t.Out = cut(p.x, start, end), cut(p.y, start, end), cut(p.z, start, end), cut(p.out, start, end)
	t.A, t.B, t.C = cut(p.a, 0, g.count), cut(p.b, 0, g.count), cut(p.c, 0, g.count)
	t.Stride, t.K, t.NextSize = g.stride, T(p.k), p.next.size
	t.Next, t.NextToo = p.next.first+uintptr(start*p.next.size), p.next.second+uintptr(start*p.next.size)
	if p.next.size == 0 { // an unmapped address would cost a page walk each time
		t.Next = uintptr(unsafe.Pointer(g.scratch))
		t.NextToo = t.Next
	}
	return t
}

// run makes pass p over [lo, hi), reducing into acc if the kernel reduces.
func (g *group[T]) run(p *pass[T], lo, hi int, acc []T) {
	t := g.tileOf(p, lo, hi)
	t.Acc = acc
	if g.columns {
		p.kernel.Columns(t)
	} else {
		p.kernel.Rows(t)
	}
}

// helper is g for another goroutine.
func (g *group[T]) helper() *group[T] {
	h := *g
	h.scratch = g.pool.get()
	return &h
}

// blocks runs a reducing pass over each block of a split row, and returns the blocks' results.
func (g *group[T]) blocks(p pass[T], lo, hi int, neutral T) []T {
	n := ceilDiv(hi-lo, rowBlock)
	g.partials = slices.Grow(g.partials[:0], n)[:n]
	parallel.Ranges(n, grain/rowBlock, func(first, last int) {
		helper := g.helper()
		defer helper.release()
		for i := first; i < last; i++ {
			g.partials[i] = neutral
			helper.run(&p, lo+i*rowBlock, min(lo+(i+1)*rowBlock, hi), g.partials[i:i+1])
		}
	})
	return g.partials
}

// shift returns, in g.a, the x of each line at which scale·x is largest.
func (g *group[T]) shift(x []T, scale float64, next prefetch) []T {
	p, neutral, best := pass[T]{kernel: &g.Max, x: x, next: next}, T(math.Inf(-1)), slices.Max[[]T]
	if scale < 0 {
		p.kernel, neutral, best = &g.Min, T(math.Inf(1)), slices.Min[[]T]
	}
	m := g.a[:g.count]
	if g.split {
		m[0] = best(g.blocks(p, 0, g.length, neutral))
		return m
	}
	fill(m, neutral)
	g.run(&p, 0, g.length, m)
	return m
}

// sum returns each line's total under a summing pass. The next sum overwrites it.
func (g *group[T]) sum(p pass[T]) []float64 { return g.sumOver(p, 0, g.length) }

func (g *group[T]) sumOver(p pass[T], lo, hi int) []float64 {
	totals, acc := g.totals[:g.count], g.acc[:g.count]
	clear(totals)
	if g.split {
		for _, v := range g.blocks(p, lo, hi, 0) {
			totals[0] += float64(v)
		}
		return totals
	}
	block := rowBlock
	if g.columns {
		block = columnBlock
	}
	clear(acc)
	for ; lo < hi; lo += block {
		g.run(&p, lo, min(lo+block, hi), acc)
		if g.count == 1 { // a vector load would wait for the store of one element
			totals[0], acc[0] = totals[0]+float64(acc[0]), 0
		} else {
			g.drain.Totals, g.drain.Acc, g.drain.N = g.totals[:], g.acc[:], g.count
			g.Drain(&g.drain)
		}
	}
	return totals
}

// apply makes a pass that writes p.out, to be read again soon.
func (g *group[T]) apply(p pass[T]) {
	if g.split {
		g.applySplit(p)
		return
	}
	g.run(&p, 0, g.length, nil)
}

func (g *group[T]) applySplit(p pass[T]) {
	parallel.Ranges(g.length, grain, func(lo, hi int) {
		helper := g.helper()
		defer helper.release()
		helper.run(&p, lo, hi, nil)
	})
}

// emit makes the pass that writes the op's result.
func (g *group[T]) emit(p pass[T]) {
	if !g.canStream() || p.kernel.Stream == nil || &p.out[0] == &p.x[0] {
		g.apply(p)
		return
	}
	p.kernel.Stream(g.tileOf(&p, 0, g.length))
}

// canStream excludes rows whose ragged ends would be a large part of their cache lines.
func (g *group[T]) canStream() bool {
	bytes := g.length * sizeOf[T]()
	return g.streams && !g.columns && !g.split && (bytes >= 4<<10 || bytes%kernel.Alignment == 0)
}

// staging returns where to keep values that one more pass will turn into out:
// out itself, unless that pass can stream from a scratch row that stays in cache.
func (g *group[T]) staging(out []T) []T {
	const cachedBytes = 1 << 20
	if n := g.count * g.length; g.canStream() && n*sizeOf[T]() <= cachedBytes {
		return g.area(0, n)
	}
	return out
}

// constant fills the per-line parameter dst with v.
func (g *group[T]) constant(dst *[maxLines]T, v float64) []T {
	fill(dst[:g.count], T(v))
	return dst[:g.count]
}

func fill[T simd.Float](s []T, v T) {
	for i := range s {
		s[i] = v
	}
}

// hasNaN reports whether line i of x holds NaN.
func (g *group[T]) hasNaN(x []T, i int) bool {
	start, step := i*g.stride, 1
	if g.columns {
		start, step = i, g.stride
	}
	for j := range g.length {
		if math.IsNaN(float64(x[start+j*step])) {
			return true
		}
	}
	return false
}
