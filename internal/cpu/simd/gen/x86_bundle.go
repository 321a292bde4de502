package main

import (
	"math"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// bundle emits one step of a kernel for several vectors side by side, so that
// their dependency chains overlap.
type bundle struct {
	*assembler
	width  int
	mask   reg.Register // of the lanes in use, or nil for all
	layout layout
	bases  map[string]reg.Register
	column reg.Register
	half   halfFields
	held   map[string]value // the parameters that stay in registers for a whole row
}

func (b *bundle) elementBytes(field string) int {
	if b.half.has(field) {
		return b.half.bytes
	}
	return b.elem.bytes
}

// value yields the register of one vector of the bundle. Loads are emitted as
// late as they can be, which keeps AVX2 within its sixteen registers.
type value func(i int) reg.Register

func (b *bundle) each(f func(i int) reg.Register) value {
	regs := make([]reg.Register, b.width)
	for i := range regs {
		regs[i] = f(i)
	}
	return func(i int) reg.Register { return regs[i] }
}

func (b *bundle) shared(m operand.Mem) value {
	var v reg.Register
	return func(int) reg.Register {
		if v == nil {
			v = b.broadcast(m)
		}
		return v
	}
}

func (b *bundle) number(v float64) value { return b.shared(b.constant(v)) }

func (b *bundle) address(field string, i int) operand.Mem {
	bytes := b.elementBytes(field)
	return operand.Mem{Base: b.bases[field], Index: b.column, Scale: uint8(bytes), Disp: i * b.lanes() * bytes}
}

func (b *bundle) in(field string) value {
	return func(i int) reg.Register {
		v, m := b.vector(), b.address(field, i)
		switch {
		case b.elementBytes(field) != b.elem.bytes:
			b.widen(b.half.storage, m, v)
		case b.mask == nil:
			b.VMOVUPS(m, v)
		case b.isa == avx512:
			pick(b.assembler, b.VMOVUPS_Z, b.VMOVUPD_Z)(m, b.mask, v)
		default:
			pick(b.assembler, b.VMASKMOVPS, b.VMASKMOVPD)(m, b.mask, v)
		}
		return v
	}
}

func (b *bundle) param(field string) value {
	if b.layout == downColumns {
		return b.in(field)
	}
	return b.scalar(field)
}

func (b *bundle) k() value { return b.scalar("K") }

// scalar is K, or the row's element of a parameter.
func (b *bundle) scalar(field string) value {
	if v, ok := b.held[field]; ok {
		return v
	}
	if field != "K" {
		return b.shared(operand.Mem{Base: b.bases[field]})
	}
	k, err := b.field("K").Resolve()
	if err != nil {
		panic(err)
	}
	return b.shared(k.Addr)
}

func (b *bundle) hold(fields []string) {
	b.held = map[string]value{}
	for _, field := range fields {
		v := b.scalar(field)
		v(0) // loads it here, outside the loops
		b.held[field] = v
	}
}

func (b *bundle) store(field string, v value) {
	for i := range b.width {
		m := b.address(field, i)
		switch {
		case b.elementBytes(field) != b.elem.bytes:
			b.narrow(b.half.storage, v(i).(reg.VecVirtual), m)
		case b.mask != nil && b.isa == avx512:
			pick(b.assembler, b.VMOVUPS, b.VMOVUPD)(v(i), b.mask, m)
		case b.mask != nil:
			pick(b.assembler, b.VMASKMOVPS, b.VMASKMOVPD)(v(i), b.mask, m)
		case b.layout == streamRows:
			b.VMOVNTPS(v(i), m)
		default:
			b.VMOVUPS(v(i), m)
		}
	}
}

func (b *bundle) binary(op instruction, x, y value) value {
	return b.each(func(i int) reg.Register {
		left, right, v := x(i), y(i), b.vector()
		op(right, left, v)
		return v
	})
}

func (b *bundle) add(x, y value) value { return b.binary(pick(b.assembler, b.VADDPS, b.VADDPD), x, y) }
func (b *bundle) sub(x, y value) value { return b.binary(pick(b.assembler, b.VSUBPS, b.VSUBPD), x, y) }
func (b *bundle) mul(x, y value) value { return b.binary(pick(b.assembler, b.VMULPS, b.VMULPD), x, y) }
func (b *bundle) div(x, y value) value { return b.binary(pick(b.assembler, b.VDIVPS, b.VDIVPD), x, y) }
func (b *bundle) and(x, y value) value { return b.binary(b.VANDPS, x, y) }
func (b *bundle) or(x, y value) value  { return b.binary(b.VORPS, x, y) }
func (b *bundle) xor(x, y value) value { return b.binary(b.VXORPS, x, y) }

func (b *bundle) max(x, y value) value { return b.binary(pick(b.assembler, b.VMAXPS, b.VMAXPD), x, y) }

func (b *bundle) sqrt(x value) value {
	return b.each(func(i int) reg.Register {
		v := x(i)
		pick(b.assembler, b.VSQRTPS, b.VSQRTPD)(v, v)
		return v
	})
}

func (b *bundle) fused(op instruction, x, y, z value) value {
	return b.each(func(i int) reg.Register {
		v := x(i)
		op(z(i), y(i), v)
		return v
	})
}

func (b *bundle) mulAdd(x, y, z value) value {
	return b.fused(pick(b.assembler, b.VFMADD213PS, b.VFMADD213PD), x, y, z)
}

func (b *bundle) mulFrom(x, y, z value) value {
	return b.fused(pick(b.assembler, b.VFNMADD213PS, b.VFNMADD213PD), x, y, z)
}

// Predicates of VCMPPS.
const unordered, notAtMost = 3, 6

func (p predicate) x86() operand.Op {
	return operand.Imm([]uint64{equal: 0, notEqual: 4, above: 14}[p])
}

func (b *bundle) where(p predicate, x, y, v value) value {
	compare := pick(b.assembler, b.VCMPPS, b.VCMPPD)
	return b.each(func(i int) reg.Register {
		r := b.vector()
		if b.isa == avx512 {
			k := b.K()
			compare(p.x86(), y(i), x(i), k)
			pick(b.assembler, b.VMOVAPS_Z, b.VMOVAPD_Z)(v(i), k, r)
		} else {
			compare(p.x86(), y(i), x(i), r)
			b.VANDPS(v(i), r, r)
		}
		return r
	})
}

func (b *bundle) choose(p predicate, x, y, then, otherwise value) value {
	compare := pick(b.assembler, b.VCMPPS, b.VCMPPD)
	return b.each(func(i int) reg.Register {
		r := otherwise(i)
		if b.isa == avx512 {
			k := b.K()
			compare(p.x86(), y(i), x(i), k)
			pick(b.assembler, b.VMOVAPS, b.VMOVAPD)(then(i), k, r)
		} else {
			holds := b.vector()
			compare(p.x86(), y(i), x(i), holds)
			b.VBLENDVPS(holds, then(i), r, r)
		}
		return r
	})
}

// padded replaces the lanes that are not in use.
func (b *bundle) padded(v value, pad float64) value {
	if b.mask == nil {
		return v
	}
	r := b.broadcast(b.constant(pad))
	if b.isa == avx512 {
		pick(b.assembler, b.VMOVAPS, b.VMOVAPD)(v(0), b.mask, r)
	} else {
		b.VBLENDVPS(b.mask, v(0), r, r)
	}
	return func(int) reg.Register { return r }
}

func (b *bundle) toExponent(x value) value {
	return b.each(func(i int) reg.Register {
		pick(b.assembler, b.VPSLLD, b.VPSLLQ)(operand.Imm(uint64(b.elem.mantissa)), x(i), x(i))
		return x(i)
	})
}

func (b *bundle) polynomial(x value, coefficients []float64) value {
	last := len(coefficients) - 1
	p := b.each(func(int) reg.Register { return b.broadcast(b.constant(coefficients[last])) })
	for i := last - 1; i >= 0; i-- {
		p = b.mulAdd(p, x, b.number(coefficients[i]))
	}
	return p
}

func (b *bundle) exp2(x, k value, coefficients []float64) value {
	if b.isa == avx2 {
		return exp2BySplit(b, x, k, coefficients)
	}
	// AVX-512 has a cheaper way, in which the product is not even rounded.
	magic := math.Ldexp(1.5, b.elem.mantissa)
	x = b.each(x)
	n := b.each(func(i int) reg.Register {
		v := b.broadcast(b.constant(magic))
		pick(b.assembler, b.VFMADD231PS, b.VFMADD231PD)(x(i), k(i), v)
		return v
	})
	n = b.sub(n, b.number(magic))
	f := b.fused(pick(b.assembler, b.VFMSUB213PS, b.VFMSUB213PD), x, k, n)
	p, lowest := b.mulAdd(b.polynomial(f, coefficients), f, b.number(1)), b.number(float64(1-b.elem.bias))
	return b.each(func(i int) reg.Register {
		normal := b.K()
		pick(b.assembler, b.VCMPPS, b.VCMPPD)(operand.Imm(notAtMost), lowest(i), n(i), normal)
		pick(b.assembler, b.VSCALEFPS_Z, b.VSCALEFPD_Z)(n(i), p(i), normal, p(i))
		return p(i)
	})
}
