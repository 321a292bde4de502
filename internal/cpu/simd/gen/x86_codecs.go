package main

import (
	"math"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// widen loads one vector of float32 from a storage format.
func (a *assembler) widen(s storage, m operand.Mem, v reg.VecVirtual) {
	switch s {
	case asFloat16:
		a.VCVTPH2PS(m, v)
	case asBFloat16:
		a.VPMOVZXWD(m, v)
		a.VPSLLD(operand.Imm(16), v, v)
	case asFloat32:
		a.VMOVUPS(m, v)
	case asFloat64:
		a.loadFloat64(m, v)
	case asUint8:
		a.VPMOVZXBD(m, v)
		a.VCVTDQ2PS(v, v)
	}
}

func (a *assembler) narrow(s storage, v reg.VecVirtual, m operand.Mem) {
	switch s {
	case asFloat16:
		a.VCVTPS2PH(operand.Imm(nearestEven), v, m)
	case asBFloat16:
		a.storeBFloat16(v, m)
	case asFloat32:
		a.VMOVUPS(v, m)
	case asFloat64:
		a.storeFloat64(v, m)
	}
}

const nearestEven = 0

func (a *assembler) bits(pattern uint32) reg.VecVirtual {
	return a.broadcast(a.constant(float64(math.Float32frombits(pattern))))
}

func (a *assembler) storeBFloat16(v reg.VecVirtual, m operand.Mem) {
	rounded := a.vector()
	a.VPSRLD(operand.Imm(16), v, rounded)
	a.VANDPS(a.bits(1), rounded, rounded)
	a.VPADDD(a.bits(0x7fff), rounded, rounded)
	a.VPADDD(v, rounded, rounded)
	quiet := a.bits(0x400000)
	if a.isa == avx512 {
		isNaN := a.K()
		a.VCMPPS(operand.Imm(unordered), v, v, isNaN)
		a.VORPS(quiet, v, isNaN, rounded)
		a.VPSRLD(operand.Imm(16), rounded, rounded)
		a.VPMOVDW(rounded, m)
		return
	}
	isNaN := a.vector()
	a.VCMPPS(operand.Imm(unordered), v, v, isNaN)
	a.VORPS(quiet, v, v)
	a.VBLENDVPS(isNaN, v, rounded, rounded)
	a.VPSRLD(operand.Imm(16), rounded, rounded)
	a.VEXTRACTI128(operand.Imm(1), rounded, v.AsX())
	a.VPACKUSDW(v.AsX(), rounded.AsX(), rounded.AsX())
	a.VMOVUPS(rounded.AsX(), m)
}

func (a *assembler) loadFloat64(m operand.Mem, v reg.VecVirtual) {
	high := a.vector()
	if a.isa == avx512 {
		a.VCVTPD2PS(m, v.AsY())
		a.VCVTPD2PS(m.Offset(a.isa.bytes), high.AsY())
		a.VINSERTF64X4(operand.Imm(1), high.AsY(), v, v)
		return
	}
	a.VCVTPD2PSY(m, v.AsX())
	a.VCVTPD2PSY(m.Offset(a.isa.bytes), high.AsX())
	a.VINSERTF128(operand.Imm(1), high.AsX(), v, v)
}

func (a *assembler) storeFloat64(v reg.VecVirtual, m operand.Mem) {
	low, high := a.toFloat64(v)
	a.VMOVUPS(low, m)
	a.VMOVUPS(high, m.Offset(a.isa.bytes))
}

// toFloat64 converts the two halves of a vector of float32.
func (a *assembler) toFloat64(v reg.VecVirtual) (low, high reg.VecVirtual) {
	low, high = a.vector(), a.vector()
	if a.isa == avx512 {
		a.VEXTRACTF64X4(operand.Imm(1), v, high.AsY())
		a.VCVTPS2PD(v.AsY(), low)
		a.VCVTPS2PD(high.AsY(), high)
	} else {
		a.VEXTRACTF128(operand.Imm(1), v, high.AsX())
		a.VCVTPS2PD(v.AsX(), low)
		a.VCVTPS2PD(high.AsX(), high)
	}
	return low, high
}

// convert ends each row with a vector that may overlap the one before, and so needs no masks.
func (a *assembler) convert(c storage, loads bool) {
	wide, stored, cols, next := a.pointer("Wide"), a.pointer("Stored"), a.integer("Cols"), a.integer("Ahead")
	a.ADDQ(stored, next)
	a.repeat(a.integer("Rows"), func() {
		column := a.GP64()
		a.XORQ(column, column)
		step := func(vectors int) {
			for at := 0; at < vectors*a.lanes()*c.bytes; at += cacheLine {
				a.PREFETCHT1(operand.Mem{Base: next, Index: column, Scale: uint8(c.bytes), Disp: at})
			}
			for i := range vectors {
				v := a.vector()
				inWide := operand.Mem{Base: wide, Index: column, Scale: 4, Disp: i * a.isa.bytes}
				inStored := operand.Mem{Base: stored, Index: column, Scale: uint8(c.bytes), Disp: i * a.lanes() * c.bytes}
				if loads {
					a.widen(c, inStored, v)
					a.VMOVUPS(v, inWide)
				} else {
					a.VMOVUPS(inWide, v)
					a.narrow(c, v, inStored)
				}
			}
		}
		a.wholeSteps(column, cols, bundleWidth, step)
		a.wholeSteps(column, cols, 1, step)
		done := a.label()
		a.CMPQ(column, cols)
		a.JE(done)
		a.LEAQ(operand.Mem{Base: cols, Disp: -a.lanes()}, column)
		step(1)
		a.Label(string(done))

		a.ADDQ(a.byteCount("WideStride"), wide)
		stride := a.GP64()
		a.IMUL3Q(operand.U32(c.bytes), a.integer("StoredStride"), stride)
		a.ADDQ(stride, stored)
		a.ADDQ(stride, next)
	})
}
