package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// A CPU with AMX multiplies bfloat16 in squares of simd.TileSide. An element is its first value plus the dot product of
// each TileSide terms in turn, the last of them padded with zeros. So its bits depend on no slab, block or number of rows.

// A block of these sizes and a slab of B stay in the second-level cache.
const (
	tiledRows    = 8 * packedARows
	tiledColumns = 256
	tiledDepth   = 1024
)

func inWholeTiles(n int) int { return kernel.RoundUp(n, simd.TileSide) }

// sumInTiles is sumInto, once first is known.
func (g *gemm[T]) sumInTiles(t target[T], first []T) {
	switch {
	case g.b.transposed && t.height <= simd.TileSide:
		g.sumSwapped(t, first)
	case t.height%simd.TileSide == 0 && t.width%simd.TileSide == 0:
		g.sumWholeTiles(t, first)
	default:
		padded := t
		padded.stride = inWholeTiles(t.width)
		padded.sums = g.area(slabSums, inWholeTiles(t.height)*padded.stride)
		if first == nil {
			g.widen(padded.sums, bufferOf(t.sums), rectangle{0, t.height, t.width, t.stride, padded.stride})
		}
		g.sumWholeTiles(padded, first)
		g.widen(t.sums, bufferOf(padded.sums), rectangle{0, t.height, t.width, padded.stride, t.stride})
	}
	if t.final {
		g.epilogue.finish(t.row, t.height, t.column, t.width)
	}
}

// sumSwapped computes a few rows as the transpose of Bᵀ·Aᵀ, so that a transposed B is read as it lies.
func (g *gemm[T]) sumSwapped(t target[T], first []T) {
	for i := 0; i < t.height && first != nil; i++ {
		copy(t.sums[i*t.stride:], first)
	}
	swapped := target[T]{row: t.column, height: t.width, column: t.row, width: t.height, stride: simd.TileSide}
	swapped.sums = g.area(slabSums, inWholeTiles(t.width)*simd.TileSide)
	g.transposeByStrips(g.set, swapped.sums, swapped.stride, t.sums, t.stride, t.height, t.width)
	a, b := g.a, g.b
	g.a, g.b = b, a
	g.a.transposed, g.b.transposed = false, !a.transposed
	g.sumWholeTiles(swapped, nil)
	g.a, g.b = a, b
	g.transposeByStrips(g.set, t.sums, t.stride, swapped.sums, swapped.stride, t.width, t.height)
}

// sumWholeTiles needs room in t.sums for whole tiles. What it leaves outside t means nothing.
func (g *gemm[T]) sumWholeTiles(t target[T], first []T) {
	slab := tiledDepth
	if t.width <= simd.TileSide { // A is read only once, and the hardware prefetches long rows best
		slab *= 8
	}
	sum := func(run segment) {
		whole := run.rows / simd.TileSide * simd.TileSide
		for k := 0; k < whole; k += slab {
			g.sumTileSlab(t, first, run.start+k, min(slab, whole-k))
			first = nil
		}
		if whole < run.rows {
			g.sumTileSlab(t, first, run.start+whole, run.rows-whole)
			first = nil
		}
	}
	if g.runs == nil {
		sum(segment{rows: g.depth})
	}
	for _, run := range g.runs {
		sum(run)
	}
}

// sumTileSlab takes a depth of whole tiles, or of less than one.
func (g *gemm[T]) sumTileSlab(t target[T], first []T, k, depth int) {
	p, pairs := &g.product, inWholeTiles(depth)/2
	b, whole := g.packTileB(k, depth, t.column, t.width), t.width/g.Width*g.Width
	p.Depth, p.CRow = pairs, t.stride
	for top := 0; top < t.height; top += simd.TileSide {
		p.A, p.ARow = g.readTileA(t.row+top, min(simd.TileSide, t.height-top), k, depth, t.width > simd.TileSide)
		p.Next, p.NextStep = uintptr(address(p.A)), 0
		if !g.a.transposed && top+simd.TileSide < t.height {
			p.Next, p.NextStep = uintptr(g.a.Host)+uintptr(2*((t.row+top+simd.TileSide)*g.a.stride+k)), 2*g.a.stride
		}
		multiply := func(column, width, pitch int) {
			p.B, p.BRow, p.Panels = b[column*pairs:], pitch, inWholeTiles(width)/simd.TileSide
			p.C = t.sums[top*t.stride+column:][:(simd.TileSide-1)*t.stride+inWholeTiles(width)]
			beginAt(p, tail(first, column))
			g.Tiles(p)
		}
		if whole > 0 {
			multiply(0, whole, g.Width)
		}
		if whole < t.width {
			multiply(whole, t.width-whole, g.edgePitch(t.width-whole))
		}
	}
}

// packTileB is packB with zeros up to a whole tile's depth, and with room for a tile to reach past the last column.
func (g *gemm[T]) packTileB(k, depth, column, width int) []T {
	given, pairs := g.elements(depth), inWholeTiles(depth)/2
	b := g.area(packedB, pairs*g.edgePitch(width)+g.Strip)
	g.packB(k, depth, column, width)
	for j := (width - 1) / g.Width * g.Width; j >= 0 && given < pairs; j -= g.Width {
		pitch := min(g.edgePitch(width-j), g.Width)
		copy(b[j*pairs:], b[j*given:][:given*pitch])
		clear(b[j*pairs:][given*pitch : pairs*pitch])
	}
	return b
}

// readTileA returns a whole tile's rows of pairs, with zeros up to a whole tile's depth. If they are to be
// read again and again, they are a copy whose rows fall into different sets of the cache.
func (g *gemm[T]) readTileA(row, rows, k, depth int, reused bool) (a []T, stride int) {
	src, srcStride := g.read(g.a, stagedA, g.a.part(row, rows, k, depth), !g.a.transposed)
	if !reused && !g.a.transposed && rows == simd.TileSide && depth%simd.TileSide == 0 {
		return src, srcStride
	}
	given := g.elements(depth)
	stride = (kernel.CeilDiv(given, g.Strip) | 1) * g.Strip
	a = g.area(packedA, simd.TileSide*stride)
	if depth%simd.TileSide != 0 {
		clear(a)
	}
	if g.a.transposed {
		g.transposeByStrips(g.set, a, stride, src, srcStride, given, rows)
	} else {
		g.widen(a, bufferOf(src), rectangle{0, rows, given, srcStride, stride})
	}
	return a, stride
}
