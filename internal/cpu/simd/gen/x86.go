package main

import (
	"fmt"
	"math"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/gotypes"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/pass"
	"github.com/mmcloughlin/avo/printer"
	"github.com/mmcloughlin/avo/reg"
)

// assembler emits the functions of one x86 target, through avo.
type assembler struct {
	*build.Context
	target
	constants map[uint64]operand.Mem
	maskTable *operand.Mem
	labels    int
}

type instruction = func(...operand.Op)

// pick chooses between the single- and double-precision forms of something.
func pick[T any](a *assembler, forSingle, forDouble T) T {
	if a.elem.bytes == 4 {
		return forSingle
	}
	return forDouble
}

func (a *assembler) function(name, fields string) {
	a.Function(name)
	a.Attributes(attr.NOSPLIT)
	a.SignatureExpr(fmt.Sprintf("func(t *struct{%s})", fields))
}

func (a *assembler) text() ([]byte, error) {
	a.ConstraintExpr("!purego")
	file, err := a.Result()
	if err == nil {
		err = pass.Compile.Execute(file)
	}
	if err != nil {
		return nil, err
	}
	text, err := printer.NewGoAsm(printer.Config{Name: "gen"}).Print(file)
	return encodeDotProducts(text), err
}

// field loads the struct's address anew, which saves keeping a register for it.
func (a *assembler) field(name string) gotypes.Component {
	return a.Dereference(a.Param("t")).Field(name)
}

func (a *assembler) pointer(field string) reg.Register {
	return a.Load(a.field(field).Base(), a.GP64())
}

func (a *assembler) integer(field string) reg.Register {
	return a.Load(a.field(field), a.GP64())
}

// byteCount loads a count of elements as a count of bytes.
func (a *assembler) byteCount(field string) reg.Register {
	r := a.integer(field)
	a.SHLQ(operand.Imm(pick[uint64](a, 2, 3)), r)
	return r
}

func (a *assembler) vector() reg.VecVirtual {
	if a.isa == avx512 {
		return a.ZMM()
	}
	return a.YMM()
}

func (a *assembler) broadcast(m operand.Mem) reg.VecVirtual {
	v := a.vector()
	pick(a, a.VBROADCASTSS, a.VBROADCASTSD)(m, v)
	return v
}

// constant returns the address of v, rounded to the element type.
func (a *assembler) constant(v float64) operand.Mem {
	bits := a.bitsOf(v)
	if m, ok := a.constants[bits]; ok {
		return m
	}
	if a.constants == nil {
		a.constants = map[uint64]operand.Mem{}
	}
	a.constants[bits] = a.ConstData(fmt.Sprintf("c%x", bits), operand.U64(bits))
	return a.constants[bits]
}

func (a *assembler) label() operand.LabelRef {
	a.labels++
	return operand.LabelRef(fmt.Sprintf("l%d", a.labels))
}

// repeat runs body count times, at least once, and uses up count.
func (a *assembler) repeat(count reg.Register, body func()) {
	top := a.label()
	a.Label(string(top))
	body()
	a.DECQ(count)
	a.JG(top)
}

func (a *assembler) finish() {
	a.VZEROUPPER()
	a.RET()
}

// mask selects the first count lanes, where 0 ≤ count ≤ lanes.
func (a *assembler) mask(count reg.Register) reg.Register {
	if a.isa == avx512 {
		bits, k := a.GP64(), a.K()
		a.MOVQ(operand.I32(-1), bits)
		a.BZHIQ(count, bits, bits)
		a.KMOVW(bits.As32(), k)
		return k
	}
	if a.maskTable == nil {
		table := a.StaticGlobal("masks")
		a.DataAttributes(attr.RODATA | attr.NOPTR)
		for i := range 8 {
			a.AppendDatum(operand.U64(math.MaxUint64 * uint64(1-i/4)))
		}
		a.maskTable = &table
	}
	at, v := a.GP64(), a.YMM()
	a.LEAQ(a.maskTable.Offset(32), at)
	a.NEGQ(count)
	a.VMOVUPS(operand.Mem{Base: at, Index: count, Scale: uint8(a.elem.bytes)}, v)
	a.NEGQ(count)
	return v
}
