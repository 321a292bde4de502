package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

func (a *assembler) dots(rows int) {
	b, c, aRow, bRow := a.pointer("B"), a.pointer("C"), a.byteCount("ARow"), a.byteCount("BRow")
	ahead := a.integer("Next")
	a.SUBQ(b, ahead)
	a.repeat(a.integer("Panels"), func() {
		sums := make([][dotColumns]reg.VecVirtual, rows)
		for i := range sums {
			for j := range sums[i] {
				sums[i][j] = a.vector()
				a.VXORPS(sums[i][j], sums[i][j], sums[i][j])
			}
		}
		left, right := rowsAt{first: a.pointer("A"), stride: aRow}, a.rowsAt(b, bRow)
		steps := a.byteCount("Depth")
		a.SHRQ(operand.Imm(map[isa]uint64{avx2: 5, avx512: 6}[a.isa]), steps)
		a.repeat(steps, func() {
			x := make([]reg.VecVirtual, rows)
			for i := range x {
				x[i] = a.vector()
				a.VMOVUPS(left.row(i), x[i])
			}
			for j := range dotColumns {
				y, at := a.vector(), a.GP64()
				a.LEAQ(right.row(j), at)
				a.VMOVUPS(operand.Mem{Base: at}, y)
				a.PREFETCHT1(operand.Mem{Base: at, Index: ahead, Scale: 1})
				for i := range x {
					pick(a, a.VFMADD231PS, a.VFMADD231PD)(x[i], y, sums[i][j])
				}
			}
			for _, r := range []reg.Register{left.first, right.first, right.fourth} {
				a.ADDQ(operand.Imm(uint64(a.isa.bytes)), r)
			}
		})
		to := rowsAt{first: c, stride: a.byteCount("CRow")}
		for i := range sums {
			a.addAcross(sums[i], to.row(i))
		}
		a.LEAQ(operand.Mem{Base: b, Index: bRow, Scale: dotColumns}, b)
		a.ADDQ(operand.Imm(uint64(dotColumns*a.elem.bytes)), c)
	})
}

// addAcross adds the total of each of four vectors to an element at m.
func (a *assembler) addAcross(sums [dotColumns]reg.VecVirtual, m operand.Mem) {
	add, other := pick(a, a.VADDPS, a.VADDPD), a.vector()
	for _, v := range sums {
		if a.isa == avx512 {
			a.VEXTRACTF64X4(operand.Imm(1), v, other.AsY())
			add(other.AsY(), v.AsY(), v.AsY())
			a.VEXTRACTF32X4(operand.Imm(1), v.AsY(), other.AsX())
		} else {
			a.VEXTRACTF128(operand.Imm(1), v, other.AsX())
		}
		add(other.AsX(), v.AsX(), v.AsX())
	}
	// weave leaves in x the sums of the pairs that low and high make of x and y.
	weave := func(low, high instruction, x, y reg.Register) {
		high(y, x, other.AsX())
		low(y, x, x)
		add(other.AsX(), x, x)
	}
	low, high := pick(a, a.VUNPCKLPS, a.VUNPCKLPD), pick(a, a.VUNPCKHPS, a.VUNPCKHPD)
	weave(low, high, sums[0].AsX(), sums[1].AsX())
	weave(low, high, sums[2].AsX(), sums[3].AsX())
	totals := []reg.Register{sums[0].AsX(), sums[2].AsX()}
	if a.elem.bytes == 4 {
		weave(a.VUNPCKLPD, a.VUNPCKHPD, totals[0], totals[1])
		totals = totals[:1]
	}
	for i, v := range totals {
		add(m.Offset(16*i), v, v)
		a.VMOVUPS(v, m.Offset(16*i))
	}
}
