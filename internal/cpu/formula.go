package cpu

import (
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// prepareMap compiles c once, and again only if the instruction set changes.
func prepareMap(c kernel.Map) (kernel.Task, error) {
	m := new(compiledMap)
	chosen := forced.Load()
	if err := m.compile(c); err != nil {
		return nil, err
	}
	return func() error {
		if now := forced.Load(); now != chosen {
			if err := m.compile(c); err != nil {
				return err
			}
			chosen = now
		}
		m.run()
		return nil
	}, nil
}

var idleMaps parallel.FreeList[compiledMap]

func runMap(c kernel.Map) error {
	m := idleMaps.Get()
	defer idleMaps.Put(m)
	if err := m.compile(c); err != nil {
		return err
	}
	m.run()
	// Or they would keep tensors alive.
	clear(m.single.operands)
	clear(m.double.operands)
	return nil
}

// compiledMap is a plan in either type.
type compiledMap struct {
	isDouble bool
	single   mapPlan[float32]
	double   mapPlan[float64]
}

func (m *compiledMap) compile(c kernel.Map) error {
	if err := c.Check(); err != nil {
		return err
	}
	isa, err := ISA()
	if err != nil {
		return err
	}
	m.isDouble = c.Out[0].Type == kernel.Float64
	if m.isDouble {
		m.double.compile(engine[float64]{isa.Float64, isa.Codecs, &doubleScratch}, c)
	} else {
		m.single.compile(engine[float32]{isa.Float32, isa.Codecs, &singleScratch}, c)
	}
	return nil
}

func (m *compiledMap) run() {
	if m.isDouble {
		m.double.evaluate()
	} else {
		m.single.evaluate()
	}
}

func (p *mapPlan[T]) evaluate() {
	if p.n == 0 {
		return
	}
	// The more steps there are, the fewer elements are worth another goroutine.
	const stepsPerGrain = 4
	p.tasks = parallel.Tasks(p.n, max(grain/kernel.CeilDiv(len(p.body), stepsPerGrain), chunk))
	if p.tasks == 1 {
		p.evaluateRange(0, p.n)
		return
	}
	if p.runTask == nil {
		p.runTask = func(task int) {
			tiles := kernel.CeilDiv(p.n, p.tile)
			first, last := tiles*task/p.tasks, tiles*(task+1)/p.tasks
			p.evaluateRange(first*p.tile, min(last*p.tile, p.n))
		}
	}
	parallel.For(p.tasks, p.runTask)
}

// mapWorker evaluates some tiles of a plan.
type mapWorker[T simd.Float] struct {
	converter[T]
	plan               *mapPlan[T]
	pitch              int // between registers
	registers, scalars []T
	operands           [kernel.MaxMapOperands]*T // where the tile begins in those that are of type T
	first, n           int                       // of the tile's elements
	skip               int                       // the elements from a run to the next, if that does not follow it
}

func (p *mapPlan[T]) evaluateRange(lo, hi int) {
	w := p.newWorker()
	defer p.scratch.put(w.scratch)
	w.evaluateRange(lo, hi)
}

// newWorker takes scratch memory, which the caller must put back.
func (p *mapPlan[T]) newWorker() mapWorker[T] {
	w := mapWorker[T]{converter: p.converter(), plan: p, pitch: kernel.RoundUp(p.tile, simd.HalfStep), n: p.tile}
	w.tile.Rows, w.tile.K = 1, tanhGain
	memory := w.area(0, p.registers*w.pitch+p.scalars)
	w.registers, w.scalars = memory, memory[p.registers*w.pitch:]
	w.run(p.setup)
	return w
}

// evaluateRange must begin at a multiple of the plan's period.
func (w *mapWorker[T]) evaluateRange(lo, hi int) {
	p := w.plan
	if p.onHalves != nil {
		lo = w.runOnHalves(lo, hi)
	}
	for w.first = lo; w.first < hi; w.first += w.n {
		w.n = min(p.tile, hi-w.first, p.row-w.first%p.row)
		for i := len(p.layouts); i < len(p.operands); i++ {
			w.locate(i, w.outputOffset(i))
		}
		w.run(p.body)
	}
}

// outputOffset is where the tile begins in an operand that is an output.
func (w *mapWorker[T]) outputOffset(operand int) int {
	if w.plan.outLayouts == nil {
		return w.first
	}
	return w.plan.outLayouts[operand-len(w.plan.layouts)].Offset(w.first)
}

// bytesAhead is the least distance at which a step prefetches.
const bytesAhead = 2048

// runOnHalves takes the whole vectors, and returns where the rest begins.
func (w *mapWorker[T]) runOnHalves(lo, hi int) int {
	p, t := w.plan, &w.tile
	n := (hi - lo) / simd.HalfStep * simd.HalfStep
	if n == 0 {
		return lo
	}
	part := func(i int) []T { return kernel.Elements[T](p.operands[i].Slice(lo, n)) }
	address := func(s []T) uintptr { return uintptr(unsafe.Pointer(&s[0])) }
	// With one input, Y is the output: it is not read, but it is worth prefetching.
	t.X, t.Y, t.Out, t.Cols = part(0), part(1), part(len(p.layouts)), n
	t.Next, t.NextToo, t.NextSize = address(t.X)+bytesAhead, address(t.Y)+bytesAhead, p.operands[0].Type.Size()
	p.onHalves(t)
	return lo + n
}

func (w *mapWorker[T]) locate(operand, offset int) {
	b := &w.plan.operands[operand]
	if b.Type == typeOf[T]() {
		w.operands[operand] = &kernel.Elements[T](*b)[offset]
	}
}

func (w *mapWorker[T]) at(l location) []T {
	switch l.space {
	case inRegister:
		return w.registers[l.index*w.pitch:][:w.n]
	case inScalar:
		return w.scalars[l.index:][:1]
	default:
		return unsafe.Slice(w.operands[l.index], w.n)
	}
}

func (w *mapWorker[T]) run(steps []mapStep[T]) {
	for i := range steps {
		s := &steps[i]
		switch s.kind {
		case applyStep:
			w.apply(s)
		case constantStep:
			w.scalars[s.out.index] = s.value
		case locateStep:
			w.locate(s.operand, w.plan.layouts[s.operand].Offset(w.first))
		case loadStep:
			w.load(w.at(s.out), w.plan.operands[s.operand], w.plan.layouts[s.operand])
		case roundStep:
			values, halves := w.at(s.args[0]), bufferOf(w.temporary[:]).As(s.half)
			w.narrow(halves, values, span(0, len(values)))
			w.widen(w.at(s.out), halves, span(0, len(values)))
		case storeStep:
			w.narrow(w.plan.operands[s.out.index], w.at(s.args[0]), span(w.outputOffset(s.out.index), w.n))
		}
	}
}

func (w *mapWorker[T]) apply(s *mapStep[T]) {
	t := &w.tile
	x, y, z, out := w.at(s.args[0]), w.at(s.args[1]), w.at(s.args[2]), w.at(s.out)
	t.X, t.Y, t.Z, t.Out, t.Cols = x, y, z, out, len(out)
	t.A, t.B, t.C = x, y, z
	t.NextSize = 0
	if s.nextCount > 0 {
		ahead := uintptr(max(w.n*sizeOf[T](), w.skip*sizeOf[T](), bytesAhead))
		t.Next = uintptr(unsafe.Pointer(w.operands[s.next[0]])) + ahead
		t.NextToo = uintptr(unsafe.Pointer(w.operands[s.next[s.nextCount-1]])) + ahead
		t.NextSize = sizeOf[T]()
	}
	s.routine(t)
}
