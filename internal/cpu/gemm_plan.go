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
	// Up to fewRows, reading B takes a good part of a product's time, and reading an A of cachedABytes again does not.
	fewRows      = 384
	cachedABytes = 4 << 20
)

// work measures the time of a product, in multiplications.
func work(c kernel.MatMul) int { return c.Batch * max(c.M, memoryRows) * c.N * max(c.K, memoryRows) }

// tasksPerRange is how many tasks a worker takes at a time, of some that come to so much work in all.
// Only within a range does a task prefetch for the next, so ranges are as long as still come out even.
// If the work is worth sharing at all, no range is more than longest.
func tasksPerRange(tasks, work, longest int) int {
	const (
		smallest = 1 << 16 // multiplications that are worth taking on their own
		ample    = 1 << 25 // and that make a cold start negligible
		many     = 8       // ranges for each worker, which need not come out even
	)
	if work < flopsPerTask/2 {
		return max(tasks, 1)
	}
	workers := parallel.Workers()
	n := min(kernel.CeilDiv(ample*tasks, work), tasks/workers)
	for n > 1 && tasks%(n*workers) != 0 && tasks < many*n*workers {
		n--
	}
	return min(max(n, kernel.CeilDiv(smallest*tasks, work)), longest)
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

func (l *matMulLoop[T]) bunch() int { return tasksPerRange(l.tasks(), work(l.c), l.tasks()) }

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
		batch, row, column := l.corner(i)
		g.a = matrix{Buffer: c.A.From(batch * c.M * c.K), stride: c.StrideA, transposed: c.TransA}
		g.b = l.b(batch)
		g.c = matrix{Buffer: c.C.From(batch * c.M * c.N), stride: c.StrideC, transposed: l.transposedC}
		g.following = slab{}
		if i+1 < hi {
			batch, _, column := l.corner(i + 1)
			g.following = g.firstSlab(l.b(batch), segment{rows: c.K}, column, min(l.width, c.N-column))
		}
		g.block(row, min(l.height, c.M-row), column, min(l.width, c.N-column))
	}
}

func (l *matMulLoop[T]) corner(task int) (batch, row, column int) {
	return task / (l.down * l.across), task / l.across % l.down * l.height, task % l.across * l.width
}

func (l *matMulLoop[T]) b(batch int) matrix {
	return matrix{Buffer: l.c.B.From(batch * l.c.K * l.c.N), stride: l.c.StrideB, transposed: l.c.TransB}
}

// blockOfC sizes the tasks. Of the factors it needs only the types. Cutting the rows repeats
// the packing of B, so it is done only as far as it takes to keep the workers evenly busy.
func (e engine[T]) blockOfC(c kernel.MatMul, workers int) (height, width int) {
	const tasksPerWorker = 6
	a, b := matrix{Buffer: c.A, transposed: c.TransA}, matrix{Buffer: c.B, transposed: c.TransB}
	workers = max(min(workers, 2*work(c)/flopsPerTask), 1)
	if streams(&e.GEMM, a, b, c.M, c.K) {
		return c.M, e.streamedWidth(c, kernel.CeilDiv(workers, c.Batch))
	}
	kernels, panel, minHeight := kernelsFor(e.Set, a, b), e.GEMM.Width, 8*simd.PanelRows
	widest, rowsAtOnce := widestBlock(kernels, c.K), simd.PanelRows
	few := c.M <= fewRows
	if few && !c.TransA && c.M*c.K*sizeOf[T]() <= cachedABytes {
		widest = narrowBlock(widest, panel, c.TransB)
	}
	if kernels.Tiles != nil {
		widest, rowsAtOnce = tiledColumns, simd.TileSide
	}
	panels := kernel.CeilDiv(c.N, panel)
	across := kernel.CeilDiv(panels, widest/panel)
	if few && c.Batch == 1 && panels >= 4*workers {
		across = kernel.RoundUp(across, workers)
	}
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

// narrowBlock leaves room in the cache for the slab that is being prefetched. A row-major B needs longer runs of columns to be read well.
func narrowBlock(widest, panel int, transposed bool) int {
	const leastPanels = 2
	share := 2
	if transposed {
		share = 4
	}
	return max(widest/share/panel, leastPanels) * panel
}
