package cpu

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// gatedExperts takes two loops. The first gathers tokens as it reads them, and applies SwiGLU and the
// pair's weight to each block while that is in the cache. The second adds its products to their tokens.
func (e engine[T]) gatedExperts(c kernel.GatedExperts) error {
	s := schedules.Get()
	defer schedules.Put(s)
	if err := s.read(c.Segments()); err != nil {
		return err
	}
	slots := c.Token.Len
	memory := borrow(slots * (c.Hidden + 1) * sizeOf[T]())
	defer lentScratch.Put(memory)
	hidden, weights := kernel.Elements[T](*memory)[:slots*c.Hidden], kernel.Elements[T](*memory)[slots*c.Hidden:]
	for pair, slot := range kernel.Elements[int32](c.Slot) {
		weights[slot] = kernel.Elements[T](c.Weights)[pair]
	}
	tasks := s.cutProducts(slots, kernel.MatMul{N: c.Hidden, K: c.Width, TransB: true, B: c.GateUp}, e.blockOfC)
	parallel.LoopBy(tasks, s.tasksPerRange(tasks), gateUpBody[T]{c, e, s, hidden, weights})
	e.multiplyAndScatter(s, c.Token, kernel.SegmentMatMul{K: c.Hidden, N: c.Width, TransW: true, X: bufferOf(hidden), W: c.Down, Y: c.Y})
	return nil
}

type gateUpBody[T simd.Float] struct {
	kernel.GatedExperts
	engine          engine[T]
	schedule        *schedule
	hidden, weights []T // by slot
}

func (c *gateUpBody[T]) Run(lo, hi int) {
	g := c.engine.newGEMM()
	defer c.engine.scratch.put(g.scratch)
	g.a, g.depth = matrix{Buffer: c.X, stride: c.Width, rows: kernel.Elements[int32](c.Token)}, c.Width
	g.c = matrix{Buffer: c.Saved, stride: 2 * c.Hidden}
	rows, saved := rowKernels[T]{c.engine.Set, g.scratch}, c.engine.newRows()
	defer saved.release()
	for task := lo; task < hi; task++ {
		j, row, column := c.schedule.find(task, c.Hidden)
		run := j.segments[0]
		top, height, width := run.start+row, min(j.height, run.rows-row), min(j.width, c.Hidden-column)
		g.b = packedMatrix(c.GateUp, run.weight, c.Width, 2*c.Hidden, true)
		g.following = g.firstSlab(g.b, segment{rows: c.Width}, c.Hidden+column, width)
		g.block(top, height, column, width)
		g.following = g.firstSlab(g.b, segment{rows: c.Width}, column+width, width) // that of the next task, as a rule
		g.block(top, height, c.Hidden+column, width)
		for slot := top; slot < top+height; slot++ {
			at, hidden := slot*2*c.Hidden+column, c.hidden[slot*c.Hidden+column:][:width]
			rows.swiGLU(hidden, saved.read(0, c.Saved, at, width), saved.read(1, c.Saved, at+c.Hidden, width))
			rows.scale(hidden, hidden, c.weights[slot])
		}
	}
}

// multiplyAndScatter is a segment product, each of whose rows is added to its token's row of Y. A task owns
// a block of Y and takes the experts in order, so a token's sum depends on no other token.
func (e engine[T]) multiplyAndScatter(s *schedule, token kernel.Buffer, c kernel.SegmentMatMul) {
	body := scatteringBody[T]{SegmentMatMul: c, engine: e, segments: s.segments, token: kernel.Elements[int32](token)}
	tokens, panels := c.Y.Len/c.N, kernel.CeilDiv(c.N, e.GEMM.Width)
	// Cutting the tokens repeats the packing of the weights, so that comes last.
	workers := parallel.Workers()
	across := min(kernel.RoundUp(kernel.CeilDiv(c.N, widestBlock(&e.GEMM, c.K)), workers), panels)
	body.width = kernel.CeilDiv(panels, across) * e.GEMM.Width
	across = kernel.CeilDiv(c.N, body.width)
	const tallest = 8192 // bounds a task's memory
	body.height = min(max(kernel.CeilDiv(tokens, max(workers/across, 1)), packedARows), tallest)
	tasks := across * kernel.CeilDiv(tokens, body.height)
	parallel.LoopBy(tasks, tasksPerRange(tasks, work(kernel.MatMul{Batch: 1, M: token.Len, N: c.N, K: c.K}), tasks), body)
}

type scatteringBody[T simd.Float] struct {
	kernel.SegmentMatMul
	engine        engine[T]
	segments      []segment
	token         []int32 // of each slot, ascending within a segment
	height, width int     // of a block
}

func (c *scatteringBody[T]) Run(lo, hi int) {
	g := c.engine.newGEMM()
	defer c.engine.scratch.put(g.scratch)
	g.a, g.depth = matrix{Buffer: c.X, stride: c.K}, c.K
	across := kernel.CeilDiv(c.N, c.width)
	for task := lo; task < hi; task++ {
		top, column := task/across*c.height, task%across*c.width
		height, width := min(c.height, c.Y.Len/c.N-top), min(c.width, c.N-column)
		sums := g.area(tokenSums, height*width)
		clear(sums)
		for i, run := range c.segments {
			next := packedMatrix(c.W, c.segments[(i+1)%len(c.segments)].weight, c.K, c.N, c.TransW)
			g.following = g.firstSlab(next, segment{rows: c.K}, column, width)
			c.addExpert(&g, sums, run, top, column, width)
		}
		g.narrow(c.Y, sums, rectangle{top*c.N + column, height, width, c.N, width})
	}
}

// addExpert adds one expert's part to sums, whose rows are those of the tokens from top on.
func (c *scatteringBody[T]) addExpert(g *gemm[T], sums []T, run segment, top, column, width int) {
	tokens := c.token[run.start:][:run.rows]
	first, _ := slices.BinarySearch(tokens, int32(top))
	end, _ := slices.BinarySearch(tokens, int32(top+len(sums)/width))
	if first == end {
		return
	}
	products := g.area(wideC, (end-first)*width)
	g.b = packedMatrix(c.W, run.weight, c.K, c.N, c.TransW)
	g.sumInto(target[T]{run.start + first, end - first, column, width, products, width, false})
	rows := rowKernels[T]{c.engine.Set, g.scratch}
	for i, token := range tokens[first:end] {
		sum := sums[(int(token)-top)*width:][:width]
		rows.add(sum, sum, products[i*width:])
	}
}
