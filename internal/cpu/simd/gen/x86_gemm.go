package main

import (
	"math/bits"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// rowsAt addresses up to six rows through two registers.
type rowsAt struct{ first, fourth, stride reg.Register }

func (a *assembler) rowsAt(base, stride reg.Register) rowsAt {
	r := rowsAt{a.GP64(), a.GP64(), stride}
	a.MOVQ(base, r.first)
	a.LEAQ(operand.Mem{Base: base, Index: stride, Scale: 2}, r.fourth)
	a.ADDQ(stride, r.fourth)
	return r
}

func (r rowsAt) advance(a *assembler, bytes int) {
	a.ADDQ(operand.U32(bytes), r.first)
	a.ADDQ(operand.U32(bytes), r.fourth)
}

func (r rowsAt) row(i int) operand.Mem {
	base := r.first
	if i >= 3 {
		base = r.fourth
	}
	if i%3 == 0 {
		return operand.Mem{Base: base}
	}
	return operand.Mem{Base: base, Index: r.stride, Scale: uint8(i % 3)}
}

// bytesOf loads a count of stored elements as a count of bytes.
func (a *assembler) bytesOf(field string, s storage) reg.Register {
	r := a.integer(field)
	a.SHLQ(operand.Imm(uint64(bits.TrailingZeros(uint(s.bytes)))), r)
	return r
}

// loadStored loads a vector of the element type.
func (a *assembler) loadStored(s storage, m operand.Mem) reg.VecVirtual {
	v := a.vector()
	if s.bytes == a.elem.bytes {
		s = asFloat32
	}
	a.widen(s, m, v)
	return v
}

func (a *assembler) zero() reg.VecVirtual {
	v := a.vector()
	a.VXORPS(v, v, v)
	return v
}

// while runs body, and takes step from count, as long as that leaves no less than 0.
func (a *assembler) while(count reg.Register, step int, body func()) {
	top, done := a.label(), a.label()
	a.CMPQ(count, operand.Imm(uint64(step)))
	a.JL(done)
	a.Label(string(top))
	body()
	a.SUBQ(operand.Imm(uint64(step)), count)
	a.CMPQ(count, operand.Imm(uint64(step)))
	a.JGE(top)
	a.Label(string(done))
}

// storeSums writes a tile to c, after adding the one at init if that is not nil. It may be c itself.
func (a *assembler) storeSums(sums [][]reg.VecVirtual, c, init reg.Register) {
	var from rowsAt
	if init == c {
		from = a.rowsAt(c, a.byteCount("CRow"))
	} else if init != nil {
		from = a.rowsAt(init, a.byteCount("InitRow"))
	}
	to := a.rowsAt(c, a.byteCount("CRow"))
	for i := range sums {
		for j, v := range sums[i] {
			at := j * a.isa.bytes
			if init != nil {
				pick(a, a.VADDPS, a.VADDPD)(from.row(i).Offset(at), v, v)
			}
			a.VMOVUPS(v, to.row(i).Offset(at))
		}
	}
}

// productLoop emits one form of the GEMM microkernel.
type productLoop struct {
	*assembler
	productForm
	stored storage
	acc    [][]reg.VecVirtual
	left   rowsAt
	// right is in B. next is in the next A or, where B is prefetched instead, is how far past right.
	right, bRow, aDepth, next reg.Register
}

func (a *assembler) product(rows int, form productForm, s storage) {
	columns := form.vectors(a.target) * a.lanes()
	l := productLoop{assembler: a, productForm: form, stored: s, right: a.pointer("B")}
	c, init, aRow, skip := a.pointer("C"), a.pointer("Init"), a.byteCount("ARow"), a.GP64()
	a.XORQ(skip, skip)
	a.repeat(a.integer("Panels"), func() {
		if form.extends {
			l.loadSums(rows, init)
		} else {
			l.clearSums(rows, c)
		}
		l.left, l.next = a.rowsAt(a.pointer("A"), aRow), a.integer("Next")
		if form.extends {
			l.aDepth = a.byteCount("ADepth")
		}
		if form.inPlace {
			l.right, l.bRow = a.pointer("B"), a.bytesOf("BRow", s)
			if l.prefetchesB() {
				a.SUBQ(l.right, l.next)
			}
			a.ADDQ(skip, l.right)
			a.ADDQ(operand.U32(columns*s.bytes), skip)
		} else {
			a.ADDQ(skip, l.next)
			a.LEAQ(operand.Mem{Base: skip, Index: aRow, Scale: 2}, skip)
		}
		depth, unroll := a.integer("Depth"), gemmUnroll
		if form.oneVector {
			unroll *= 2
		}
		if !form.inPlace {
			l.stepsWithFetch(depth)
		}
		a.while(depth, unroll, func() { l.steps(unroll) })
		a.while(depth, 1, func() { l.steps(1) })
		if form.extends {
			a.storeSums(l.acc, c, nil)
		} else {
			a.storeSums(l.acc, c, init)
		}
		a.ADDQ(operand.U32(columns*a.elem.bytes), c)
		a.ADDQ(operand.U32(columns*a.elem.bytes), init)
	})
}

// stepsWithFetch takes the whole unrolled steps, if the call has a rectangle of memory to prefetch.
func (l *productLoop) stepsWithFetch(depth reg.Register) {
	step, done := l.integer("FetchStep"), l.label()
	l.TESTQ(step, step)
	l.JZ(done)
	at, end := l.integer("Fetch"), l.integer("FetchEnd")
	l.while(depth, gemmUnroll, func() {
		l.steps(gemmUnroll)
		for range gemmUnroll * l.isa.gemmVectors * l.isa.bytes / fetchPeriod {
			l.PREFETCHT1(operand.Mem{Base: at})
			l.ADDQ(step, at)
		}
		sameRow := l.label()
		l.CMPQ(at, end)
		l.JB(sameRow)
		l.ADDQ(l.integer("FetchRow"), end)
		l.MOVQ(end, at)
		l.SUBQ(l.integer("FetchWidth"), at)
		l.Label(string(sameRow))
	})
	l.Store(at, l.field("Fetch"))
	l.Store(end, l.field("FetchEnd"))
	l.Label(string(done))
}

func (l *productLoop) prefetchesB() bool { return l.inPlace && !l.oneVector }

func (l *productLoop) loadSums(rows int, init reg.Register) {
	from := l.rowsAt(init, l.byteCount("InitRow"))
	l.acc = make([][]reg.VecVirtual, rows)
	for i := range l.acc {
		for j := range l.vectors(l.target) {
			l.acc[i] = append(l.acc[i], l.loadStored(l.plain(), from.row(i).Offset(j*l.isa.bytes)))
		}
	}
}

// clearSums also prefetches C: this tile's, and for a shallow product, which soon gets there, the one below.
func (l *productLoop) clearSums(rows int, c reg.Register) {
	stride, below := l.byteCount("CRow"), l.GP64()
	l.IMUL3Q(operand.U32(gemmRows), stride, below)
	l.ADDQ(c, below)
	tile, next := l.rowsAt(c, stride), l.rowsAt(below, stride)
	l.acc = make([][]reg.VecVirtual, rows)
	for i := range l.acc {
		for j := range l.vectors(l.target) {
			l.acc[i] = append(l.acc[i], l.zero())
			at := j*l.isa.bytes + cacheLine - 1
			if j*l.isa.bytes%cacheLine == 0 && l.productForm == packedProduct {
				l.PREFETCHT1(next.row(i).Offset(at))
			} else if j*l.isa.bytes%cacheLine == 0 && l.productForm == plainProduct {
				l.PREFETCHT0(tile.row(i).Offset(at))
			}
		}
	}
}

func (l *productLoop) steps(n int) {
	aDepth, panelBytes := l.elem.bytes, l.isa.gemmVectors*l.isa.bytes
	if l.packedA {
		aDepth *= gemmRows
	}
	if l.extends {
		aDepth = 0
	}
	for k := range n {
		right := l.loadB(k * panelBytes)
		for i := range l.acc {
			at := l.left.row(i)
			if l.packedA {
				at = l.left.row(0).Offset(i * l.elem.bytes)
			}
			x := l.broadcast(at.Offset(k * aDepth))
			for j, y := range right {
				l.multiplyAdd(l.stored, x, y, l.acc[i][j])
			}
		}
		if l.extends {
			l.advanceA(l.aDepth)
		}
	}
	if !l.extends {
		l.advanceA(operand.U32(n * aDepth))
	}
	if !l.packedA && !l.prefetchesB() {
		l.prefetchA()
		l.ADDQ(operand.U32(n*aDepth), l.next)
	}
	if !l.inPlace {
		l.ADDQ(operand.U32(n*panelBytes), l.right)
	}
}

func (l *productLoop) advanceA(bytes operand.Op) {
	l.ADDQ(bytes, l.left.first)
	if !l.packedA {
		l.ADDQ(bytes, l.left.fourth)
	}
}

func (l *productLoop) prefetchA() {
	rows, next := 2, rowsAt{first: l.next, stride: l.left.stride}
	if l.oneVector {
		rows, next = gemmRows, l.rowsAt(l.next, l.left.stride)
	}
	for i := range rows {
		l.PREFETCHT1(next.row(i))
	}
}

// loadB reads a row of B: at offset in a panel, or else the next in place.
func (l *productLoop) loadB(offset int) (row []reg.VecVirtual) {
	if l.inPlace {
		offset = 0
		defer l.ADDQ(l.bRow, l.right)
	}
	for j := range l.vectors(l.target) {
		at := operand.Mem{Base: l.right, Disp: offset + j*l.lanes()*l.stored.bytes}
		row = append(row, l.loadStored(l.stored, at))
		switch {
		case at.Disp%cacheLine != 0:
		case l.prefetchesB():
			l.PREFETCHT1(at.Idx(l.next, 1))
		case l.isa == avx512 && !l.oneVector: // it takes B faster than the hardware fetches it
			l.PREFETCHT0(at.Offset(2 * l.isa.gemmVectors * l.isa.bytes))
		}
	}
	return row
}

// pack reads Src row by row, which is the order that the hardware prefetches.
func (a *assembler) pack(width int, s storage) {
	bytes, storedBytes := width*a.elem.bytes, width*s.bytes
	dst, src, stride := a.pointer("Dst"), a.pointer("Src"), a.bytesOf("Stride", s)
	panel := a.byteCount("Pitch")
	if width != gemmRows {
		a.IMUL3Q(operand.U32(bytes), a.integer("Depth"), panel)
	}
	a.repeat(a.integer("Depth"), func() {
		from, to := a.GP64(), a.GP64()
		a.MOVQ(src, from)
		a.MOVQ(dst, to)
		a.repeat(a.integer("Panels"), func() {
			for at := 0; at < storedBytes; at += cacheLine {
				a.PREFETCHT1(operand.Mem{Base: from, Index: stride, Scale: 8, Disp: at})
			}
			if s == a.plain() {
				a.copyBytes(operand.Mem{Base: from}, operand.Mem{Base: to}, bytes)
			} else {
				for j := 0; j < width; j += a.lanes() {
					a.VMOVUPS(a.loadStored(s, operand.Mem{Base: from, Disp: j * s.bytes}), operand.Mem{Base: to, Disp: j * a.elem.bytes})
				}
			}
			a.ADDQ(operand.U32(storedBytes), from)
			a.ADDQ(panel, to)
		})
		a.ADDQ(stride, src)
		a.ADDQ(operand.U32(bytes), dst)
	})
}

func (a *assembler) copyBytes(from, to operand.Mem, n int) {
	for at := 0; at < n; {
		v, size, move := reg.Register(a.XMM()), 16, a.VMOVUPS
		switch {
		case n-at >= a.isa.bytes:
			v, size = a.vector(), a.isa.bytes
		case n-at < 16:
			size, move = 8, a.VMOVSD
		}
		move(from.Offset(at), v)
		move(v, to.Offset(at))
		at += size
	}
}

// packTransposed transposes squares of 16 bytes a side, then the last columns singly.
func (a *assembler) packTransposed(width int) {
	side, pitch := 16/a.elem.bytes, width*a.elem.bytes
	dst, src, stride := a.pointer("Dst"), a.pointer("Src"), a.byteCount("Stride")
	a.repeat(a.integer("Panels"), func() {
		strips, to := a.GP64(), a.GP64()
		a.MOVQ(operand.U32(width/side), strips)
		a.repeat(strips, func() {
			from, depth := a.rowsAt(src, stride), a.integer("Depth")
			a.MOVQ(dst, to)
			// Two strips on. That is right where the rows are adjacent, as those of a thin matrix are.
			next := a.GP64()
			a.LEAQ(operand.Mem{Base: src, Index: stride, Scale: uint8(2 * side)}, next)
			for _, columns := range []int{side, 1} {
				top, done := a.label(), a.label()
				a.Label(string(top))
				a.CMPQ(depth, operand.Imm(uint64(columns)))
				a.JL(done)
				if columns == side {
					a.PREFETCHT1(operand.Mem{Base: next})
					a.ADDQ(operand.Imm(uint64(16*side)), next)
					var square []reg.VecVirtual
					for i := range side {
						square = append(square, a.XMM())
						a.VMOVUPS(from.row(i), square[i])
					}
					for i, v := range a.transposeSquares(square, a.XMM) {
						a.VMOVUPS(v, operand.Mem{Base: to, Disp: i * pitch})
					}
				} else {
					for i := range side {
						v, move := a.XMM(), pick(a, a.VMOVSS, a.VMOVSD)
						move(from.row(i), v)
						move(v, operand.Mem{Base: to, Disp: i * a.elem.bytes})
					}
				}
				a.ADDQ(operand.U32(columns*a.elem.bytes), from.first)
				a.ADDQ(operand.U32(columns*a.elem.bytes), from.fourth)
				a.ADDQ(operand.U32(columns*pitch), to)
				a.SUBQ(operand.Imm(uint64(columns)), depth)
				a.JMP(top)
				a.Label(string(done))
			}
			a.LEAQ(operand.Mem{Base: src, Index: stride, Scale: uint8(side)}, src)
			a.ADDQ(operand.Imm(16), dst)
		})
		// to ended in the last strip of the row after this panel.
		a.LEAQ(operand.Mem{Base: to, Disp: 16 - pitch}, dst)
	})
}
