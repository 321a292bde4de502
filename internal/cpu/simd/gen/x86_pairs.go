package main

import (
	"encoding/binary"
	"fmt"
	"regexp"
	"strconv"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// multiplyAdd adds x·y to sum, or for pairs their dot product.
func (a *assembler) multiplyAdd(s storage, x, y, sum reg.Register) {
	if s == asPairs {
		a.VPDPWSSD(y, x, sum)
	} else {
		pick(a, a.VFMADD231PS, a.VFMADD231PD)(y, x, sum)
	}
}

var standIn = regexp.MustCompile(`VPDPWSSD +Z(\d+), Z(\d+), Z(\d+)`)

// encodeDotProducts writes out the bytes of VDPBF16PS, which neither avo nor
// Go's assembler knows. Until its registers are chosen, VPDPWSSD stands in for it.
func encodeDotProducts(text []byte) []byte {
	return standIn.ReplaceAllFunc(text, func(instruction []byte) []byte {
		var r [3]byte
		for i, digits := range standIn.FindSubmatch(instruction)[1:] {
			n, _ := strconv.Atoi(string(digits))
			r[i] = byte(n)
		}
		y, x, sum := r[0], r[1], r[2]
		inverted := func(register byte, bit, place int) byte { return (^register >> bit & 1) << place }
		const evex, map0F38, prefixF3, length512, opcode, direct = 0x62, 0x02, 0x06, 0x40, 0x52, 0xc0
		code := []byte{
			evex,
			inverted(sum, 3, 7) | inverted(y, 4, 6) | inverted(y, 3, 5) | inverted(sum, 4, 4) | map0F38,
			(^x&15)<<3 | prefixF3,
			length512 | inverted(x, 4, 3),
			opcode,
			direct | (sum&7)<<3 | y&7,
		}
		return fmt.Appendf(nil, "LONG $%#08x; WORD $%#04x // VDPBF16PS Z%d, Z%d, Z%d", binary.LittleEndian.Uint32(code), binary.LittleEndian.Uint16(code[4:]), y, x, sum)
	})
}

func (a *assembler) interleave() {
	dst, src, stride, pitch := a.pointer("Dst"), a.pointer("Src"), a.bytesOf("Stride", asBFloat16), a.byteCount("Pitch")
	a.repeat(a.integer("Depth"), func() {
		from, to, ahead := a.GP64(), a.GP64(), a.GP64()
		a.MOVQ(src, from)
		a.MOVQ(dst, to)
		a.repeat(a.integer("Panels"), func() {
			even := a.vector()
			a.VPMOVZXWD(operand.Mem{Base: from}, even)
			a.VORPS(a.loadStored(asBFloat16, operand.Mem{Base: from, Index: stride, Scale: 1}), even, even)
			a.VMOVUPS(even, operand.Mem{Base: to})
			a.LEAQ(operand.Mem{Base: from, Index: stride, Scale: 8}, ahead)
			a.PREFETCHT1(operand.Mem{Base: ahead, Index: stride, Scale: 8})
			a.ADDQ(stride, ahead)
			a.PREFETCHT1(operand.Mem{Base: ahead, Index: stride, Scale: 8})
			a.ADDQ(operand.Imm(uint64(a.isa.bytes/2)), from)
			a.ADDQ(operand.Imm(uint64(a.isa.bytes)), to)
		})
		a.LEAQ(operand.Mem{Base: src, Index: stride, Scale: 2}, src)
		a.ADDQ(pitch, dst)
	})
}
