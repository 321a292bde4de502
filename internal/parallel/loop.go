package parallel

import "sync"

// Body is a pointer to the body of a loop: a struct B of what the iterations need, with a method that
// runs iterations [lo, hi). A closure that reaches other goroutines is allocated each time that it is
// made, but a struct can be copied into memory that is used again. All workers share that one copy.
type Body[B any] interface {
	*B
	Run(lo, hi int)
}

// Loop cuts [0, n) into ranges of at least grain and runs body on each. The cuts depend on the
// number of workers, so results must not depend on the cuts. Once warm, it allocates nothing.
func Loop[B any, P Body[B]](n, grain int, body B) {
	runLoop[B, P](cuts{n: n, ranges: Tasks(n, grain)}, &body)
}

// LoopBy is Loop with ranges of exactly step, but for the last, whatever the number of workers.
func LoopBy[B any, P Body[B]](n, step int, body B) {
	runLoop[B, P](cuts{n: n, ranges: (n + step - 1) / step, step: step}, &body)
}

// cuts divides [0, n) into ranges: of step each, or as equal as can be if step is 0.
type cuts struct{ n, ranges, step int }

// start is where range i begins.
func (c cuts) start(i int) int {
	if c.step > 0 {
		return min(i*c.step, c.n)
	}
	return c.n * i / c.ranges
}

// loop is the memory of one running loop.
type loop[B any] struct {
	cuts
	body B
	task func(i int) // runs range i
}

// idleLoops has a *FreeList[loop[B]] for each B, under the key (*B)(nil).
var idleLoops sync.Map

func runLoop[B any, P Body[B]](c cuts, body *B) {
	entry, ok := idleLoops.Load((*B)(nil))
	if !ok {
		entry, _ = idleLoops.LoadOrStore((*B)(nil), new(FreeList[loop[B]]))
	}
	idle := entry.(*FreeList[loop[B]])
	l := idle.Get()
	if l.task == nil {
		l.task = func(i int) { P(&l.body).Run(l.start(i), l.start(i+1)) }
	}
	l.cuts, l.body = c, *body
	if c.ranges == 1 {
		P(&l.body).Run(0, c.n)
	} else {
		For(c.ranges, l.task)
	}
	var none B
	l.body = none // or it would keep its operands alive
	idle.Put(l)
}
