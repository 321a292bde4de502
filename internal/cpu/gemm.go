package cpu

import (
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// A task owns a block of C and needs no other task. For each slab of depth it
// packs its part of B to stay in the second-level cache, and runs six rows of A
// at a time, from the first-level cache, along it. A row-major A is read where
// it lies. The slabs are fixed, so the sums do not depend on how C is cut.
// Half types are widened as they are packed, and C is rounded once, at the end.
const (
	packedBRow    = 1 << 10 // bytes
	packedARows   = 16 * simd.PanelRows
	wideCElements = 3 << 16
	flopsPerTask  = 1 << 20
)

// The areas of scratch memory that a product uses.
const (
	packedB = iota
	packedA
	widened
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

// ahead is what to prefetch while part is in use: the element at offset, unless part is a widened copy.
func (m matrix) ahead(part unsafe.Pointer, offset int) uintptr {
	if m.Type.IsHalf() {
		return uintptr(part)
	}
	return uintptr(m.Host) + uintptr(offset*m.Type.Size())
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
	a, b, c    matrix
	bias       kernel.Buffer
	accumulate bool
	depth      int
	runs       []segment
	epilogue   epilogue[T]
	finalDepth int // at which a slab leaves C itself complete, or 0
}

// newGEMM takes scratch memory, which the caller must put back.
func (e engine[T]) newGEMM() gemm[T] { return gemm[T]{GEMM: &e.GEMM, converter: e.converter()} }

// matMulLoop has a task for each block of C.
type matMulLoop[T simd.Float] struct {
	e             engine[T]
	c             kernel.MatMul
	height, width int         // of a block
	down, across  int         // the blocks of one matrix
	epilogue      *mapPlan[T] // or nil
}

func (e engine[T]) cutProduct(c kernel.MatMul) matMulLoop[T] {
	l := matMulLoop[T]{e: e, c: c}
	l.height, l.width = e.blockOfC(c, parallel.Workers())
	l.down, l.across = kernel.CeilDiv(c.M, l.height), kernel.CeilDiv(c.N, l.width)
	return l
}

func (l *matMulLoop[T]) tasks() int { return l.c.Batch * l.down * l.across }

func (l *matMulLoop[T]) bunch() int { return tasksPerRange(l.tasks(), l.c.Batch*l.c.M*l.c.N*l.c.K) }

func (l *matMulLoop[T]) start() { parallel.LoopBy(l.tasks(), l.bunch(), *l) }

func (l *matMulLoop[T]) Run(lo, hi int) {
	c := &l.c
	g := l.e.newGEMM()
	g.bias, g.accumulate, g.depth = c.Bias, c.Accumulate, c.K
	defer l.e.scratch.put(g.scratch)
	if l.epilogue != nil {
		g.epilogue = epilogue[T]{l.epilogue.newWorker(), c.N}
		defer l.e.scratch.put(g.epilogue.scratch)
	}
	if c.C.Type == typeOf[T]() && !streamed(*c) {
		g.finalDepth = c.K
	}
	strideA, strideB, strideC := c.Strides()
	for i := lo; i < hi; i++ {
		batch, row, column := i/(l.down*l.across), i/l.across%l.down*l.height, i%l.across*l.width
		g.a = matrix{Buffer: c.A.From(batch * c.M * c.K), stride: strideA, transposed: c.TransA}
		g.b = matrix{Buffer: c.B.From(batch * c.K * c.N), stride: strideB, transposed: c.TransB}
		g.c = matrix{Buffer: c.C.From(batch * c.M * c.N), stride: strideC}
		g.block(row, min(l.height, c.M-row), column, min(l.width, c.N-column), streamed(*c))
	}
}

func streamed(c kernel.MatMul) bool { return c.M <= fewRows && !c.TransA }

// blockOfC sizes the tasks. Cutting the rows repeats the packing of B, so it is
// done only as far as it takes to keep the workers evenly busy.
func (e engine[T]) blockOfC(c kernel.MatMul, workers int) (height, width int) {
	const tasksPerWorker, minHeight = 6, 8 * simd.PanelRows
	panel, widest := e.GEMM.Width, widestBlock[T](c.K)
	if streamed(c) {
		widest = streamedWidth
	}
	panels := kernel.CeilDiv(c.N, panel)
	across := kernel.CeilDiv(panels, widest/panel)
	width = kernel.CeilDiv(panels, across) * panel
	workers = min(workers, c.Batch*max(c.M, fewRows)*c.N*c.K/flopsPerTask)
	down := 1
	for workers > 1 && c.M/(down+1) >= minHeight {
		tasks := c.Batch * across * down
		if tasks%workers == 0 || tasks >= tasksPerWorker*workers {
			break
		}
		down++
	}
	spare := workers / (c.Batch * across * down)
	if spare > 1 {
		width = kernel.CeilDiv(width/panel, spare) * panel
	}
	return kernel.CeilDiv(kernel.CeilDiv(c.M, down), simd.PanelRows) * simd.PanelRows, width
}

// widestBlock is wider for a shallow product, whose B is small and whose time goes to writing C.
func widestBlock[T simd.Float](depth int) int {
	const shallow = 128
	if depth <= shallow {
		return 4 * packedBRow / sizeOf[T]()
	}
	return packedBRow / sizeOf[T]()
}

func (g *gemm[T]) block(row, height, column, width int, streams bool) {
	if g.c.Type == typeOf[T]() {
		g.sumInto(kernel.Elements[T](g.c.Buffer)[row*g.c.stride+column:], g.c.stride, row, height, column, width, streams)
		if streams {
			g.epilogue.finish(row, height, column, width)
		}
		return
	}
	step := max(wideCElements/width/packedARows, 1) * packedARows
	for top := row; top < row+height; top += step {
		rows := min(step, row+height-top)
		c := g.area(wideC, rows*width)
		g.sumInto(c, width, top, rows, column, width, streams)
		g.narrow(g.c.Buffer, c, rectangle{top*g.c.stride + column, rows, width, g.c.stride, width})
		g.epilogue.finish(top, rows, column, width)
	}
}

// sumInto computes a block of the product in c, whose rows are stride apart.
func (g *gemm[T]) sumInto(c []T, stride, row, height, column, width int, streams bool) {
	first := g.zeros[:width]
	if g.accumulate {
		first = nil
	} else if g.bias.Present() {
		first = g.chunks[0][:width]
		g.widen(first, g.bias, span(column, width))
	}
	if streams {
		for i := range height {
			copy(c[i*stride:], first)
		}
		g.stream(c, stride, row, height, column, width)
		return
	}
	runs := g.runs
	if runs == nil {
		runs = []segment{{rows: g.depth}}
	}
	for _, run := range runs {
		for k := 0; k < run.rows; k, first = k+g.Depth, nil {
			g.sumSlab(c, stride, first, row, height, column, width, run.start+k, min(g.Depth, run.rows-k))
		}
	}
}

// sumSlab sets each row of c to first, or to itself if first is nil, plus the product over a slab of depth.
func (g *gemm[T]) sumSlab(c []T, stride int, first []T, row, height, column, width, k, depth int) {
	p := &g.product
	p.B, p.Depth, p.CRow = g.packB(k, depth, column, width), depth, stride
	for top := 0; top < height; top += packedARows {
		rows := min(packedARows, height-top)
		a, aRow := g.readA(row+top, rows, k, depth)
		for i := 0; i < rows; i += simd.PanelRows {
			n := min(simd.PanelRows, rows-i)
			p.A, p.ARow = a[i*aRow:], aRow
			p.Next = uintptr(address(p.A)) + uintptr(simd.PanelRows*aRow*sizeOf[T]())
			p.C = c[(top+i)*stride:][:(n-1)*stride+width]
			p.Init, p.InitRow = first, 0
			if first == nil {
				p.Init, p.InitRow = p.C, stride
			}
			g.multiply(p, n, width)
		}
		if k+depth == g.finalDepth {
			g.epilogue.finish(row+top, rows, column, width)
		}
	}
}

// multiply runs the microkernel along whole panels, and through a spare tile for the last part of one.
func (g *gemm[T]) multiply(p *simd.Product[T], rows, width int) {
	microkernel := g.Multiply[rows-1]
	if g.a.transposed {
		microkernel = g.MultiplyPacked[rows-1]
	}
	p.Panels = width / g.Width
	if p.Panels > 0 {
		microkernel(p)
	}
	done := p.Panels * g.Width
	if done == width {
		return
	}
	edge := &g.edge
	*edge = *p
	edge.B, edge.Panels = p.B[done*p.Depth:], 1
	edge.C, edge.CRow, edge.Init, edge.InitRow = g.acc[:], g.Width, g.zeros[:], 0
	microkernel(edge)
	for i := range rows {
		c, init := p.C[i*p.CRow:], p.Init[i*p.InitRow:]
		for j := done; j < width; j++ {
			c[j] = init[j] + edge.C[i*g.Width+j-done]
		}
	}
}

// read returns a part of m as it is stored, in T, with its stride. If it must be widened or gathered, that is done in the given area.
func (g *gemm[T]) read(m matrix, area, row, rows, column, cols int) (values []T, stride int) {
	if m.transposed {
		row, rows, column, cols = column, cols, row, rows
	}
	if m.rows != nil {
		values = g.area(area, rows*cols)
		for i, at := range m.rows[row : row+rows] {
			g.widen(values[i*cols:], m.Buffer, span(int(at)*m.stride+column, cols))
		}
		return values, cols
	}
	start := row*m.stride + column
	if m.Type == typeOf[T]() {
		return kernel.Elements[T](m.Buffer)[start:][:(rows-1)*m.stride+cols], m.stride
	}
	values = g.area(area, rows*cols)
	g.widen(values, m.Buffer, rectangle{start, rows, cols, m.stride, cols})
	return values, cols
}

// readA returns rows of A, each of which begins stride elements after the last: row-major, or else in panels.
func (g *gemm[T]) readA(row, rows, k, depth int) (a []T, stride int) {
	a, stride = g.read(g.a, widened, row, rows, k, depth)
	if !g.a.transposed {
		return a, stride
	}
	packed := g.area(packedA, packedARows*depth)
	g.pack(g.PackA, packed, a, stride, depth, simd.PanelRows, rows, false)
	return packed, depth
}

func (g *gemm[T]) packB(k, depth, column, width int) []T {
	packed, whole, step := g.area(packedB, depth*(width+g.Width)), g.PackB, width
	if g.b.transposed {
		whole = g.PackBT
	}
	if g.b.Type != typeOf[T]() { // a panel at a time, so that the widened copy stays small
		step = g.Width
	}
	for j := 0; j < width; j += step {
		n := min(step, width-j)
		src, stride := g.read(g.b, widened, k, depth, column+j, n)
		g.pack(whole, packed[j*depth:], src, stride, depth, g.Width, n, g.b.transposed)
	}
	return packed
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
