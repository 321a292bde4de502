package cpu

import (
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// stored is a rectangle of a matrix's rows and columns as they lie.
type stored struct{ row, rows, column, cols int }

// part is a rectangle of m, as it lies.
func (m matrix) part(row, rows, column, cols int) stored {
	if m.transposed {
		return stored{column, cols, row, rows}
	}
	return stored{row, rows, column, cols}
}

// viewOf views a part of m as elements of T, whatever it holds, for a microkernel that reads its type.
func viewOf[T simd.Float](m matrix, s stored) []T {
	b := m.Slice(s.row*m.stride+s.column, (s.rows-1)*m.stride+s.cols)
	return unsafe.Slice((*T)(b.Host), b.Bytes()/sizeOf[T]())
}

// read returns a part of m in T, with its stride. If it must be widened, gathered or paired, that is done in the given area.
// rowsAreDeep says that the stored rows run along the product's depth.
func (g *gemm[T]) read(m matrix, area int, s stored, rowsAreDeep bool) (values []T, stride int) {
	switch {
	case g.paired() && rowsAreDeep:
		return g.readPairs(m, area, s)
	case g.paired():
		values = g.area(area, g.elements(s.rows)*s.cols)
		g.interleave(values, s.cols, m, s)
	case m.rows != nil:
		values = g.area(area, s.rows*s.cols)
		for i, at := range m.rows[s.row:][:s.rows] {
			g.widen(values[i*s.cols:], m.Buffer, span(int(at)*m.stride+s.column, s.cols))
		}
	case m.Type == typeOf[T]():
		return viewOf[T](m, s), m.stride
	default:
		values = g.area(area, s.rows*s.cols)
		g.widen(values, m.Buffer, rectangle{s.row*m.stride + s.column, s.rows, s.cols, m.stride, s.cols})
	}
	return values, s.cols
}

// source is a part of B, with the microkernels that read it.
type source[T simd.Float] struct {
	*simd.Reader[T]
	values []T
	stride int
}

// halfReader is the reader of B's half type, or nil if there is none or if B must be staged anyway.
func (g *gemm[T]) halfReader() *simd.Reader[T] {
	switch {
	case g.b.rows != nil || g.BFloat16.Step == 0:
		return nil
	case g.b.Type == kernel.BFloat16:
		return &g.BFloat16
	case g.b.Type == kernel.Float16:
		return &g.Float16
	default:
		return nil
	}
}

// readB returns a part of B, where it lies if the microkernels can read that.
func (g *gemm[T]) readB(k, depth, column, width int) source[T] {
	s := g.b.part(k, depth, column, width)
	if r := g.halfReader(); r != nil {
		return source[T]{r, viewOf[T](g.b, s), g.b.stride}
	}
	values, stride := g.read(g.b, stagedB, s, g.b.transposed)
	return source[T]{&g.Plain, values, stride}
}

// keptRows is a staged copy of whole rows of A, which serves each block of them in turn.
type keptRows[T simd.Float] struct {
	of            unsafe.Pointer
	first, height int
	values        []T
}

// keepA stages the rows of a block once, if they need that and can stay in the cache.
func (g *gemm[T]) keepA(row, height int) {
	inPlace := g.a.Type == typeOf[T]() && g.a.rows == nil
	if inPlace || g.a.transposed || g.paired() || height > fewRows || height*g.depth*sizeOf[T]() > cachedABytes || g.keeps(row, height) {
		return
	}
	values, _ := g.read(g.a, keptA, stored{row, height, 0, g.depth}, true)
	g.kept = keptRows[T]{g.a.Host, row, height, values}
}

func (g *gemm[T]) keeps(row, height int) bool {
	return g.kept.of == g.a.Host && row >= g.kept.first && row+height <= g.kept.first+g.kept.height
}

// readA returns rows of A, each of which begins stride elements after the last: row-major, or else in panels.
func (g *gemm[T]) readA(row, rows, k, depth int) (a []T, stride int) {
	if g.keeps(row, rows) {
		return g.kept.values[(row-g.kept.first)*g.depth+k:], g.depth
	}
	a, stride = g.read(g.a, stagedA, g.a.part(row, rows, k, depth), !g.a.transposed)
	if !g.a.transposed {
		return a, stride
	}
	depth = g.elements(depth)
	// Panels that are a multiple of a page apart would compete for one set of the cache as they are written.
	padded := (kernel.CeilDiv(depth, 8) | 1) * 8
	packed, panels := g.area(packedA, packedARows*padded), rows/simd.PanelRows
	if panels > 0 {
		g.packing = simd.Pack[T]{Dst: packed, Src: a, Depth: depth, Panels: panels, Stride: stride, Pitch: simd.PanelRows * padded}
		g.PackA(&g.packing)
	}
	if done := panels * simd.PanelRows; done < rows {
		g.packing = simd.Pack[T]{Dst: packed[done*padded:], Src: a[done:], Depth: depth, Panels: 1, Stride: stride}
		simd.PackPanels(&g.packing, simd.PanelRows, rows-done, false)
	}
	return packed, padded
}

// edgePitch is the width of a last panel of B that has only so many columns.
func (g *gemm[T]) edgePitch(columns int) int { return kernel.RoundUp(columns, g.Strip) }

func (g *gemm[T]) packB(k, depth, column, width int) []T {
	n := g.elements(depth)
	packed, whole := g.area(packedB, n*g.edgePitch(width)), width/g.Width*g.Width
	if g.b.transposed {
		for j := 0; j < width; j += g.Strip {
			panel := j / g.Width * g.Width
			g.packStrip(packed[panel*n+j-panel:], min(g.edgePitch(width-panel), g.Width), k, depth, column+j, min(g.Strip, width-j))
		}
		return packed
	}
	if whole > 0 {
		g.packRows(packed, k, depth, column, whole)
	}
	if whole < width {
		g.packEdge(packed[whole*n:], k, depth, column+whole, width-whole)
	}
	return packed
}

// packRows packs whole panels of a row-major B, so many rows at a time that any staged copy stays small.
func (g *gemm[T]) packRows(dst []T, k, depth, column, width int) {
	n, step := g.elements(depth), width
	if g.paired() || g.b.rows != nil || g.b.Type != typeOf[T]() && g.halfReader() == nil {
		step = g.Width
	}
	for j := 0; j < width; j += step {
		if g.paired() {
			g.interleave(dst[j*n:], g.Width, g.b, stored{k, depth, column + j, step})
			continue
		}
		b := g.readB(k, depth, column+j, step)
		g.packing = simd.Pack[T]{Dst: dst[j*n:][:step*n], Src: b.values, Depth: n, Panels: step / g.Width, Stride: b.stride}
		b.PackRows(&g.packing)
	}
}

// packEdge packs the last columns of a row-major B, which do not fill a panel.
func (g *gemm[T]) packEdge(dst []T, k, depth, column, width int) {
	src, stride := g.read(g.b, stagedB, stored{k, depth, column, width}, false)
	pitch := g.edgePitch(width)
	if width < pitch {
		clear(dst)
	}
	g.widen(dst, bufferOf(src), rectangle{0, g.elements(depth), width, stride, pitch})
}

// packStrip packs up to a strip of a transposed B into rows that are pitch apart.
func (g *gemm[T]) packStrip(dst []T, pitch, k, depth, column, width int) {
	n, done := g.elements(depth), 0
	if whole := depth / simd.HalfStep * simd.HalfStep; whole > 0 && width == g.Strip {
		b := g.readB(k, whole, column, width)
		done = g.elements(whole)
		g.packing = simd.Pack[T]{Dst: dst, Src: b.values, Depth: done, Stride: b.stride, Pitch: pitch}
		b.PackStrip(&g.packing)
		k, depth = k+whole, depth-whole
	}
	if done == n {
		return
	}
	// What is left is padded with zeros to a whole strip and whole steps, and transposed aside.
	n -= done
	src, stride := g.read(g.b, stagedB, stored{column, width, k, depth}, true)
	steps := kernel.RoundUp(n, g.Plain.Step)
	both := g.area(packedA, 2*g.Strip*steps)
	padded, transposed := both[:g.Strip*steps], both[g.Strip*steps:]
	clear(padded)
	g.widen(padded, bufferOf(src), rectangle{0, width, n, stride, steps})
	g.packing = simd.Pack[T]{Dst: transposed, Src: padded, Depth: steps, Stride: steps, Pitch: g.Strip}
	g.Plain.PackStrip(&g.packing)
	g.widen(dst[done*pitch:], bufferOf(transposed), rectangle{0, n, g.Strip, g.Strip, pitch})
}

// pack packs n columns: whole panels with the microkernel, and the rest padded.
func (g *gemm[T]) pack(whole func(*simd.Pack[T]), dst, src []T, stride, depth, panel, n int, transposed bool) {
	panels := n / panel
	if panels > 0 {
		g.packing = simd.Pack[T]{Dst: dst[:panels*panel*depth], Src: src, Depth: depth, Panels: panels, Stride: stride}
		whole(&g.packing)
	}
	done := panels * panel
	if done < n {
		skip := done
		if transposed {
			skip *= stride
		}
		rest := simd.Pack[T]{Dst: dst[done*depth:], Src: src[skip:], Depth: depth, Panels: 1, Stride: stride}
		simd.PackPanels(&rest, panel, n-done, transposed)
	}
}
