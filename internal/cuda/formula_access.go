package cuda

import (
	"fmt"
	"math/bits"
	"slices"
	"strings"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// address is where an element of an operand lies.
func (p *printer) address(operand int, element string) string {
	o := p.operands[operand]
	offset := element
	if !o.layout.Packed() {
		offset = p.arithmetic("mov", 0)
		for axis, size := range slices.Backward(o.layout.Shape) {
			index := element
			if axis > 0 {
				multiplier, shift := reciprocalOf(size, p.wide)
				element = p.arithmetic("shr", p.arithmetic("mul.hi", index, multiplier), shift)
				index = p.arithmetic("sub", index, p.arithmetic("mul.lo", element, size))
			}
			offset = p.arithmetic("mad.lo", index, o.layout.Strides[axis], offset)
		}
	}
	instruction := "mad.wide.u32"
	if p.wide {
		instruction = "mad.lo.u64"
	}
	return p.compute(addressRegister, instruction, offset, o.stored.Size(), p.bases[operand])
}

// reciprocalOf turns division by d ≥ 2 into the upper word of a product, shifted, which the driver would not do.
// It is exact for dividends whose top bit is clear (Granlund and Montgomery, 1994, theorem 4.2).
func reciprocalOf(d int, wide bool) (multiplier uint64, shift int) {
	shift = bits.Len64(uint64(d-1)) - 1
	if wide {
		multiplier, _ = bits.Div64(1<<shift, uint64(d-1), uint64(d))
		return multiplier, shift
	}
	return (1<<(32+shift) + uint64(d-1)) / uint64(d), shift
}

// load gives the value of an input in each lane.
func (p *printer) load(operand int, g laneGroup) []string {
	o := p.operands[operand]
	_, stride := o.layout.Row(0)
	address := p.address(operand, g.first)
	if o.withinRow && stride == 0 {
		return slices.Repeat(p.loadVector(o.stored, address, 1), g.lanes)
	}
	width := min(o.width, g.lanes)
	values := p.loadVector(o.stored, address, width)
	for lane := width; lane < g.lanes; lane += width {
		if o.withinRow {
			address = p.compute(addressRegister, "add.u64", address, width*stride*o.stored.Size())
		} else {
			address = p.address(operand, p.arithmetic("add", g.first, lane))
		}
		values = append(values, p.loadVector(o.stored, address, width)...)
	}
	return values
}

func (p *printer) loadVector(stored kernel.Type, address string, width int) []string {
	into := func(class, element string, n int) []string {
		registers := p.newRegisters(class, n)
		suffix, list := vectorOf(element, registers)
		p.emit("ld.global%s %s, [%s]", suffix, list, address)
		return registers
	}
	switch {
	case !stored.IsHalf():
		return into(valueRegister, p.float, width)
	case width == 1:
		return []string{p.widen(stored, into(halfRegister, "b16", 1)[0])}
	}
	var values []string
	for _, word := range into(wordRegister, "b32", width/2) {
		values = append(values, p.widenPair(stored, word)...)
	}
	return values
}

// store writes a group in one access, as the number of lanes was chosen to allow.
func (p *printer) store(operand int, g laneGroup, values []string) {
	stored, element := p.operands[operand].stored, p.float
	switch {
	case !stored.IsHalf():
	case len(values) == 1:
		element, values = "b16", []string{p.narrow(stored, values[0])}
	default:
		var words []string
		for pair := range slices.Chunk(values, 2) {
			words = append(words, p.narrowPair(stored, pair[0], pair[1]))
		}
		element, values = "b32", words
	}
	suffix, list := vectorOf(element, values)
	p.emit("%sst.global%s [%s], %s", g.guard, suffix, p.address(operand, g.first), list)
}

// vectorOf gives the suffix of an instruction that moves some registers, and its operand.
func vectorOf(element string, registers []string) (suffix, list string) {
	if len(registers) == 1 {
		return "." + element, registers[0]
	}
	return fmt.Sprintf(".v%d.%s", len(registers), element), "{" + strings.Join(registers, ", ") + "}"
}

func (p *printer) widen(stored kernel.Type, half string) string {
	if stored == kernel.Float16 {
		return p.compute(valueRegister, "cvt.f32.f16", half)
	}
	return p.compute(valueRegister, "mov.b32", "{0, "+half+"}")
}

func (p *printer) widenPair(stored kernel.Type, word string) []string {
	if stored == kernel.BFloat16 {
		low, high := p.compute(wordRegister, "shl.b32", word, 16), p.compute(wordRegister, "and.b32", word, "0xffff0000")
		return []string{p.compute(valueRegister, "mov.b32", low), p.compute(valueRegister, "mov.b32", high)}
	}
	halves := p.newRegisters(halfRegister, 2)
	p.emit("mov.b32 {%s, %s}, %s", halves[0], halves[1], word)
	return []string{p.widen(stored, halves[0]), p.widen(stored, halves[1])}
}

func (p *printer) narrow(stored kernel.Type, value string) string {
	if stored == kernel.Float16 {
		return p.compute(halfRegister, "cvt.rn.f16.f32", value)
	}
	return p.compute(halfRegister, "cvt.rn.bf16.f32", value)
}

func (p *printer) narrowPair(stored kernel.Type, low, high string) string {
	if stored == kernel.BFloat16 {
		return p.compute(wordRegister, "cvt.rn.bf16x2.f32", high, low)
	}
	return p.compute(wordRegister, "mov.b32", "{"+p.narrow(stored, low)+", "+p.narrow(stored, high)+"}")
}
