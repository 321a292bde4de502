package cpu

import (
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// A task owns a block of C and needs no other task. For each slab of depth it
// packs its part of B to stay in the second-level cache, and runs six rows of A
// at a time, from the first-level cache, along it. A row-major A is read where
// it lies. Half types are widened as they are packed, and C is rounded once, at the end.
//
// An element of C is the bias plus the sum of each slab in turn, and the slabs depend only on
// the depth. Every way through a product keeps to that, so the bits of an element
// depend neither on how C is cut nor on how many rows and columns it has.
const (
	wideCElements = 3 << 16
	packedARows   = 16 * simd.PanelRows
)

// The areas of scratch memory that a product uses.
const (
	packedB = iota
	packedA
	stagedA
	stagedB
	keptA
	slabSums
	wideC
	tokenSums
)

// matrix is a row-major matrix, or its transpose, within a buffer.
type matrix struct {
	kernel.Buffer
	stride     int
	transposed bool
	rows       []int32 // if set, stored row i is row rows[i] of the buffer
}

func address[T simd.Float](s []T) unsafe.Pointer { return unsafe.Pointer(&s[0]) }

// packedMatrix is the i-th of a batch of matrices that are rows × cols after any transposition.
func packedMatrix(b kernel.Buffer, i, rows, cols int, transposed bool) matrix {
	if transposed {
		rows, cols = cols, rows
	}
	return matrix{Buffer: b.Slice(i*rows*cols, rows*cols), stride: cols, transposed: transposed}
}

// gemm computes blocks of c = a·b + bias. The inner index runs to depth, or over runs if there are any.
type gemm[T simd.Float] struct {
	*simd.GEMM[T]
	converter[T]
	set        *simd.Set[T]
	a, b, c    matrix
	bias       kernel.Buffer
	accumulate bool
	depth      int
	runs       []segment
	epilogue   epilogue[T]
	kept       keptRows[T]
	following  slab // the first of the next block, if that is known
}

// newGEMM takes scratch memory, which the caller must put back.
func (e engine[T]) newGEMM() gemm[T] {
	return gemm[T]{GEMM: &e.GEMM, converter: e.converter(), set: e.Set}
}

// target is a block of C, and where its sums are made: in rows that are stride apart.
type target[T simd.Float] struct {
	row, height, column, width int
	sums                       []T
	stride                     int
	final                      bool // the sums are C itself
}

// from is the part of t from its j-th column on.
func (t target[T]) from(j int) target[T] {
	t.column, t.width, t.sums = t.column+j, t.width-j, t.sums[j:]
	return t
}

// block computes a block of C.
func (g *gemm[T]) block(row, height, column, width int) {
	if g.c.Type == typeOf[T]() && !g.c.transposed {
		g.sumInto(target[T]{row, height, column, width, kernel.Elements[T](g.c.Buffer)[row*g.c.stride+column:], g.c.stride, true})
		return
	}
	step := max(wideCElements/width/packedARows, 1) * packedARows
	if kernelsFor(g.set, g.a, g.b).Tiles != nil {
		step = max(step, tiledRows)
	}
	for top := row; top < row+height; top += step {
		rows := min(step, row+height-top)
		t := target[T]{top, rows, column, width, g.area(wideC, rows*width), width, false}
		if g.c.transposed {
			g.sumTransposed(t)
			continue
		}
		g.sumInto(t)
		g.narrow(g.c.Buffer, t.sums, rectangle{top*g.c.stride + column, rows, width, g.c.stride, width})
		g.epilogue.finish(top, rows, column, width)
	}
}

// sumTransposed computes a block of a transposed C, which is of type T.
func (g *gemm[T]) sumTransposed(t target[T]) {
	c := kernel.Elements[T](g.c.Buffer)[t.column*g.c.stride+t.row:]
	if g.accumulate {
		g.transposeByStrips(g.set, t.sums, t.stride, c, g.c.stride, t.width, t.height)
	}
	g.sumInto(t)
	g.transposeByStrips(g.set, c, g.c.stride, t.sums, t.stride, t.height, t.width)
}

// sumInto computes a block of the product.
func (g *gemm[T]) sumInto(t target[T]) {
	g.GEMM = kernelsFor(g.set, g.a, g.b)
	first := g.zeros[:t.width]
	if g.accumulate {
		first = nil
	} else if g.bias.Present() {
		first = g.chunks[0][:t.width]
		g.widen(first, g.bias, span(t.column, t.width))
	}
	if g.Tiles != nil {
		g.sumInTiles(t, first)
		return
	}
	if g.runs == nil && streams(g.GEMM, g.a, g.b, t.height, g.depth) {
		g.stream(t, first)
		return
	}
	runs := g.runs
	if runs == nil {
		runs = []segment{{rows: g.depth}}
		g.keepA(t.row, t.height)
	}
	for _, run := range runs {
		g.sumRun(t, first, run)
		first = nil
	}
}

// slabDepth cuts a depth evenly into slabs of about the size that the microkernels ask for.
func slabDepth[T simd.Float](g *simd.GEMM[T], depth int) int {
	const multiple = 2 * simd.HalfStep
	deepest := (g.Depth + g.Depth/4) * termsPerElement(g)
	return min(kernel.EvenParts(depth, deepest, multiple), depth)
}

// sumRun sets each row of the sums to first, or to itself if first is nil, plus the product over a run of depth.
func (g *gemm[T]) sumRun(t target[T], first []T, run segment) {
	depth := slabDepth(g.GEMM, run.rows)
	for k := 0; k < run.rows; k += depth {
		part, next := t, g.following
		left := run.rows - k - depth
		if left > 0 {
			part.final, next = false, slabOf(g.b, run.start+k+depth, min(depth, left), t.column, t.width)
		}
		g.sumSlab(part, first, run.start+k, min(depth, run.rows-k), next)
		first = nil
	}
}

// sumSlab is sumRun for one slab. It prefetches the next meanwhile.
func (g *gemm[T]) sumSlab(t target[T], first []T, k, depth int, next slab) {
	p := &g.product
	p.B, p.Depth, p.CRow = g.packB(k, depth, t.column, t.width), g.elements(depth), t.stride
	fetch := paceFetch(p, next, kernel.CeilDiv(t.height, simd.PanelRows), t.width/g.Width*g.Width)
	strip := kernel.EvenParts(t.height, packedARows, simd.PanelRows)
	for top := 0; top < t.height; top += strip {
		rows := min(strip, t.height-top)
		a, aRow := g.readA(t.row+top, rows, k, depth)
		for i, n := 0, 0; i < rows; i += n {
			n = g.tileRows(rows - i)
			p.A, p.ARow = a[i*aRow:], aRow
			p.Next = uintptr(address(p.A)) + uintptr(n*aRow*sizeOf[T]())
			p.C, p.FetchStep = t.sums[(top+i)*t.stride:][:(n-1)*t.stride+t.width], fetch.nextStep()
			beginAt(p, first)
			g.multiply(p, n, t.width)
		}
		if t.final {
			g.epilogue.finish(t.row+top, rows, t.column, t.width)
		}
	}
}

// tileRows is how many to take next of the rows that are left. Tiles are even, since a low one waits for its sums.
func (g *gemm[T]) tileRows(left int) int {
	if g.a.transposed { // its panels are whole
		return min(left, simd.PanelRows)
	}
	return kernel.EvenParts(left, simd.PanelRows, 1)
}

// beginAt has p add its sums to the row first, or if that is nil, to its own C.
func beginAt[T simd.Float](p *simd.Product[T], first []T) {
	p.Init, p.InitRow = first, 0
	if first == nil {
		p.Init, p.InitRow = p.C, p.CRow
	}
}

// multiply runs the microkernels along whole panels, then along whole vectors, and last through a spare tile.
func (g *gemm[T]) multiply(p *simd.Product[T], rows, width int) {
	wide, narrow := g.Multiply[rows-1], g.Narrow[rows-1]
	if g.a.transposed {
		wide, narrow = g.MultiplyPacked[rows-1], g.NarrowPacked[rows-1]
	}
	p.Panels = width / g.Width
	if p.Panels > 0 {
		wide(p)
	}
	done := p.Panels * g.Width
	if done == width {
		return
	}
	edge := &g.edge
	*edge = *p
	edge.B, edge.BRow, edge.Panels = p.B[done*p.Depth:], g.edgePitch(width-done), (width-done)/g.Lanes
	edge.C, edge.Init = p.C[done:], p.Init[done:]
	if edge.Panels > 0 {
		narrow(edge)
	}
	edge.B, done = edge.B[edge.Panels*g.Lanes:], done+edge.Panels*g.Lanes
	if done == width {
		return
	}
	edge.C, edge.CRow, edge.Init, edge.InitRow, edge.Panels = g.acc[:], g.Lanes, g.acc[:], g.Lanes, 1
	for i := range rows {
		copy(edge.C[i*g.Lanes:][:g.Lanes], g.zeros[:])
		copy(edge.C[i*g.Lanes:], p.Init[i*p.InitRow:][done:width])
	}
	narrow(edge)
	for i := range rows {
		copy(p.C[i*p.CRow:][done:width], edge.C[i*g.Lanes:])
	}
}
