package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// A line is summed in blocks, whose sums are added in float64: the error of a
// long line is then that of one block.
const (
	rowBlock    = chunk
	columnBlock = 16
)

// group is some adjacent lines that a kernel covers together: short rows, one
// long row, or a strip of columns. An op is a few passes over a group.
type group[T simd.Float] struct {
	*simd.Set[T]
	converter[T]
	pool *scratchPool[T]
	plan

	first, count int // of its lines
	offset       int // of its first element
	length       int
	// stride is between the rows of a tile, and tensorStride between those of a tensor.
	stride, tensorStride int
	packs                bool // the two differ, so every tensor is staged
	ahead                int  // elements to the next group, or 0 if the cache cannot hold both
	streams              bool
	masking              *masking
	skipped              int // hidden columns that lie before offset
}

// pass is one microkernel with its operands.
type pass[T simd.Float] struct {
	kernel       *simd.Kernel[T]
	x, y, z, out operand
	a, b, c      []T
	k            float64
	next         prefetch
}

// tileOf is the part of p that lies in [lo, hi) along the lines, with its inputs
// staged. Slicing here is the bounds check that the microkernels leave out.
func (g *group[T]) tileOf(p *pass[T], lo, hi int) *simd.Tile[T] {
	start, end := g.extent(lo, hi)
	cut := func(i int, o *operand) []T {
		switch {
		case !o.present():
			return nil
		case !o.isStaged():
			return elementsOf[T](*o)[start:end]
		case o != &p.out:
			g.load(g.chunks[i][:], *o, lo, hi)
		}
		return g.chunks[i][:end-start]
	}
	x, y, z := cut(0, &p.x), cut(1, &p.y), cut(2, &p.z)
	t := g.describe(p, start, lo, hi)
	t.X, t.Y, t.Z, t.Out = x, y, z, cut(0, &p.out)
	return t
}

// describe fills in a tile, all but its operands.
func (g *group[T]) describe(p *pass[T], start, lo, hi int) *simd.Tile[T] {
	t := &g.tile
	t.Rows, t.Cols = g.count, hi-lo
	if g.columns {
		t.Rows, t.Cols = t.Cols, t.Rows
	}
	t.A, t.B, t.C = g.lineParameter(p.a), g.lineParameter(p.b), g.lineParameter(p.c)
	t.Stride, t.K, t.NextSize = g.stride, T(p.k), p.next.size
	t.Next, t.NextToo = p.next.first+uintptr(start*p.next.size), p.next.second+uintptr(start*p.next.size)
	return t
}

func (g *group[T]) lineParameter(s []T) []T {
	if s == nil {
		return nil
	}
	return s[:g.count:len(s)]
}

// run makes pass p over [lo, hi), reducing into acc if the kernel reduces.
func (g *group[T]) run(p *pass[T], lo, hi int, acc []T) {
	step, microkernel := hi-lo, p.kernel.Rows
	if p.x.isStaged() || p.y.isStaged() || p.z.isStaged() || p.out.isStaged() {
		lo = g.runOnHalves(p, lo, hi, acc)
		if lo < hi {
			step = g.chunkLength()
		}
	}
	if g.columns {
		microkernel = p.kernel.Columns
	}
	for ; lo < hi; lo += step {
		end := min(lo+step, hi)
		t := g.tileOf(p, lo, end)
		t.Acc = acc
		microkernel(t)
		if p.out.isStaged() {
			g.store(p.out, t.Out, lo, end)
		}
	}
}

// runOnHalves takes the whole vectors of a pass that has a variant for its half
// operands, which then need no staging. It returns where the rest begins.
func (g *group[T]) runOnHalves(p *pass[T], lo, hi int, acc []T) int {
	rest := (hi - lo) % simd.HalfStep
	// Short rows with ragged ends are better converted all at once.
	shortAndRagged := rest > 0 && g.count > 1 && hi-lo == g.stride
	if rest > 0 { // the conversions need a whole vector too
		hi -= rest + simd.HalfStep
	}
	if g.columns || p.x.access == masked || p.z.present() || hi <= lo || shortAndRagged {
		return lo
	}
	variants, index := &p.kernel.Float16, 0
	for bit, o := range [...]*operand{&p.x, &p.y, &p.out} {
		if o.isStaged() {
			index |= 1 << bit
		}
		if o.stored == kernel.BFloat16 {
			variants = &p.kernel.BFloat16
		}
	}
	if variants[index] == nil {
		return lo
	}
	start, end := g.extent(lo, hi)
	t := g.describe(p, start, lo, hi)
	t.X, t.Y, t.Out, t.Acc = inPlace[T](&p.x, start, end), inPlace[T](&p.y, start, end), inPlace[T](&p.out, start, end), acc
	variants[index](t)
	return hi
}

// inPlace is the memory of elements [start, end) of o, whatever their type.
func inPlace[T simd.Float](o *operand, start, end int) []T {
	if !o.present() {
		return nil
	}
	return kernel.Elements[T](o.buffer().Slice(start, end-start))
}

// sum returns each line's total under a summing pass. The next sum overwrites it.
func (g *group[T]) sum(p *pass[T]) []float64 { return g.sumOver(p, 0, g.length) }

func (g *group[T]) sumOver(p *pass[T], lo, hi int) []float64 {
	totals, acc := g.totals[:g.count], g.acc[:g.count]
	clear(totals)
	if g.split {
		for _, v := range g.reduceSplit(p, lo, hi, 0) {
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
		g.run(p, lo, min(lo+block, hi), acc)
		g.drainSums()
	}
	return totals
}

// drainSums moves a block's sums from g.acc into g.totals.
func (g *group[T]) drainSums() {
	if g.count == 1 { // a vector load would wait for the store of one element
		g.totals[0], g.acc[0] = g.totals[0]+float64(g.acc[0]), 0
		return
	}
	g.drain.Totals, g.drain.Acc, g.drain.N = g.totals[:], g.acc[:], g.count
	g.Drain(&g.drain)
}

// apply makes a pass that writes p.out, to be read again soon.
func (g *group[T]) apply(p *pass[T]) {
	if g.split {
		g.applySplit(p)
		return
	}
	g.run(p, 0, g.length, nil)
}

// applyLast makes the pass that writes the op's result.
func (g *group[T]) applyLast(p *pass[T]) {
	if p.out.host == p.x.host || p.x.isStaged() || !g.tryStreaming(p, 0, g.length) {
		g.apply(p)
	}
}

// tryStreaming makes a pass over [lo, hi) with stores that bypass the cache, and reports whether the group and the kernel allowed that.
func (g *group[T]) tryStreaming(p *pass[T], lo, hi int) bool {
	if !g.streamsWith(p.kernel) {
		return false
	}
	p.kernel.Stream(g.tileOf(p, lo, hi))
	return true
}

func (g *group[T]) streamsWith(k *simd.Kernel[T]) bool { return g.canStream() && k.Stream != nil }

// canStream excludes rows whose ragged ends would be a large part of their cache lines.
func (g *group[T]) canStream() bool {
	bytes := g.length * sizeOf[T]()
	wholeLines := (bytes|g.stride*sizeOf[T]())%kernel.Alignment == 0
	return g.streams && !g.columns && !g.split && (wholeLines || g.length == g.stride && bytes >= 4<<10)
}

// intermediate returns where to keep values, made from x, that one more pass will turn
// into out. It is absent if they are better computed again.
func (g *group[T]) intermediate(x, out operand) operand {
	switch {
	case g.resident:
		return x
	case g.online:
		return operand{}
	case (out.isStaged() || g.canStream() && x.host != out.host) && !g.columns && !g.split && g.count*g.length*sizeOf[T]() <= onlineBytes:
		return g.scratchOperand(0)
	case out.isStaged():
		return operand{}
	default:
		return out
	}
}

// constant fills the per-line parameter dst with v.
func (g *group[T]) constant(dst *[maxLines]T, v float64) []T {
	fill(dst[:g.count], T(v))
	return dst[:g.count]
}

func fill[T kernel.Element](s []T, v T) {
	const mostStored, mostCopied = 32, 1024
	for i := range s[:min(len(s), mostStored)] {
		s[i] = v
	}
	for done := mostStored; done < len(s); {
		done += copy(s[done:], s[:min(done, mostCopied)])
	}
}
