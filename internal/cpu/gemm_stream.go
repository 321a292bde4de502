package cpu

import "github.com/fusegrad/fusegrad/internal/cpu/simd"

// A product of a few rows uses each element of B only a few times, so packing
// would cost more than it saves. These read B once, in the order in which it lies.
const (
	fewRows = 3 * simd.PanelRows
	// streamedElements of B are taken at a time, to stay in the first-level cache for a second group of rows.
	streamedElements = 4096
	// streamedWidth is the most columns of a task. They must fit a chunk.
	streamedWidth = 1024
)

// stream adds to c the product of the few rows of A from row on.
func (g *gemm[T]) stream(c []T, stride, row, rows, column, width int) {
	a, aRow := g.read(g.a, packedA, row, rows, 0, g.depth)
	whole, depth := width/g.Width*g.Width, g.depth
	if g.b.transposed {
		whole, depth = width/simd.DotColumns*simd.DotColumns, g.depth/simd.HalfStep*simd.HalfStep
		g.streamAlongDepth(c, stride, a, aRow, rows, column, whole, depth)
	} else {
		g.streamAlongWidth(c, stride, a, aRow, rows, column, whole)
	}
	// What is left over is narrow, and goes the usual way.
	for j := 0; depth < g.depth && j < whole; j += packedBRow / sizeOf[T]() {
		g.sumSlab(c[j:], stride, nil, row, rows, column+j, min(packedBRow/sizeOf[T](), whole-j), depth, g.depth-depth)
	}
	for k := 0; whole < width && k < g.depth; k += g.Depth {
		g.sumSlab(c[whole:], stride, nil, row, rows, column+whole, width-whole, k, min(g.Depth, g.depth-k))
	}
}

func (g *gemm[T]) streamAlongWidth(c []T, stride int, a []T, aRow, rows, column, width int) {
	const shallowest = 8
	p := &g.product
	p.Panels, p.ARow, p.CRow, p.InitRow = width/g.Width, aRow, stride, stride
	for k := 0; width > 0 && k < g.depth; k += p.Depth {
		// Not from the width, which depends on the number of workers.
		p.Depth = min(max(streamedElements/min(g.b.stride, streamedWidth), shallowest), g.depth-k)
		p.B, p.BRow = g.read(g.b, widened, k, p.Depth, column, width)
		p.Next = g.b.ahead(address(p.B), (k+p.Depth)*g.b.stride+column)
		for i := 0; i < rows; i += simd.PanelRows {
			n := min(simd.PanelRows, rows-i)
			p.A, p.C = a[i*aRow+k:][:(n-1)*aRow+p.Depth], c[i*stride:][:(n-1)*stride+width]
			p.Init = p.C
			g.MultiplyInPlace[n-1](p)
			p.Next = uintptr(address(p.B))
		}
	}
}

func (g *gemm[T]) streamAlongDepth(c []T, stride int, a []T, aRow, rows, column, width, depth int) {
	if depth == 0 {
		return
	}
	p, step := &g.product, max(streamedElements/depth/simd.DotColumns, 1)*simd.DotColumns
	p.Depth, p.ARow, p.CRow = depth, aRow, stride
	for j := 0; j < width; j += step {
		columns := min(step, width-j)
		p.B, p.BRow = g.read(g.b, widened, 0, depth, column+j, columns)
		p.Panels, p.Next = columns/simd.DotColumns, g.b.ahead(address(p.B), (column+j+step)*g.b.stride)
		for i := 0; i < rows; i += simd.DotRows {
			n := min(simd.DotRows, rows-i)
			p.A, p.C = a[i*aRow:][:(n-1)*aRow+depth], c[i*stride+j:][:(n-1)*stride+columns]
			g.Dots[n-1](p)
			p.Next = uintptr(address(p.B))
		}
	}
}
