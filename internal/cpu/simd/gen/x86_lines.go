package main

import (
	"slices"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const cacheLine = 64

// lineLoop emits the loops of one kernel in one layout.
type lineLoop struct {
	bundle
	kernel lineKernel[value]
	cols   reg.Register
	next   []reg.Register
	// nextSize is that of an element of what is prefetched, or 0.
	nextSize reg.Register
	acc      reg.VecVirtual // the current row's running result
}

func (a *assembler) line(k lineKernel[value], l layout, half halfFields) {
	loop := lineLoop{kernel: k, bundle: bundle{assembler: a, layout: l, half: half, bases: map[string]reg.Register{}}}
	streams, params := k.used("X", "Y", "Z", "Out"), k.used("A", "B", "C", "Acc")
	for _, field := range slices.Concat(streams, params) {
		loop.bases[field] = a.pointer(field)
	}
	for _, field := range []string{"Next", "NextToo"}[:k.prefetches] {
		loop.next = append(loop.next, a.integer(field))
	}
	if k.prefetches > 0 {
		loop.nextSize = a.integer("NextSize")
	}
	loop.cols = a.integer("Cols")

	a.repeat(a.integer("Rows"), func() {
		loop.row()
		stride := a.integer("Stride")
		for _, field := range streams {
			a.LEAQ(operand.Mem{Base: loop.bases[field], Index: stride, Scale: uint8(loop.elementBytes(field))}, loop.bases[field])
		}
		if len(loop.next) > 0 {
			stride = loop.nextBytes(stride)
		}
		for _, next := range loop.next {
			a.ADDQ(stride, next)
		}
		if l != downColumns {
			for _, field := range params {
				a.ADDQ(operand.Imm(uint64(a.elem.bytes)), loop.bases[field])
			}
		}
	})
}

func (l *lineLoop) row() {
	l.column = l.GP64()
	l.XORQ(l.column, l.column)
	perRow := l.kernel.reduce != noReduction && l.layout != downColumns
	if perRow {
		l.acc = l.broadcast(l.constant(l.kernel.reduce.neutral()))
	}
	if l.kernel.fits == 0 && l.layout != downColumns {
		l.hold(l.kernel.used("A", "B", "C", "K"))
	}
	if l.layout == streamRows {
		l.partial(l.untilAligned())
	}
	widest := bundleWidth
	if l.kernel.fits > 0 && l.isa == avx2 {
		widest = l.kernel.fits
	}
	for _, width := range []int{widest, 1} {
		l.wholeSteps(l.column, l.cols, width, func(width int) { l.step(width, nil) })
	}
	if l.half.names == nil {
		rest := l.GP64()
		l.MOVQ(l.cols, rest)
		l.SUBQ(l.column, rest)
		l.partial(rest)
	}
	if perRow {
		l.foldLanes()
	}
}

// untilAligned counts the elements before Out's first vector boundary, which a
// streaming store needs.
func (l *lineLoop) untilAligned() reg.Register {
	n := l.GP64()
	l.MOVQ(l.bases["Out"], n)
	l.NEGQ(n)
	l.ANDQ(operand.Imm(uint64(l.isa.bytes-1)), n)
	l.SHRQ(operand.Imm(pick[uint64](l.assembler, 2, 3)), n)
	l.CMPQ(n, l.cols)
	l.CMOVQGT(l.cols, n)
	return n
}

// wholeSteps advances column by width full vectors at a time, while they fit in cols.
func (a *assembler) wholeSteps(column, cols reg.Register, width int, body func(width int)) {
	top, done := a.label(), a.label()
	step := operand.Imm(uint64(width * a.lanes()))
	last := a.GP64()
	a.MOVQ(cols, last)
	a.SUBQ(step, last)
	a.CMPQ(column, last)
	a.JG(done)
	a.Label(string(top))
	body(width)
	a.ADDQ(step, column)
	a.CMPQ(column, last)
	a.JLE(top)
	a.Label(string(done))
}

// partial takes one step of count lanes, which may be none.
func (l *lineLoop) partial(count reg.Register) {
	done := l.label()
	l.TESTQ(count, count)
	l.JZ(done)
	mask := l.assembler.mask(count)
	l.step(1, mask)
	l.ADDQ(count, l.column)
	l.Label(string(done))
}

func (l *lineLoop) step(width int, mask reg.Register) {
	l.width, l.mask = width, mask
	l.prefetch()
	v := l.each(l.kernel.formula(&l.bundle))
	if l.kernel.uses("Out") {
		l.store("Out", v)
	}
	switch {
	case l.kernel.reduce == noReduction:
	case l.layout == downColumns:
		l.store("Acc", l.binary(l.combine(), v, l.in("Acc")))
	default:
		v = l.padded(v, l.kernel.reduce.neutral())
		if l.widens() {
			v = l.widened(v)
		}
		for n := width / 2; n > 0; n /= 2 {
			for i := range n {
				l.combine()(v(i+n), v(i), v(i))
			}
		}
		l.combine()(l.acc, v(0), l.acc)
	}
}

// nextBytes is the size of n elements of what is prefetched.
func (l *lineLoop) nextBytes(n reg.Register) reg.Register {
	bytes := l.GP64()
	l.MOVQ(l.nextSize, bytes)
	l.IMULQ(n, bytes)
	return bytes
}

// prefetch skips what is not asked for, since a prefetch takes the place of a load.
func (l *lineLoop) prefetch() {
	if len(l.next) == 0 {
		return
	}
	done := l.label()
	l.TESTQ(l.nextSize, l.nextSize)
	l.JZ(done)
	offset, bytes := l.nextBytes(l.column), min(l.elementBytes("X"), l.elementBytes("Out"))
	for i, next := range l.next {
		if i > 0 {
			l.CMPQ(next, l.next[0])
			l.JE(done)
		}
		for at := 0; at < l.width*l.lanes()*bytes; at += cacheLine {
			l.PREFETCHT1(operand.Mem{Base: next, Index: offset, Scale: 1, Disp: at})
		}
	}
	l.Label(string(done))
}

func (l *lineLoop) widens() bool { return l.kernel.reduce == wideSum && l.elem.bytes == 4 }

// widened adds the two halves of each vector in float64.
func (l *lineLoop) widened(v value) value {
	return l.each(func(i int) reg.Register {
		low, high := l.toFloat64(v(i).(reg.VecVirtual))
		l.VADDPD(high, low, low)
		return low
	})
}

func (l *lineLoop) combine() instruction {
	switch l.kernel.reduce {
	case maximum:
		return pick(l.assembler, l.VMAXPS, l.VMAXPD)
	case minimum:
		return pick(l.assembler, l.VMINPS, l.VMINPD)
	default:
		if l.widens() && l.layout != downColumns {
			return l.VADDPD
		}
		return pick(l.assembler, l.VADDPS, l.VADDPD)
	}
}

// foldLanes combines the lanes of the row's result into its element of Acc.
func (l *lineLoop) foldLanes() {
	combine, other := l.combine(), l.vector()
	if l.isa == avx512 {
		l.VEXTRACTF64X4(operand.Imm(1), l.acc, other.AsY())
		combine(other.AsY(), l.acc.AsY(), l.acc.AsY())
		l.VEXTRACTF32X4(operand.Imm(1), l.acc.AsY(), other.AsX())
	} else {
		l.VEXTRACTF128(operand.Imm(1), l.acc, other.AsX())
	}
	acc, x := l.acc.AsX(), other.AsX()
	combine(x, acc, acc)
	l.VUNPCKHPD(acc, acc, x)
	combine(x, acc, acc)
	if l.widens() {
		l.VCVTSD2SS(acc, acc, acc)
		combine = l.VADDSS
	} else if l.elem.bytes == 4 {
		l.VMOVSHDUP(acc, x)
		combine(x, acc, acc)
	}
	move, at := pick(l.assembler, l.VMOVSS, l.VMOVSD), operand.Mem{Base: l.bases["Acc"]}
	move(at, x)
	combine(x, acc, acc)
	move(acc, at)
}

func (a *assembler) drain() {
	totals, acc, n := operand.Mem{Base: a.pointer("Totals")}, operand.Mem{Base: a.pointer("Acc")}, a.integer("N")
	zero, v, top := a.YMM(), a.YMM(), a.label()
	a.VXORPS(zero, zero, zero)
	a.Label(string(top))
	pick(a, a.VCVTPS2PD, a.VMOVUPD)(acc, v)
	a.VADDPD(totals, v, v)
	a.VMOVUPD(v, totals)
	a.VMOVUPS(pick(a, zero.AsX(), zero.AsY()), acc)
	a.ADDQ(operand.Imm(drainStep*8), totals.Base)
	a.ADDQ(operand.Imm(uint64(drainStep*a.elem.bytes)), acc.Base)
	a.SUBQ(operand.Imm(drainStep), n)
	a.JG(top)
}
