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
	// With t = 1/(1 + x/4), Φ(−x) is t·exp(−x²/2) times this polynomial in t − ½.
	normalTail []float64
}

var (
	avx2   = isa{"avx2", 32, 2, 256}
	avx512 = isa{"avx512", 64, 4, 512}

	single = element{
		name: "float32", bytes: 4, mantissa: 23, bias: 127,
		// Minimax fits: 2^f within 1.1e-7, and 2^f − 1 within 2.2e-8, both relative.
		exp2:   []float64{0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273},
		exp2m1: []float64{0.693147182, 0.240226492, 0.0555035733, 0.00961823761, 0.00133907353, 0.000154035122},
		// Interpolated at Chebyshev points up to x = 14; within 1.3e-8, relative.
		normalTail: []float64{
			0.188821285, 0.303948309, 0.387136684, 0.37304537,
			0.241626755, 0.0602340056, -0.0564189392, -0.0503141721,
			0.0128807507, 0.0153836033,
		},
	}
	double = element{
		name: "float64", bytes: 8, mantissa: 52, bias: 1023,
		// The first term that 13 leave out is 4e-18.
		exp2: taylor(13), exp2m1: taylor(13),
		// Up to x = 39; within 3e-16.
		normalTail: []float64{
			0.18882128260393788, 0.30394832098594587, 0.38713740074221886, 0.37304371591938834,
			0.24158629956279787, 0.060321511724744474, -0.055675077795880532, -0.052186190140491508,
			0.008534032257219144, 0.029580136744880154, -0.00048841383210530755, -0.017993820752773618,
			0.0007321657302237285, 0.012121892314651108, -0.0025605410981800673, -0.008354241346056333,
			0.0043201738467586251, 0.0050548967134891459, -0.0050056934545755017, -0.0019108453871827633,
			0.0036500993457525125, -3.8113354601078826e-05, -0.001012235021344153,
		},
	}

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
