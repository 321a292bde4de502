package cpu

import (
	"math"
	"slices"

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
	ahead        int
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
}

// of returns the group's part of a tensor.
func (g *group[T]) of(b kernel.Buffer) []T { return kernel.Elements[T](b)[g.offset:] }

// perLine returns the group's part of a buffer with one number per line.
func (g *group[T]) perLine(b kernel.Buffer) []T {
	return kernel.Elements[T](b)[g.first : g.first+g.count]
}

// tile is the part of p that lies in [lo, hi) along the lines. Slicing here is
// the bounds check that the microkernels leave out.
func (g *group[T]) tile(t *simd.Tile[T], p *pass[T], lo, hi int) {
	start := lo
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
	t.Stride, t.Ahead, t.K = g.stride, g.ahead, T(p.k)
}

// run makes pass p over [lo, hi), reducing into acc if the kernel reduces.
func (g *group[T]) run(p *pass[T], lo, hi int, acc []T) {
	t := simd.Tile[T]{Acc: acc}
	g.tile(&t, p, lo, hi)
	if g.columns {
		p.kernel.Columns(t)
	} else {
		p.kernel.Rows(t)
	}
}

// blocks runs a reducing pass over each block of a split row, and returns the blocks' results.
func (g *group[T]) blocks(p pass[T], lo, hi int, neutral T) []T {
	n := ceilDiv(hi-lo, rowBlock)
	g.partials = slices.Grow(g.partials[:0], n)[:n]
	parallel.Ranges(n, grain/rowBlock, func(first, last int) {
		for i := first; i < last; i++ {
			g.partials[i] = neutral
			g.run(&p, lo+i*rowBlock, min(lo+(i+1)*rowBlock, hi), g.partials[i:i+1])
		}
	})
	return g.partials
}

// shift returns, in g.a, the x of each line at which scale·x is largest.
func (g *group[T]) shift(x []T, scale float64) []T {
	p, neutral, best := pass[T]{kernel: &g.Max, x: x}, T(math.Inf(-1)), slices.Max[[]T]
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
			g.Drain(simd.Drain[T]{Totals: g.totals[:], Acc: g.acc[:], N: g.count})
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
	parallel.Ranges(g.length, grain, func(lo, hi int) { g.run(&p, lo, hi, nil) })
}

// emit makes the pass that writes the op's result.
func (g *group[T]) emit(p pass[T]) {
	if !g.canStream() || p.kernel.Stream == nil || &p.out[0] == &p.x[0] {
		g.apply(p)
		return
	}
	var t simd.Tile[T]
	g.tile(&t, &p, 0, g.length)
	p.kernel.Stream(t)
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
