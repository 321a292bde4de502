package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Packing a slab of B from memory would leave the multipliers idle. So the microkernels prefetch the next while they work on one.

// slab is a part of B as it lies, in bytes. It is only for prefetching, and the zero slab is none.
type slab struct {
	start               uintptr
	rows, width, stride int
}

func slabOf(b matrix, k, depth, column, width int) slab {
	if b.rows != nil {
		return slab{}
	}
	s, size := b.part(k, depth, column, width), b.Type.Size()
	return slab{uintptr(b.Host) + uintptr((s.row*b.stride+s.column)*size), s.rows, s.cols * size, b.stride * size}
}

// firstSlab is that of a block of a product by b.
func (g *gemm[T]) firstSlab(b matrix, run segment, column, width int) slab {
	if run.rows == 0 {
		return slab{}
	}
	return slabOf(b, run.start, slabDepth(kernelsFor(g.set, g.a, b), run.rows), column, width)
}

// fetchPace has the last tiles of a slab prefetch, so that the lines are still in the cache when they are wanted.
type fetchPace struct{ idleTiles, step int }

// paceFetch points p at next, for so many tiles of some columns.
func paceFetch[T simd.Float](p *simd.Product[T], next slab, tiles, columns int) fetchPace {
	const leastStep = 16
	perTile := columns * p.Depth * sizeOf[T]() / simd.FetchPeriod
	if next.rows == 0 || perTile == 0 {
		return fetchPace{}
	}
	width := next.width + kernel.Alignment/2 // a row may end in one more line
	bytes := next.rows * width
	busyTiles := min(kernel.CeilDiv(bytes, perTile*leastStep), tiles)
	p.Fetch, p.FetchEnd, p.FetchWidth, p.FetchRow = next.start, next.start+uintptr(width), width, next.stride
	return fetchPace{tiles - busyTiles, min(kernel.CeilDiv(bytes, perTile*busyTiles)+1, kernel.Alignment)}
}

// nextStep is the next tile's.
func (f *fetchPace) nextStep() int {
	f.idleTiles--
	if f.idleTiles >= 0 {
		return 0
	}
	return f.step
}
