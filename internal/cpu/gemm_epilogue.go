package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

var idleEpilogues parallel.FreeList[compiledMap]

// matMulWithEpilogue runs the formula, if there is one, on each part of C while that is in the cache.
// An element's bits do not depend on where or when it is evaluated, so they are those of two calls.
func (e engine[T]) matMulWithEpilogue(c kernel.MatMul) error {
	l := e.cutProduct(c)
	if c.Epilogue == nil {
		l.start()
		return nil
	}
	m := idleEpilogues.Get()
	defer idleEpilogues.Put(m)
	defer func() { // or they would keep tensors alive
		clear(m.single.operands)
		clear(m.double.operands)
	}()
	if err := m.compile(*c.Epilogue); err != nil {
		return err
	}
	plan, isSingle := any(&m.single).(*mapPlan[T])
	if !isSingle {
		plan = any(&m.double).(*mapPlan[T])
	}
	if l.suits(plan) {
		l.epilogue = plan
	}
	l.start()
	if l.epilogue == nil {
		plan.evaluate()
	}
	return nil
}

// suits reports whether the blocks keep every worker busy, and are in runs that a plan can take and that are worth a pass.
func (l *matMulLoop[T]) suits(p *mapPlan[T]) bool {
	const shortestRun = 128
	busy := kernel.CeilDiv(l.tasks(), l.bunch()) >= parallel.Workers()
	loadsAtOnce := p.period%p.n == 0 // a small plan takes C for a constant, and would read it too early
	wholeRows := l.across == 1
	return busy && !l.transposedC && !loadsAtOnce && l.c.Batch == 1 && (wholeRows && l.c.N%p.period == 0 || p.period == 1 && l.width >= shortestRun)
}

// epilogue evaluates a formula on parts of a matrix. Without a plan it does nothing.
type epilogue[T simd.Float] struct {
	mapWorker[T]
	columns int
}

func (w *epilogue[T]) finish(row, height, column, width int) {
	if w.plan == nil {
		return
	}
	if width == w.columns {
		w.evaluateRange(row*width, (row+height)*width)
		return
	}
	w.skip = kernel.CeilDiv(bytesAhead, width*sizeOf[T]()) * w.columns
	for i := row; i < row+height; i++ {
		w.evaluateRange(i*w.columns+column, i*w.columns+column+width)
	}
}
