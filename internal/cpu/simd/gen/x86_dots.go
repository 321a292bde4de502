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

// addStep adds the products of a step of A and of B to one column of sums.
func (r stripReader) addStep(b reg.Register, left rowsAt, sums [][]reg.VecVirtual, column int) {
	r.columns(b, func(k int, y reg.VecVirtual) {
		for row := range sums {
			r.multiplyAdd(r.stored, r.broadcast(left.row(row).Offset(k*r.elem.bytes)), y, sums[row][column])
		}
	})
}

func (a *assembler) zeros(rows, columns int) [][]reg.VecVirtual {
	sums := make([][]reg.VecVirtual, rows)
	for i := range rows * columns {
		sums[i/columns] = append(sums[i/columns], a.zero())
	}
	return sums
}

func (a *assembler) dots(rows int, s storage) {
	groups, step := a.groupsAtOnce(rows), a.stripStep(s)
	columns := groups * a.lanes()
	next, done, right := a.integer("Next"), a.GP64(), a.newStripReader(s, "BRow")
	a.XORQ(done, done)
	top := a.label()
	a.Label(string(top))
	sums := a.zeros(rows, groups)
	left, b, nextStep := a.rowsAt(a.pointer("A"), a.byteCount("ARow")), a.copyOf(done), a.integer("NextStep")
	a.IMULQ(right.stride, b)
	a.ADDQ(a.pointer("B"), b)
	depth, prefetches := a.integer("Depth"), a.lanes()*step*s.bytes/cacheLine
	if rows <= a.isa.longStreams {
		prefetches = 0
	}
	a.while(depth, step, func() {
		at := a.copyOf(b)
		for group := range groups {
			for range prefetches {
				a.PREFETCHT1(operand.Mem{Base: next})
				a.ADDQ(nextStep, next)
			}
			right.addStep(at, left, sums, group)
		}
		right.advance(b)
		left.advance(a, step*a.elem.bytes)
	})
	c, init := a.pointer("C"), a.pointer("Init")
	a.LEAQ(operand.Mem{Base: c, Index: done, Scale: uint8(a.elem.bytes)}, c)
	a.LEAQ(operand.Mem{Base: init, Index: done, Scale: uint8(a.elem.bytes)}, init)
	a.storeSums(sums, c, init)
	a.ADDQ(operand.Imm(uint64(columns)), done)
	a.CMPQ(done, operand.Imm(uint64(a.dotColumns())))
	a.JL(top)
}

// slabDots takes two slabs side by side, so that each hides the latency of the other's sums. It
// prefetches each row of B in order, which the hardware does not do for lines that are read out of turn.
func (a *assembler) slabDots(rows int, s storage) {
	step, right, sums := a.stripStep(s), a.newStripReader(s, "BRow"), a.zeros(rows, 2)
	stepBytes := step * s.bytes
	b, next, left := a.pointer("B"), a.integer("Next"), a.rowsAt(a.pointer("A"), a.byteCount("ARow"))
	advance := func() {
		right.advance(b)
		a.ADDQ(operand.U32(step*a.elem.bytes), left.first)
	}
	both := func() {
		right.addStep(a.copyOf(b), left, sums, 0)
		at, second := a.bytesOf("Slab", s), rowsAt{first: a.byteCount("Slab"), stride: left.stride}
		a.ADDQ(b, at)
		a.ADDQ(left.first, second.first)
		right.addStep(at, second, sums, 1)
		advance()
	}
	depth, stepsPerLine := a.integer("Depth"), cacheLine/stepBytes
	a.SUBQ(a.integer("Slab"), depth)
	a.while(depth, stepsPerLine*step, func() {
		row := a.copyOf(next)
		for range stepsPerLine {
			for range max(a.lanes()/stepsPerLine, 1) {
				a.PREFETCHT0(operand.Mem{Base: row})
				a.PREFETCHT0(operand.Mem{Base: row, Disp: cacheLine})
				a.ADDQ(right.stride, row)
			}
			both()
		}
		a.ADDQ(operand.U32(2*cacheLine), next)
	})
	a.while(depth, step, both)
	depth = a.integer("Slab")
	a.ADDQ(depth, depth)
	a.SUBQ(a.integer("Depth"), depth)
	a.while(depth, step, func() {
		right.addStep(a.copyOf(b), left, sums, 0)
		advance()
	})

	column := func(j int) (tile [][]reg.VecVirtual) {
		for _, row := range sums {
			tile = append(tile, row[j:j+1])
		}
		return tile
	}
	c := a.pointer("C")
	a.storeSums(column(0), c, a.pointer("Init"))
	done := a.label()
	a.CMPQ(a.integer("Depth"), a.integer("Slab"))
	a.JE(done)
	a.storeSums(column(1), c, c)
	a.Label(string(done))
}

// packStrip takes one vector's rows at a time. More would not fit a set of the cache, if they are whole pages apart.
func (a *assembler) packStrip(s storage) {
	src, first, pitch := a.newStripReader(s, "Stride"), a.pointer("Src"), a.byteCount("Pitch")
	for group := range a.strip() / a.lanes() {
		from, to := a.copyOf(first), a.pointer("Dst")
		a.while(a.integer("Depth"), a.stripStep(s), func() {
			src.columns(a.copyOf(from), func(_ int, v reg.VecVirtual) {
				a.VMOVUPS(v, operand.Mem{Base: to, Disp: group * a.isa.bytes})
				a.ADDQ(pitch, to)
			})
			src.advance(from)
		})
		for range a.lanes() / 2 {
			a.LEAQ(operand.Mem{Base: first, Index: src.stride, Scale: 2}, first)
		}
	}
}
