package cpu

import (
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// lowest is the x at which scale·x is −Inf.
func lowest(scale float64) float64 {
	if scale < 0 {
		return math.Inf(1)
	}
	return math.Inf(-1)
}

// peakKernel finds the x at which scale·x is largest.
func (g *group[T]) peakKernel(scale float64) *simd.Kernel[T] {
	if scale < 0 {
		return &g.Min
	}
	return &g.Max
}

// shift returns, in g.a, the x of each line at which scale·x is largest.
func (g *group[T]) shift(x operand, scale float64, next prefetch) []T {
	m := g.constant(&g.a, lowest(scale))
	p := &pass[T]{kernel: g.peakKernel(scale), x: x, next: next}
	switch {
	case !g.split:
		g.run(p, 0, g.length, m)
	case scale < 0:
		m[0] = slices.Min(g.reduceSplit(p, 0, g.length, m[0]))
	default:
		m[0] = slices.Max(g.reduceSplit(p, 0, g.length, m[0]))
	}
	return m
}

// onlineSum is a shift with the sum of exp(scale·(x − shift)) so far. While all is −Inf, the sum is 0.
type onlineSum struct{ scale, shift, sum float64 }

func (r *onlineSum) merge(shift, sum float64) {
	gap := r.scale * (shift - r.shift)
	switch {
	case shift == lowest(r.scale):
		r.sum += sum
	case r.shift == lowest(r.scale):
		r.shift, r.sum = shift, r.sum+sum
	case gap > 0:
		r.shift, r.sum = shift, r.sum*math.Exp(-gap)+sum
	default:
		r.sum += sum * math.Exp(gap)
	}
}

// onlineRow merges [lo, hi) of the group's one row into r. It reads each block once, and twice more from the cache.
func (g *group[T]) onlineRow(r *onlineSum, x operand, lo, hi int, next prefetch) {
	online := onlineBlocks[T]{g, x, r.scale, next, g.blocks(lo, hi, 2)}
	if g.split {
		parallel.Loop(online.blocks.count, grain/rowBlock, online)
	} else {
		online.reduce(g, 0, online.blocks.count)
	}
	results := online.blocks.results
	for i := 0; i < len(results); i += 2 {
		r.merge(float64(results[i]), float64(results[i+1]))
	}
}

// onlineBlocks finds the shift and the sum of exponentials of each block of a row.
type onlineBlocks[T simd.Float] struct {
	row    *group[T]
	x      operand
	scale  float64
	next   prefetch
	blocks rowBlocks[T]
}

func (o *onlineBlocks[T]) Run(first, last int) {
	g := o.row.fork()
	defer g.release()
	o.reduce(g, first, last)
}

func (o *onlineBlocks[T]) reduce(g *group[T], first, last int) {
	empty := T(lowest(o.scale))
	peak, exp := pass[T]{kernel: g.peakKernel(o.scale), x: o.x}, pass[T]{kernel: &g.ExpSum, x: o.x, k: o.scale * math.Log2E, next: o.next}
	for i := first; i < last; i++ {
		lo, hi, results := o.blocks.at(i)
		shift, sum := results[:1], results[1:]
		shift[0], sum[0] = empty, 0
		g.run(&peak, lo, hi, shift)
		exp.a = shift
		if shift[0] == empty {
			exp.a = g.zeros[:]
		}
		g.run(&exp, lo, hi, sum)
	}
}

// onlineColumns is onlineRow for a strip of columns.
func (g *group[T]) onlineColumns(x operand, scale float64, next prefetch) (shifts []T, sums []float64) {
	empty := T(lowest(scale))
	peak, exp := pass[T]{kernel: g.peakKernel(scale), x: x}, pass[T]{kernel: &g.ExpSum, x: x, a: g.constant(&g.c, 0), k: scale * math.Log2E, next: next}
	peaks, shifts, sums := g.constant(&g.b, lowest(scale)), g.constant(&g.a, lowest(scale)), g.totals[:g.count]
	clear(sums)
	clear(g.acc[:g.count])
	for lo := 0; lo < g.length; lo += columnBlock {
		hi := min(lo+columnBlock, g.length)
		g.run(&peak, lo, hi, peaks)
		for i, v := range peaks {
			if v != shifts[i] {
				r := onlineSum{scale, float64(shifts[i]), sums[i]}
				r.merge(float64(v), 0)
				shifts[i], sums[i], exp.a[i] = v, r.sum, v
			}
		}
		g.run(&exp, lo, hi, g.acc[:g.count])
		g.drainSums()
	}
	for i, v := range shifts {
		if v == empty {
			sums[i] = math.NaN()
		}
	}
	return shifts, sums
}

// exponentials returns each line's shift, in g.a, and its sum of exp(scale·(x − shift)).
// It stores the terms in kept, if that is present. x is the group's part of tensor.
//
// A line that holds NaN or +Inf, or only −Inf, has NaN among its x − shift. That
// reaches its sum, with no test in any loop. Under masks a line of −Inf gets 0 for both.
func (g *group[T]) exponentials(tensor kernel.Buffer, x, kept operand, scale float64, next prefetch) (shifts []T, sums []float64) {
	if g.online && g.columns {
		return g.onlineColumns(x, scale, g.prefetchAt(columnBlock*g.stride, []kernel.Buffer{tensor}))
	}
	if g.online {
		r := onlineSum{scale: scale, shift: lowest(scale)}
		g.onlineRow(&r, x, 0, g.length, g.prefetchAhead(tensor))
		if r.shift == lowest(scale) && g.masking == nil {
			r.sum = math.NaN()
		}
		g.a[0], g.totals[0] = T(r.shift), r.sum
		g.zeroEmptyShifts(scale)
		return g.a[:1], g.totals[:1]
	}
	shifts = g.shift(x, scale, g.prefetchFirstRead(tensor))
	p := &pass[T]{kernel: &g.ExpSum, x: x, a: shifts, k: scale * math.Log2E, next: next}
	g.zeroEmptyShifts(scale)
	if kept.present() {
		p.kernel, p.out = &g.ExpStore, kept
	}
	return shifts, g.sum(p)
}

func (g *group[T]) zeroEmptyShifts(scale float64) {
	for i, empty := 0, T(lowest(scale)); g.masking != nil && i < g.count; i++ {
		if g.a[i] == empty {
			g.a[i] = 0
		}
	}
}
