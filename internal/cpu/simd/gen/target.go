package main

import (
	"bytes"
	"fmt"
	"math"
	"regexp"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/gotypes"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

type isa struct {
	name        string
	bytes       int // of a vector
	gemmVectors int // across a GEMM tile
	gemmDepth   int // suits the second-level caches that come with it
}

type element struct {
	name     string
	bytes    int
	mantissa int
	bias     int
	// Coefficients of (2^f − 1)/f on [−½, ½], lowest first.
	exp2, exp2m1 []float64
}

var (
	avx2   = isa{"avx2", 32, 2, 256}
	avx512 = isa{"avx512", 64, 4, 512}

	single = element{
		name: "float32", bytes: 4, mantissa: 23, bias: 127,
		// Minimax fits: 2^f within 1.1e-7, and 2^f − 1 within 2.2e-8, both relative.
		exp2:   []float64{0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273},
		exp2m1: []float64{0.693147182, 0.240226492, 0.0555035733, 0.00961823761, 0.00133907353, 0.000154035122},
	}
	// The first term that 13 leave out is 4e-18.
	double = element{name: "float64", bytes: 8, mantissa: 52, bias: 1023, exp2: taylor(13), exp2m1: taylor(13)}

	targets = []target{{avx2, single}, {avx2, double}, {avx512, single}, {avx512, double}}
)

func taylor(terms int) []float64 {
	c := []float64{math.Ln2}
	for n := 2; n <= terms; n++ {
		c = append(c, c[n-2]*math.Ln2/float64(n))
	}
	return c
}

type target struct {
	isa  isa
	elem element
}

func (t target) name() string { return t.isa.name + "F" + t.elem.name[1:] }
func (t target) lanes() int   { return t.isa.bytes / t.elem.bytes }

// assembler emits the functions of one target.
type assembler struct {
	*build.Context
	target
	decls     *bytes.Buffer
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

var typeParameter = regexp.MustCompile(`\bT\b`)

// function begins a function of a pointer to a struct, whose fields must match
// the Go type goType. A copy of the struct would wait for every pending store.
// T in either stands for the element type.
func (a *assembler) function(name, goType, fields string) string {
	name = a.name() + name
	a.Function(name)
	a.Attributes(attr.NOSPLIT)
	a.SignatureExpr(fmt.Sprintf("func(t *struct{%s})", typeParameter.ReplaceAllString(fields, a.elem.name)))
	fmt.Fprintf(a.decls, "\n//go:noescape\nfunc %s(t *%s)\n", name, typeParameter.ReplaceAllString(goType, a.elem.name))
	return name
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
	bits := pick(a, uint64(math.Float32bits(float32(v))), math.Float64bits(v))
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
