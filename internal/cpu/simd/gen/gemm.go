package main

import (
	"fmt"
	"strings"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const (
	productFields = "A, B, C, Init []T; Depth, Panels, ARow, CRow, InitRow int; Next uintptr"
	packFields    = "Dst, Src []T; Depth, Panels, Stride int"
	gemmRows      = 6
	gemmUnroll    = 4
)

// gemm emits the GEMM kernels and returns their simd.GEMM literal.
func (a *assembler) gemm() string {
	width := a.isa.gemmVectors * a.lanes()
	products := func(packed bool) string {
		var names []string
		for rows := 1; rows <= gemmRows; rows++ {
			names = append(names, a.product(rows, packed))
		}
		return fmt.Sprintf("[PanelRows]func(*Product[%s]){\n%s,\n}", a.elem.name, strings.Join(names, ",\n"))
	}
	return fmt.Sprintf("GEMM[%s]{\nWidth: %d,\nDepth: %d,\nMultiply: %s,\nMultiplyPacked: %s,\nPackA: %s,\nPackB: %s,\nPackBT: %s,\n}",
		a.elem.name, width, a.isa.gemmDepth, products(false), products(true),
		a.pack("PackA", gemmRows), a.pack("PackB", width), a.packTransposed(width))
}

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

func (a *assembler) product(rows int, packed bool) string {
	name := a.function(fmt.Sprint(map[bool]string{false: "Multiply", true: "MultiplyPacked"}[packed], rows), "Product[T]", productFields)
	vectors := a.isa.gemmVectors
	panelBytes := vectors * a.isa.bytes
	b, c, init := a.pointer("B"), a.pointer("C"), a.pointer("Init")
	aRow, aDepth := a.byteCount("ARow"), a.elem.bytes
	if packed {
		aDepth *= gemmRows
	}
	skip := a.GP64()
	a.XORQ(skip, skip)

	a.repeat(a.integer("Panels"), func() {
		acc := make([][]reg.VecVirtual, rows)
		upcoming := a.rowsAt(c, a.byteCount("CRow"))
		for i := range acc {
			for j := range vectors {
				v := a.vector()
				a.VXORPS(v, v, v)
				acc[i] = append(acc[i], v)
				if j*a.isa.bytes%cacheLine == 0 {
					a.PREFETCHT0(upcoming.row(i).Offset(j*a.isa.bytes + cacheLine - 1))
				}
			}
		}
		next := a.integer("Next")
		a.ADDQ(skip, next)
		a.LEAQ(operand.Mem{Base: skip, Index: aRow, Scale: 2}, skip)
		left := a.rowsAt(a.pointer("A"), aRow)
		step := func(k int) {
			var right []reg.VecVirtual
			for j := range vectors {
				right = append(right, a.vector())
				at := operand.Mem{Base: b, Disp: k*panelBytes + j*a.isa.bytes}
				a.VMOVUPS(at, right[j])
				if at.Disp%cacheLine == 0 && a.isa == avx512 { // it takes B faster than the hardware fetches it
					a.PREFETCHT0(at.Offset(2 * panelBytes))
				}
			}
			for i := range acc {
				at := left.row(i)
				if packed {
					at = left.row(0).Offset(i * a.elem.bytes)
				}
				x := a.broadcast(at.Offset(k * aDepth))
				for j := range vectors {
					pick(a, a.VFMADD231PS, a.VFMADD231PD)(right[j], x, acc[i][j])
				}
			}
		}
		depth := a.integer("Depth")
		for _, unroll := range []int{gemmUnroll, 1} {
			top, done := a.label(), a.label()
			a.CMPQ(depth, operand.Imm(uint64(unroll)))
			a.JL(done)
			a.Label(string(top))
			for k := range unroll {
				step(k)
			}
			a.ADDQ(operand.U32(unroll*aDepth), left.first)
			if !packed {
				a.ADDQ(operand.U32(unroll*aDepth), left.fourth)
				a.PREFETCHT1(operand.Mem{Base: next})
				a.PREFETCHT1(operand.Mem{Base: next, Index: aRow, Scale: 1})
				a.ADDQ(operand.Imm(uint64(unroll*a.elem.bytes)), next)
			}
			a.ADDQ(operand.U32(unroll*panelBytes), b)
			a.SUBQ(operand.Imm(uint64(unroll)), depth)
			a.CMPQ(depth, operand.Imm(uint64(unroll)))
			a.JGE(top)
			a.Label(string(done))
		}

		from, to := a.rowsAt(init, a.byteCount("InitRow")), a.rowsAt(c, a.byteCount("CRow"))
		for i := range acc {
			for j, v := range acc[i] {
				pick(a, a.VADDPS, a.VADDPD)(from.row(i).Offset(j*a.isa.bytes), v, v)
				a.VMOVUPS(v, to.row(i).Offset(j*a.isa.bytes))
			}
		}
		a.ADDQ(operand.U32(panelBytes), c)
		a.ADDQ(operand.U32(panelBytes), init)
	})
	a.finish()
	return name
}

// pack reads Src row by row, which is the order that the hardware prefetches.
func (a *assembler) pack(name string, width int) string {
	name = a.function(name, "Pack[T]", packFields)
	bytes := width * a.elem.bytes
	dst, src, stride := a.pointer("Dst"), a.pointer("Src"), a.byteCount("Stride")
	panel := a.GP64()
	a.IMUL3Q(operand.U32(bytes), a.integer("Depth"), panel)
	a.repeat(a.integer("Depth"), func() {
		from, to := a.GP64(), a.GP64()
		a.MOVQ(src, from)
		a.MOVQ(dst, to)
		a.repeat(a.integer("Panels"), func() {
			a.PREFETCHT0(operand.Mem{Base: from, Index: stride, Scale: 4})
			a.copyBytes(operand.Mem{Base: from}, operand.Mem{Base: to}, bytes)
			a.ADDQ(operand.U32(bytes), from)
			a.ADDQ(panel, to)
		})
		a.ADDQ(stride, src)
		a.ADDQ(operand.U32(bytes), dst)
	})
	a.finish()
	return name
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
func (a *assembler) packTransposed(width int) string {
	name := a.function("PackBT", "Pack[T]", packFields)
	side, pitch := 16/a.elem.bytes, width*a.elem.bytes
	dst, src, stride := a.pointer("Dst"), a.pointer("Src"), a.byteCount("Stride")
	a.repeat(a.integer("Panels"), func() {
		strips, to := a.GP64(), a.GP64()
		a.MOVQ(operand.U32(width/side), strips)
		a.repeat(strips, func() {
			from, depth := a.rowsAt(src, stride), a.integer("Depth")
			a.MOVQ(dst, to)
			for _, columns := range []int{side, 1} {
				top, done := a.label(), a.label()
				a.Label(string(top))
				a.CMPQ(depth, operand.Imm(uint64(columns)))
				a.JL(done)
				if columns == side {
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
	a.finish()
	return name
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
