package main

import (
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

// productLoop emits one form of the GEMM microkernel.
type productLoop struct {
	*assembler
	form productForm
	acc  [][]reg.VecVirtual
	left rowsAt
	// right is in B. In place, next is how far past it to prefetch; otherwise it is in the next A.
	right, bRow, next reg.Register
}

func (a *assembler) product(rows int, form productForm) {
	panelBytes := a.isa.gemmVectors * a.isa.bytes
	l := productLoop{assembler: a, form: form, right: a.pointer("B")}
	c, init, aRow, skip := a.pointer("C"), a.pointer("Init"), a.byteCount("ARow"), a.GP64()
	a.XORQ(skip, skip)
	a.repeat(a.integer("Panels"), func() {
		l.clearSums(rows, c)
		l.left, l.next = a.rowsAt(a.pointer("A"), aRow), a.integer("Next")
		if form == inPlaceProduct {
			l.right, l.bRow = a.pointer("B"), a.byteCount("BRow")
			a.SUBQ(l.right, l.next)
			a.ADDQ(skip, l.right)
			a.ADDQ(operand.U32(panelBytes), skip)
		} else {
			a.ADDQ(skip, l.next)
			a.LEAQ(operand.Mem{Base: skip, Index: aRow, Scale: 2}, skip)
		}
		depth := a.integer("Depth")
		for _, unroll := range []int{gemmUnroll, 1} {
			top, done := a.label(), a.label()
			a.CMPQ(depth, operand.Imm(uint64(unroll)))
			a.JL(done)
			a.Label(string(top))
			l.steps(unroll)
			a.SUBQ(operand.Imm(uint64(unroll)), depth)
			a.CMPQ(depth, operand.Imm(uint64(unroll)))
			a.JGE(top)
			a.Label(string(done))
		}
		from, to := a.rowsAt(init, a.byteCount("InitRow")), a.rowsAt(c, a.byteCount("CRow"))
		for i := range l.acc {
			for j, v := range l.acc[i] {
				pick(a, a.VADDPS, a.VADDPD)(from.row(i).Offset(j*a.isa.bytes), v, v)
				a.VMOVUPS(v, to.row(i).Offset(j*a.isa.bytes))
			}
		}
		a.ADDQ(operand.U32(panelBytes), c)
		a.ADDQ(operand.U32(panelBytes), init)
	})
}

// clearSums also prefetches C: this tile's, and for a shallow product, which soon gets there, the one below.
func (l *productLoop) clearSums(rows int, c reg.Register) {
	stride, below := l.byteCount("CRow"), l.GP64()
	l.IMUL3Q(operand.U32(gemmRows), stride, below)
	l.ADDQ(c, below)
	tile, next := l.rowsAt(c, stride), l.rowsAt(below, stride)
	l.acc = make([][]reg.VecVirtual, rows)
	for i := range l.acc {
		for j := range l.isa.gemmVectors {
			v := l.vector()
			l.VXORPS(v, v, v)
			l.acc[i] = append(l.acc[i], v)
			at := j*l.isa.bytes + cacheLine - 1
			if j*l.isa.bytes%cacheLine == 0 && l.form == packedProduct {
				l.PREFETCHT1(next.row(i).Offset(at))
			} else if j*l.isa.bytes%cacheLine == 0 && l.form == plainProduct {
				l.PREFETCHT0(tile.row(i).Offset(at))
			}
		}
	}
}

func (l *productLoop) steps(n int) {
	aDepth, panelBytes := l.elem.bytes, l.isa.gemmVectors*l.isa.bytes
	if l.form == packedProduct {
		aDepth *= gemmRows
	}
	for k := range n {
		right := l.loadB(k * panelBytes)
		for i := range l.acc {
			at := l.left.row(i)
			if l.form == packedProduct {
				at = l.left.row(0).Offset(i * l.elem.bytes)
			}
			x := l.broadcast(at.Offset(k * aDepth))
			for j, y := range right {
				pick(l.assembler, l.VFMADD231PS, l.VFMADD231PD)(y, x, l.acc[i][j])
			}
		}
	}
	l.ADDQ(operand.U32(n*aDepth), l.left.first)
	if l.form != packedProduct {
		l.ADDQ(operand.U32(n*aDepth), l.left.fourth)
	}
	if l.form == plainProduct {
		l.PREFETCHT1(operand.Mem{Base: l.next})
		l.PREFETCHT1(operand.Mem{Base: l.next, Index: l.left.stride, Scale: 1})
		l.ADDQ(operand.U32(n*aDepth), l.next)
	}
	if l.form != inPlaceProduct {
		l.ADDQ(operand.U32(n*panelBytes), l.right)
	}
}

// loadB reads a row of B: at offset in a panel, or else the next in place.
func (l *productLoop) loadB(offset int) (row []reg.VecVirtual) {
	if l.form == inPlaceProduct {
		offset = 0
		defer l.ADDQ(l.bRow, l.right)
	}
	for j := range l.isa.gemmVectors {
		at := operand.Mem{Base: l.right, Disp: offset + j*l.isa.bytes}
		row = append(row, l.vector())
		l.VMOVUPS(at, row[j])
		switch {
		case at.Disp%cacheLine != 0:
		case l.form == inPlaceProduct:
			l.PREFETCHT1(at.Idx(l.next, 1))
		case l.isa == avx512: // it takes B faster than the hardware fetches it
			l.PREFETCHT0(at.Offset(2 * l.isa.gemmVectors * l.isa.bytes))
		}
	}
	return row
}

// pack reads Src row by row, which is the order that the hardware prefetches.
func (a *assembler) pack(width int) {
	bytes := width * a.elem.bytes
	dst, src, stride := a.pointer("Dst"), a.pointer("Src"), a.byteCount("Stride")
	panel := a.GP64()
	a.IMUL3Q(operand.U32(bytes), a.integer("Depth"), panel)
	a.repeat(a.integer("Depth"), func() {
		from, to := a.GP64(), a.GP64()
		a.MOVQ(src, from)
		a.MOVQ(dst, to)
		a.repeat(a.integer("Panels"), func() {
			for at := 0; at < bytes; at += cacheLine {
				a.PREFETCHT1(operand.Mem{Base: from, Index: stride, Scale: 8, Disp: at})
			}
			a.copyBytes(operand.Mem{Base: from}, operand.Mem{Base: to}, bytes)
			a.ADDQ(operand.U32(bytes), from)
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
					for i, v := range a.transposeSquare(from) {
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

func (a *assembler) transposeSquare(from rowsAt) []reg.Register {
	load := func(i int) reg.Register {
		v := a.XMM()
		a.VMOVUPS(from.row(i), v)
		return v
	}
	weave := func(low, high instruction, x, y reg.Register) []reg.Register {
		l, h := a.XMM(), a.XMM()
		low(y, x, l)
		high(y, x, h)
		return []reg.Register{l, h}
	}
	if a.elem.bytes == 8 {
		return weave(a.VUNPCKLPD, a.VUNPCKHPD, load(0), load(1))
	}
	top := weave(a.VUNPCKLPS, a.VUNPCKHPS, load(0), load(1))
	bottom := weave(a.VUNPCKLPS, a.VUNPCKHPS, load(2), load(3))
	return append(weave(a.VUNPCKLPD, a.VUNPCKHPD, top[0], bottom[0]), weave(a.VUNPCKLPD, a.VUNPCKHPD, top[1], bottom[1])...)
}
