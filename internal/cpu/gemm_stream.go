package cpu

import (
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// A product of a few rows uses each element of B only a few times, so packing would cost more than it saves.
// These read B where it lies, and prefetch each piece of it while they work on the one before.
const (
	dotRows = 12 // the most for a transposed B
	// The rows of B in a piece, for one tile of rows and for more.
	pieceDepth = 8
	pieceDeep  = 32
	// Lines that lie a multiple of memoryPage bytes apart compete for one set of the first-level cache.
	memoryPage = 4 << 10
)

// streams reports whether so many rows are computed without packing.
func streams[T simd.Float](g *simd.GEMM[T], a, b matrix, rows, depth int) bool {
	switch {
	case !b.transposed:
		return rows <= g.ExtendRows
	case a.transposed || depth%simd.HalfStep != 0:
		return false
	case rowsAreWholePages(b, depth): // its rows share a set of the cache, and would not stay there for a second tile
		return rows <= simd.PanelRows
	default:
		return rows <= dotRows
	}
}

// rowsAreWholePages reports whether the stored rows of a transposed B are a multiple of memoryPage long.
func rowsAreWholePages(b matrix, depth int) bool { return depth*b.Type.Size()%memoryPage == 0 }

// stream is sumRun over the whole depth, for a few rows.
func (g *gemm[T]) stream(t target[T], first []T) {
	unit := g.Width
	if g.b.transposed {
		unit = g.DotColumns
	}
	whole := t
	whole.width = t.width / unit * unit
	if whole.width > 0 {
		a, stride := g.read(g.a, stagedA, g.a.part(t.row, t.height, 0, g.depth), !g.a.transposed)
		switch {
		case !g.b.transposed:
			g.streamRows(whole, first, a, stride)
		case t.height <= g.LongStreams && g.readsInPlace():
			g.streamColumnsInRuns(whole, first, a, stride)
		case g.takesCrowded(t.height):
			usual := g.GEMM
			g.GEMM = usual.Crowded
			g.streamColumnsInRuns(whole, first, a, stride)
			g.GEMM = usual
		default:
			g.streamColumns(whole, first, a, stride)
		}
	}
	if whole.width < t.width { // what is left over is narrow, and is packed
		rest := t.from(whole.width)
		rest.final = false
		g.sumRun(rest, tail(first, whole.width), segment{rows: g.depth})
	}
	if t.final {
		g.epilogue.finish(t.row, t.height, t.column, t.width)
	}
}

// readsInPlace reports whether the microkernels read B as it lies.
func (g *gemm[T]) readsInPlace() bool {
	return !g.paired() && g.b.rows == nil && (g.b.Type == typeOf[T]() || g.halfReader() != nil)
}

// takesCrowded reports whether so many rows by a transposed B are better left to the kernels for rows that are whole pages long.
func (g *gemm[T]) takesCrowded(rows int) bool {
	return g.Crowded != nil && rows <= g.Crowded.LongStreams && rowsAreWholePages(g.b, g.depth) && g.readsInPlace()
}

// tail is s[i:], or nil if s is.
func tail[T any](s []T, i int) []T {
	if s == nil {
		return nil
	}
	return s[i:]
}

// addressOfB is that of an element of a stored row, which may lie past the end: it is only for prefetching.
func (g *gemm[T]) addressOfB(row, column int) uintptr {
	return uintptr(g.b.Host) + uintptr((row*g.b.stride+column)*g.b.Type.Size())
}

// streamColumns takes a transposed B a few stored rows at a time. The prefetching of the next
// few runs through memory in order, and is spread evenly over all the calls on these.
func (g *gemm[T]) streamColumns(t target[T], first, a []T, aRow int) {
	p, columns, slab := &g.product, g.DotColumns, slabDepth(g.GEMM, g.depth)
	tiles := kernel.CeilDiv(t.height, simd.PanelRows)
	height := kernel.CeilDiv(t.height, tiles)
	p.ARow, p.CRow = aRow, t.stride
	for j := 0; j < t.width; j += columns {
		p.Next, p.NextStep = g.addressOfB(t.column+j+columns, 0), kernel.CeilDiv(kernel.Alignment, tiles)
		if j+columns == t.width || g.b.stride > 2*g.depth {
			p.Next, p.NextStep = uintptr(address(a)), 0
		}
		init := tail(first, j)
		for k := 0; k < g.depth; k += slab {
			depth := min(slab, g.depth-k)
			b := g.readB(k, depth, t.column+j, columns)
			p.B, p.BRow, p.Depth = b.values, b.stride, g.elements(depth)
			for i := 0; i < t.height; i += height {
				n := min(height, t.height-i)
				p.A, p.C = a[i*aRow+g.elements(k):][:(n-1)*aRow+p.Depth], t.sums[i*t.stride+j:][:(n-1)*t.stride+columns]
				beginAt(p, init)
				b.Dots[n-1](p)
				p.Next += uintptr(p.NextStep * columns * depth * g.b.Type.Size() / kernel.Alignment)
			}
			init = nil
		}
	}
}

// streamColumnsInRuns deals the stored rows of a transposed B out in runs, one to each column of Dots, so that each reads on through
// memory from call to call. The hardware's prefetcher then takes over, and keeps more lines in flight than a core can ask for.
func (g *gemm[T]) streamColumnsInRuns(t target[T], first, a []T, aRow int) {
	const (
		halfPage = memoryPage / 2
		lead     = 256 // bytes by which prefetching starts ahead of the second slab
	)
	size, columns, depth := g.b.Type.Size(), g.DotColumns, slabDepth(g.GEMM, g.depth)
	// Such rows all fall into a set or two of the cache, which has room for half as many runs. Each then gives two slabs at a time.
	crowded := g.b.stride*size%halfPage == 0 && g.depth > depth
	if crowded {
		columns = g.Lanes
	}
	run := t.width / columns
	if run%2 == 0 && run*g.b.stride*size%halfPage == 0 { // or the runs would be crowded too
		run--
	}
	p, width := &g.product, run*columns
	sums := g.area(slabSums, t.height*width)
	clear(sums)
	for i := 0; i < t.height && (first == nil || g.bias.Present()); i++ {
		init := first
		if first == nil {
			init = t.sums[i*t.stride:]
		}
		g.transposeByStrips(g.set, sums[i*width:], columns, init, run, columns, run)
	}
	b := g.readB(0, g.depth, t.column, width)
	dots, step := b.Dots[t.height-1], depth
	if crowded {
		dots, step = b.SlabDots[t.height-1], 2*depth
	}
	p.ARow, p.BRow, p.CRow = aRow, run*b.stride, width
	for j := range run {
		p.C = sums[j*columns:]
		beginAt(p, nil)
		for k := 0; k < g.depth; k += step {
			at := unsafe.Add(address(b.values), (j*b.stride+k)*size)
			p.A, p.B, p.Depth = a[k:], unsafe.Slice((*T)(at), 1), min(step, g.depth-k)
			p.Slab, p.Next = min(depth, p.Depth), uintptr(at)+uintptr(depth*size+lead)
			dots(p)
		}
	}
	for i := range t.height {
		g.transposeByStrips(g.set, t.sums[i*t.stride:], run, sums[i*width:], columns, run, columns)
	}
	if width < t.width {
		g.streamColumnsInRuns(t.from(width), tail(first, width), a, aRow)
	}
}

// streamRows takes a row-major B a few rows at a time. The sums of a slab are kept aside until it is complete.
func (g *gemm[T]) streamRows(t target[T], first, a []T, stride int) {
	p, slab := &g.product, slabDepth(g.GEMM, g.depth)
	p.ARow, p.ADepth = stride, 1
	if g.a.transposed {
		p.ARow, p.ADepth = 1, stride
	}
	p.CRow, p.Panels = t.width+g.Strip, t.width/g.Width // an odd number of cache lines spreads the rows over the sets
	sums, rows := g.area(slabSums, t.height*p.CRow), rowKernels[T]{g.set, g.scratch}
	for k := 0; k < g.depth; k += slab {
		g.extend(t, sums, a, k, min(k+slab, g.depth))
		for i := range t.height {
			c, init := t.sums[i*t.stride:][:t.width], first
			if first == nil {
				init = c
			}
			rows.add(c, init, sums[i*p.CRow:])
		}
		first = nil
	}
}

// extend sets sums to the product over depths [lo, hi).
func (g *gemm[T]) extend(t target[T], sums, a []T, lo, hi int) {
	p, init, piece := &g.product, g.zeros[:t.width], pieceDepth
	if t.height > simd.PanelRows {
		piece = pieceDeep
	}
	piece *= termsPerElement(g.GEMM)
	tiles := kernel.CeilDiv(t.height, simd.PanelRows)
	height := kernel.CeilDiv(t.height, tiles)
	for k := lo; k < hi; k += piece {
		depth := min(piece, hi-k)
		b := g.readB(k, depth, t.column, t.width)
		p.B, p.BRow, p.Depth = b.values, b.stride, g.elements(depth)
		p.Next = uintptr(address(p.B))
		if p.Next == g.addressOfB(k, t.column) && k+depth < g.depth {
			p.Next = g.addressOfB(k+depth, t.column)
		}
		for i := 0; i < t.height; i += height {
			n := min(height, t.height-i)
			p.A, p.C = a[i*p.ARow+g.elements(k)*p.ADepth:][:(n-1)*p.ARow+(p.Depth-1)*p.ADepth+1], sums[i*p.CRow:][:(n-1)*p.CRow+t.width]
			beginAt(p, init)
			b.Extend[n-1](p)
			p.Next = uintptr(address(p.B))
		}
		init = nil
	}
}
