package cpu

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// A formula is evaluated a tile at a time, one microkernel for each term. Its values lie in
// registers: areas of scratch memory, one tile long, that stay in the first-level cache.

const (
	// tileBytes is the share of the first-level cache for a tile's registers and operands.
	tileBytes = 20 << 10
	// longRow is the length from which tiles end with rows, so that a broadcast is read where it lies.
	longRow = 256
)

// space is a kind of memory that a value can lie in.
type space uint8

const (
	nowhere    space = iota
	inRegister       // one for each element of the tile
	inScalar         // one for the whole tile
	inOperand        // the tile's part of an input or, after those, of an output
)

// location is where a value lies.
type location struct {
	space     space
	invariant bool // it is the same in every tile, so it is computed once and never overwritten
	index     int
}

type stepKind uint8

const (
	applyStep    stepKind = iota // runs routine on args
	constantStep                 // sets a scalar to value
	locateStep                   // finds the tile in an input
	loadStep                     // copies or converts the tile of an input
	roundStep                    // rounds to half
	storeStep                    // copies or converts to an output
)

// mapStep is one pass over a tile, or over a scalar if out is one.
type mapStep[T simd.Float] struct {
	kind    stepKind
	half    kernel.Type
	operand int
	value   T
	routine func(*simd.Tile[T])
	args    [3]location
	out     location
	// prefetches says that routine does, and next holds the operands that it is given for that.
	prefetches bool
	next       [2]int
	nextCount  int
}

// mapPlan is a kernel.Map, compiled. Its slices are kept from one compilation to the next.
type mapPlan[T simd.Float] struct {
	engine[T]
	operands   []kernel.Buffer // the inputs, and then the outputs
	layouts    []kernel.Layout // of the inputs, simplified
	outLayouts []kernel.Layout // as in the call
	n          int
	tile       int
	row        int // no tile crosses a multiple of it
	period     int // tile is a multiple of it

	setup, body        []mapStep[T] // for the first tile, and for each
	registers, scalars int
	onHalves           func(*simd.Tile[T]) // if set, is the whole formula, and needs no conversions

	// These serve only the compilation.
	lastUses []int
	values   []location // of the terms
	free     []int      // registers

	tasks   int
	runTask func(task int) // made once, so that a run allocates nothing
}

// compile takes a call that has passed its Check.
func (p *mapPlan[T]) compile(e engine[T], c kernel.Map) {
	p.engine, p.n = e, c.Len()
	p.operands = append(append(p.operands[:0], c.In...), c.Out...)
	p.outLayouts = c.OutLayouts
	p.layouts = slices.Grow(p.layouts[:0], len(c.Layouts))[:len(c.Layouts)]
	for i, l := range c.Layouts {
		p.layouts[i] = l.SimplifiedIn(p.layouts[i])
	}
	p.setup, p.body, p.free = p.setup[:0], p.body[:0], p.free[:0]
	p.registers, p.scalars = 0, 0
	p.lastUses = c.LastUses(p.lastUses[:0])
	p.values = append(p.values[:0], make([]location, len(c.Terms))...)
	if p.n == 0 {
		return
	}

	p.chooseRows()
	for i, t := range c.Terms {
		if p.lastUses[i] > 0 && t.Arity() > 0 {
			p.compileTerm(c, i)
		}
	}
	p.compileStores(c)
	p.chooseTile()
	p.sharePrefetches()
	p.onHalves = p.halfVariant(c)
}

// chooseRows decides whether tiles end with rows. If rows are too short for that, a tile is
// made a multiple of what the inputs repeat, so that those are loaded only once.
func (p *mapPlan[T]) chooseRows() {
	p.row, p.period = p.n, 1
	for _, l := range p.layouts {
		length, _ := l.Row(p.n)
		p.row = gcd(p.row, length)
	}
	for _, l := range p.outLayouts {
		length, _ := l.Row(p.n)
		p.row = gcd(p.row, length)
	}
	if p.row >= longRow || p.outLayouts != nil { // a tile of an output must be in one piece
		return
	}
	p.row = p.n
	for _, l := range p.layouts {
		period := p.periodOf(l)
		if period < p.n && period <= chunk/2 && lcm(p.period, period) <= chunk/2 {
			p.period = lcm(p.period, period)
		}
	}
}

// periodOf is the number of elements after which a layout repeats.
func (p *mapPlan[T]) periodOf(l kernel.Layout) int {
	if !l.Packed() && l.Strides[0] == 0 {
		return p.n / l.Shape[0]
	}
	return p.n
}

func (p *mapPlan[T]) chooseTile() {
	areas := p.registers + len(p.operands)
	most := min(max(tileBytes/sizeOf[T]()/areas, longRow), chunk)
	unit := lcm(p.period, simd.HalfStep) // whole vectors, where the period allows
	if unit > most {
		unit = p.period
	}
	p.tile = max(most/unit, 1) * unit
	if p.row < p.n { // a row is cut evenly
		p.tile = kernel.EvenParts(p.row, p.tile, unit)
	}
	p.tile = min(p.tile, p.row)
}

func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

func lcm(a, b int) int { return a / gcd(a, b) * b }

func (p *mapPlan[T]) emit(s mapStep[T]) location {
	if s.out.invariant {
		p.setup = append(p.setup, s)
	} else {
		p.body = append(p.body, s)
	}
	return s.out
}

func (p *mapPlan[T]) newScalar(invariant bool) location {
	p.scalars++
	return location{inScalar, invariant, p.scalars - 1}
}

func (p *mapPlan[T]) newRegister(invariant bool) location {
	if invariant || len(p.free) == 0 {
		p.registers++
		return location{inRegister, invariant, p.registers - 1}
	}
	index := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	return location{inRegister, false, index}
}

func (p *mapPlan[T]) release(l location) {
	if l.space == inRegister && !l.invariant && !slices.Contains(p.free, l.index) {
		p.free = append(p.free, l.index)
	}
}

// valueOf locates a term. Constants and inputs are loaded here, at their first use, to spare registers.
func (p *mapPlan[T]) valueOf(c kernel.Map, term int) location {
	t := c.Terms[term]
	switch {
	case p.values[term].space != nowhere:
	case t.Kind == kernel.ConstantTerm:
		p.values[term] = p.emit(mapStep[T]{kind: constantStep, value: T(t.Value), out: p.newScalar(true)})
	default:
		p.values[term] = p.compileInput(t.Func, p.lastUses[term] == len(c.Terms))
	}
	return p.values[term]
}

func (p *mapPlan[T]) compileInput(input int, isResult bool) location {
	l, b := p.layouts[input], p.operands[input]
	length, stride := l.Row(p.n)
	withinRow, period := length%p.row == 0, p.periodOf(l)
	invariant := period < p.n && p.period%period == 0
	// Results are copied last, by when another output may have overwritten this one.
	overwritten := isResult && slices.ContainsFunc(p.operands[len(p.layouts):], b.Overlaps)
	step := mapStep[T]{kind: loadStep, operand: input}
	switch {
	case withinRow && stride == 0:
		step.out = p.newScalar(invariant)
	case withinRow && stride == 1 && b.Type == typeOf[T]() && !overwritten:
		step.kind, step.out = locateStep, location{space: inOperand, index: input}
	default:
		step.out = p.newRegister(invariant)
	}
	return p.emit(step)
}

// spread copies a scalar to every element of a register.
func (p *mapPlan[T]) spread(scalar location) location {
	return p.emit(mapStep[T]{routine: p.Functions.Fill, args: [3]location{scalar, scalar, scalar}, out: p.newRegister(scalar.invariant)})
}

func (p *mapPlan[T]) compileTerm(c kernel.Map, term int) {
	t := c.Terms[term]
	var step mapStep[T]
	args, scalars, invariant := step.args[:t.Arity()], 0, true
	for i := range args {
		args[i] = p.valueOf(c, t.Args[i])
		invariant = invariant && args[i].invariant
	}
	function, order := p.functionOf(t)
	if order == swapped || order == commutes && args[0].space == inScalar {
		slices.Reverse(args)
	}
	for i, arg := range args {
		if arg.space == inScalar {
			scalars |= 1 << i
		}
	}

	isScalar := scalars == 1<<len(args)-1
	var spread [3]location
	for i, arg := range args {
		if !isScalar && arg.space == inScalar && function[scalars] == nil {
			spread[i] = p.spread(arg)
			args[i] = spread[i]
			scalars &^= 1 << i
		}
	}
	// A microkernel may write over its arguments.
	for i, arg := range t.Args[:len(args)] {
		p.release(spread[i])
		if p.lastUses[arg] == term {
			p.release(p.values[arg])
		}
	}

	output := p.outputFor(c, term)
	switch {
	case isScalar:
		step.out, scalars = p.newScalar(invariant), 0
	case output >= 0 && !invariant:
		step.out = location{space: inOperand, index: output}
	default:
		step.out = p.newRegister(invariant)
	}
	for i := len(args); i < len(step.args); i++ {
		step.args[i] = args[0]
	}
	step.routine, step.prefetches = function[scalars], !isScalar && prefetches(t)
	if t.Kind == kernel.RoundTerm {
		step.kind, step.half = roundStep, kernel.Type(t.Func)
	}
	p.values[term] = p.emit(step)
}

// outputFor is an operand that a term can be computed straight into, or −1.
func (p *mapPlan[T]) outputFor(c kernel.Map, term int) int {
	for i, out := range c.Out {
		if c.Results[i] == term && out.Type == typeOf[T]() && !p.isReadAfter(c, out, term) {
			return len(c.In) + i
		}
	}
	return -1
}

// isReadAfter reports whether b is also an input that is needed after a term.
func (p *mapPlan[T]) isReadAfter(c kernel.Map, b kernel.Buffer, term int) bool {
	for i, t := range c.Terms {
		if t.Kind == kernel.InputTerm && p.lastUses[i] > term && c.In[t.Func].Overlaps(b) {
			return true
		}
	}
	return false
}

// compileStores writes the outputs that no term was computed into, after every input has been loaded.
func (p *mapPlan[T]) compileStores(c kernel.Map) {
	for _, term := range c.Results {
		if value := p.valueOf(c, term); value.space == inScalar {
			p.values[term] = p.spread(value)
		}
	}
	for i, term := range c.Results {
		out := location{space: inOperand, index: len(c.In) + i}
		if p.values[term] != out {
			p.emit(mapStep[T]{kind: storeStep, args: [3]location{p.values[term]}, out: out})
		}
	}
}

// sharePrefetches deals the operands out among the steps, so that memory is busy during all of them.
// Conversions prefetch for themselves.
func (p *mapPlan[T]) sharePrefetches() {
	var space [kernel.MaxMapOperands]int
	streams := space[:0]
	for i := range p.body {
		s := &p.body[i]
		isInput := s.kind == locateStep && p.periodOf(p.layouts[s.operand]) == p.n
		isOutput := s.kind == applyStep && s.out.space == inOperand
		if (isInput || isOutput) && !slices.Contains(streams, s.out.index) {
			streams = append(streams, s.out.index)
		}
	}
	for slot := range 2 {
		for i := range p.body {
			s := &p.body[i]
			if s.prefetches && len(streams) > 0 {
				s.next[slot], s.nextCount = streams[0], slot+1
				streams = streams[1:]
			}
		}
	}
}

// halfVariant finds a microkernel for a lone activation of its inputs, all packed and of one half type.
func (p *mapPlan[T]) halfVariant(c kernel.Map) func(*simd.Tile[T]) {
	t, half := c.Terms[c.Results[0]], c.Out[0].Type
	if t.Kind != kernel.ActivationTerm || !half.IsHalf() || len(c.Out) > 1 || c.OutLayouts != nil || t.Arity() != len(c.In) || len(c.In) > 2 {
		return nil
	}
	for i, in := range c.In {
		arg := c.Terms[t.Args[i]]
		if arg.Kind != kernel.InputTerm || arg.Func != i || in.Type != half || !p.layouts[i].Packed() {
			return nil
		}
	}
	index := simd.HalfX | simd.HalfOut
	if len(c.In) == 2 {
		index |= simd.HalfY
	}
	k := p.activation(kernel.Activation(t.Func))
	if half == kernel.Float16 {
		return k.Float16[index]
	}
	return k.BFloat16[index]
}
