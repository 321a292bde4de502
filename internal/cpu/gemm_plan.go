package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

const (
	// flopsPerTask is the fewest multiplications that are worth another worker.
	flopsPerTask = 1 << 20
	// memoryRows is about as many rows as can be multiplied in the time that it takes to read B.
	memoryRows = 16
	// widestBytes is the longest row of a block, which must fit a chunk.
	widestBytes = 4 << 10
)

// work measures the time of a product, in multiplications.
func work(c kernel.MatMul) int { return c.Batch * max(c.M, memoryRows) * c.N * max(c.K, memoryRows) }

// tasksPerRange is how many tasks a worker takes at a time, of some that come to so much work in all.
func tasksPerRange(tasks, work int) int {
	const smallest = 1 << 16 // multiplications that are worth taking on their own
	if work < flopsPerTask/2 {
		return max(tasks, 1)
	}
	return kernel.CeilDiv(smallest*tasks, work)
}

// matMulLoop has a task for each block of C.
type matMulLoop[T simd.Float] struct {
	e             engine[T]
	c             kernel.MatMul
	transposedC   bool        // c is the transpose of the product that was asked for
	height, width int         // of a block
	down, across  int         // the blocks of one matrix
	epilogue      *mapPlan[T] // or nil
}

func (e engine[T]) cutProduct(c kernel.MatMul) matMulLoop[T] {
	l := matMulLoop[T]{e: e, c: c}
	l.c.StrideA, l.c.StrideB, l.c.StrideC = c.Strides()
	// The gradient of a thin matrix is streamed as its transpose, which spares packing the large factor.
	if c.TransA && !c.TransB && c.N < e.GEMM.Width && c.M >= 2*e.GEMM.Width && !c.Bias.Present() && c.C.Type == typeOf[T]() {
		l.transposedC = true
		l.c.M, l.c.N, l.c.A, l.c.B = c.N, c.M, c.B, c.A
		l.c.StrideA, l.c.StrideB = l.c.StrideB, l.c.StrideA
	}
	l.height, l.width = e.blockOfC(l.c, parallel.Workers())
	l.down, l.across = kernel.CeilDiv(l.c.M, l.height), kernel.CeilDiv(l.c.N, l.width)
	return l
}

func (l *matMulLoop[T]) tasks() int { return l.c.Batch * l.down * l.across }

func (l *matMulLoop[T]) bunch() int { return tasksPerRange(l.tasks(), work(l.c)) }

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
	for i := lo; i < hi; i++ {
		batch, row, column := i/(l.down*l.across), i/l.across%l.down*l.height, i%l.across*l.width
		g.a = matrix{Buffer: c.A.From(batch * c.M * c.K), stride: c.StrideA, transposed: c.TransA}
		g.b = matrix{Buffer: c.B.From(batch * c.K * c.N), stride: c.StrideB, transposed: c.TransB}
		g.c = matrix{Buffer: c.C.From(batch * c.M * c.N), stride: c.StrideC, transposed: l.transposedC}
		g.block(row, min(l.height, c.M-row), column, min(l.width, c.N-column))
	}
}

// blockOfC sizes the tasks. Of the factors it needs only the types. Cutting the rows repeats
// the packing of B, so it is done only as far as it takes to keep the workers evenly busy.
func (e engine[T]) blockOfC(c kernel.MatMul, workers int) (height, width int) {
	const tasksPerWorker = 6
	a, b := matrix{Buffer: c.A, transposed: c.TransA}, matrix{Buffer: c.B, transposed: c.TransB}
	workers = max(min(workers, 2*work(c)/flopsPerTask), 1)
	if streams(a, b, c.M, c.K) {
		return c.M, e.streamedWidth(c, kernel.CeilDiv(workers, c.Batch))
	}
	kernels, panel, minHeight := kernelsFor(e.Set, a, b), e.GEMM.Width, 8*simd.PanelRows
	widest, rowsAtOnce := widestBlock(kernels, c.K), simd.PanelRows
	if kernels.Tiles != nil {
		widest, rowsAtOnce = tiledColumns, simd.TileSide
	}
	panels := kernel.CeilDiv(c.N, panel)
	across := kernel.CeilDiv(panels, widest/panel)
	width = kernel.CeilDiv(panels, across) * panel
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
	return kernel.RoundUp(kernel.CeilDiv(c.M, down), rowsAtOnce), width
}

// streamedWidth gives each worker as many columns, in as few tasks as can be: each begins with nothing prefetched.
func (e engine[T]) streamedWidth(c kernel.MatMul, workers int) int {
	unit := e.GEMM.Width
	if c.TransB {
		unit = e.GEMM.DotColumns
	}
	across := kernel.RoundUp(kernel.CeilDiv(c.N*sizeOf[T](), widestBytes), workers)
	return kernel.CeilDiv(kernel.CeilDiv(c.N, unit), across) * unit
}

// widestBlock is the most columns whose slab of B stays in the second-level cache.
func widestBlock[T simd.Float](g *simd.GEMM[T], depth int) int {
	bytes := min(g.Depth<<10*termsPerElement(g)/slabDepth(g, depth), widestBytes)
	return bytes / sizeOf[T]() / g.Width * g.Width
}
