package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// transposeSquares transposes the squares, of 16 bytes a side, that lie side by side in some vectors.
func (a *assembler) transposeSquares(rows []reg.VecVirtual, newVector func() reg.VecVirtual) []reg.VecVirtual {
	weave := func(low, high instruction, x, y reg.VecVirtual) []reg.VecVirtual {
		l, h := newVector(), newVector()
		low(y, x, l)
		high(y, x, h)
		return []reg.VecVirtual{l, h}
	}
	if a.elem.bytes == 8 {
		return weave(a.VUNPCKLPD, a.VUNPCKHPD, rows[0], rows[1])
	}
	top := weave(a.VUNPCKLPS, a.VUNPCKHPS, rows[0], rows[1])
	bottom := weave(a.VUNPCKLPS, a.VUNPCKHPS, rows[2], rows[3])
	return append(weave(a.VUNPCKLPD, a.VUNPCKHPD, top[0], bottom[0]), weave(a.VUNPCKLPD, a.VUNPCKHPD, top[1], bottom[1])...)
}

// stripStep is what half a vector holds of a stored row. Pairs of bfloat16 are transposed as one element, and parted afterwards.
func (a *assembler) stripStep(s storage) int {
	if s == asBFloat16 {
		return a.lanes()
	}
	return a.lanes() / 2
}

// stripReader reads the rows of a transposed B, a step of each at a time, and gives their columns.
type stripReader struct {
	*assembler
	stored         storage
	stride, triple reg.Register
	highHalves     reg.VecVirtual
}

func (a *assembler) newStripReader(s storage, stride string) stripReader {
	r := stripReader{assembler: a, stored: s, stride: a.bytesOf(stride, s), triple: a.GP64()}
	a.LEAQ(operand.Mem{Base: r.stride, Index: r.stride, Scale: 2}, r.triple)
	if s == asBFloat16 {
		r.highHalves = a.bits(0xffff)
		a.VPSLLD(operand.Imm(16), r.highHalves, r.highHalves)
	}
	return r
}

// nextRows addresses a multiple of four rows from at, which it moves past them.
func (r stripReader) nextRows(at reg.Register, n int) (rows []operand.Mem) {
	for range n / 4 {
		base := r.copyOf(at)
		m := operand.Mem{Base: base}
		rows = append(rows, m, m.Idx(r.stride, 1), m.Idx(r.stride, 2), m.Idx(r.triple, 1))
		r.LEAQ(m.Idx(r.stride, 4), at)
	}
	return rows
}

func (a *assembler) copyOf(r reg.Register) reg.Register {
	c := a.GP64()
	a.MOVQ(r, c)
	return c
}

func (r stripReader) advance(base reg.Register) {
	r.ADDQ(operand.Imm(uint64(r.stripStep(r.stored)*r.stored.bytes)), base)
}

// halves loads each half of a vector from a row of its own, which saves a round of shuffles.
func (r stripReader) halves(low, high operand.Mem) reg.VecVirtual {
	v := r.vector()
	switch {
	case r.stored == asFloat16 && r.isa == avx512:
		stored := r.YMM()
		r.VBROADCASTF32X4(low, stored)
		r.VINSERTF32X4(operand.Imm(1), high, stored, stored)
		r.VCVTPH2PS(stored, v)
	case r.stored == asFloat16:
		stored := r.XMM()
		r.VMOVSD(low, stored)
		r.VMOVHPS(high, stored, stored)
		r.VCVTPH2PS(stored, v)
	case r.isa == avx512:
		r.VBROADCASTF64X4(low, v)
		r.VINSERTF64X4(operand.Imm(1), high, v, v)
	default:
		r.VBROADCASTF128(low, v)
		r.VINSERTF128(operand.Imm(1), high, v, v)
	}
	return v
}

// columns calls use on each column of a step, in order, of a vector of rows. It moves at past those.
func (r stripReader) columns(at reg.Register, use func(k int, column reg.VecVirtual)) {
	side := 16 / r.elem.bytes
	squares := func() []reg.VecVirtual {
		var vectors []reg.VecVirtual
		rows := r.nextRows(at, 2*side)
		for i := range side {
			vectors = append(vectors, r.halves(rows[i], rows[side+i]))
		}
		return r.transposeSquares(vectors, r.vector)
	}
	top := squares()
	if r.isa != avx512 {
		for k, v := range top {
			r.part(k, v, use)
		}
		return
	}
	const evenQuarters, oddQuarters = 0x88, 0xdd
	bottom := squares()
	for half, quarters := range []uint64{evenQuarters, oddQuarters} {
		for i := range side {
			v := r.vector()
			r.VSHUFF32X4(operand.Imm(quarters), bottom[i], top[i], v)
			r.part(half*side+i, v, use)
		}
	}
}

// part passes on the k-th transposed vector, as two if it holds pairs.
func (r stripReader) part(k int, v reg.VecVirtual, use func(k int, column reg.VecVirtual)) {
	if r.stored != asBFloat16 {
		use(k, v)
		return
	}
	even := r.vector()
	r.VPSLLD(operand.Imm(16), v, even)
	use(2*k, even)
	r.VANDPS(r.highHalves, v, v)
	use(2*k+1, v)
}

func (a *assembler) dots(rows int, s storage) {
	groups, step := a.groupsAtOnce(rows), a.stripStep(s)
	columns := groups * a.lanes()
	next, done, right := a.integer("Next"), a.GP64(), a.newStripReader(s, "BRow")
	a.XORQ(done, done)
	top := a.label()
	a.Label(string(top))
	sums := make([][]reg.VecVirtual, rows)
	for i := range rows * groups {
		sums[i/groups] = append(sums[i/groups], a.zero())
	}
	left, b, nextStep := a.rowsAt(a.pointer("A"), a.byteCount("ARow")), a.copyOf(done), a.integer("NextStep")
	a.IMULQ(right.stride, b)
	a.ADDQ(a.pointer("B"), b)
	depth, prefetches := a.integer("Depth"), a.lanes()*step*s.bytes/cacheLine
	if rows <= a.isa.longStreams {
		prefetches = 0
	}
	steps := func(n int) {
		at := a.copyOf(b)
		for group := range groups {
			for i := range n {
				if i > 0 { // back to the group's first row, and a step on
					back := a.GP64()
					a.IMUL3Q(operand.U32(a.lanes()), right.stride, back)
					a.SUBQ(back, at)
					right.advance(at)
				}
				for range prefetches {
					a.PREFETCHT1(operand.Mem{Base: next})
					a.ADDQ(nextStep, next)
				}
				right.columns(at, func(k int, y reg.VecVirtual) {
					for row := range sums {
						a.multiplyAdd(s, a.broadcast(left.row(row).Offset((i*step+k)*a.elem.bytes)), y, sums[row][group])
					}
				})
			}
			if n > 1 {
				a.SUBQ(operand.Imm(uint64((n-1)*step*s.bytes)), at)
			}
		}
		a.ADDQ(operand.Imm(uint64(n*step*s.bytes)), b)
		a.ADDQ(operand.U32(n*step*a.elem.bytes), left.first)
		a.ADDQ(operand.U32(n*step*a.elem.bytes), left.fourth)
	}
	// Rows that are whole pages apart share a set of the cache, which holds only one group's. So each group then finishes a line.
	if rows <= a.isa.longStreams {
		apart, line := a.label(), cacheLine/s.bytes/step
		a.TESTQ(operand.U32(4095), right.stride)
		a.JNZ(apart)
		a.while(depth, line*step, func() { steps(line) })
		a.Label(string(apart))
	}
	a.while(depth, step, func() { steps(1) })
	c, init := a.pointer("C"), a.pointer("Init")
	a.LEAQ(operand.Mem{Base: c, Index: done, Scale: uint8(a.elem.bytes)}, c)
	a.LEAQ(operand.Mem{Base: init, Index: done, Scale: uint8(a.elem.bytes)}, init)
	a.storeSums(sums, c, init)
	a.ADDQ(operand.Imm(uint64(columns)), done)
	a.CMPQ(done, operand.Imm(uint64(a.dotColumns())))
	a.JL(top)
}

// packStrip prefetches the next strip, a line of each row at a time.
func (a *assembler) packStrip(s storage) {
	step, src := a.stripStep(s), a.newStripReader(s, "Stride")
	dst, base, depth, pitch := a.pointer("Dst"), a.pointer("Src"), a.integer("Depth"), a.byteCount("Pitch")
	one := func() {
		at, to := a.copyOf(base), a.GP64()
		for group := range a.strip() / a.lanes() {
			a.MOVQ(dst, to)
			src.columns(at, func(_ int, v reg.VecVirtual) {
				a.VMOVUPS(v, operand.Mem{Base: to, Disp: group * a.isa.bytes})
				a.ADDQ(pitch, to)
			})
		}
		src.advance(base)
		a.MOVQ(to, dst)
	}
	steps := cacheLine / s.bytes / step
	a.while(depth, steps*step, func() {
		next := a.GP64()
		a.IMUL3Q(operand.U32(a.strip()), src.stride, next)
		a.ADDQ(base, next)
		for range steps {
			for range a.strip() / steps {
				a.PREFETCHT1(operand.Mem{Base: next, Disp: cacheLine - 1})
				a.ADDQ(src.stride, next)
			}
			one()
		}
	})
	a.while(depth, step, one)
}
