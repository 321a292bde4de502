package main

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
)

// arm emits the functions of one NEON target. avo has no arm64, and Go's assembler lacks most
// floating-point vector instructions, so those are encoded here. Nothing prefetches, since
// there has been no hardware to tune that on.
type arm struct {
	target
	out       bytes.Buffer
	constants []uint64
	labels    int

	// Of the current function:
	offsets map[string]int
	code    []statement
	scalars int
	vectors int
	table   scalar
}

// scalar is a general register. R0 holds the argument, and spare an address on its way to a load or store.
type scalar string

const spare scalar = "R1"

// vector is a virtual register. It is live from its first mention to its last, so
// one that a loop carries round must be mentioned after the loop.
type vector int

// statement gets its text once its vectors have registers.
type statement struct {
	vectors []vector
	copies  bool // vectors[1] to vectors[0]
	text    func(registers []int) string
}

// opcode is an instruction with its registers zero. In its syntax, T is the arrangement of the elements.
type opcode struct {
	bits   uint32
	syntax string
}

func arithmetic(name string, bits uint32) opcode { return opcode{bits, name + " v%d.T, v%d.T, v%d.T"} }
func bitwise(name string, bits uint32) opcode {
	return opcode{bits, name + " v%d.16b, v%d.16b, v%d.16b"}
}

var (
	fadd, fsub     = arithmetic("fadd", 0x4e20d400), arithmetic("fsub", 0x4ea0d400)
	fmul, fdiv     = arithmetic("fmul", 0x6e20dc00), arithmetic("fdiv", 0x6e20fc00)
	fmax, fmin     = arithmetic("fmax", 0x4e20f400), arithmetic("fmin", 0x4ea0f400)
	fmla, fmls     = arithmetic("fmla", 0x4e20cc00), arithmetic("fmls", 0x4ea0cc00)
	fcmeq, fcmgt   = arithmetic("fcmeq", 0x4e20e400), arithmetic("fcmgt", 0x6ea0e400)
	faddp          = arithmetic("faddp", 0x6e20d400)
	fmaxp, fminp   = arithmetic("fmaxp", 0x6e20f400), arithmetic("fminp", 0x6ea0f400)
	trn1, trn2     = arithmetic("trn1", 0x4e802800), arithmetic("trn2", 0x4e806800)
	integerAdd     = arithmetic("add", 0x4ea08400)
	vand, vorr     = bitwise("and", 0x4e201c00), bitwise("orr", 0x4ea01c00)
	veor, bic, bsl = bitwise("eor", 0x6e201c00), bitwise("bic", 0x4e601c00), bitwise("bsl", 0x6e601c00)

	fsqrt       = opcode{0x6ea1f800, "fsqrt v%d.T, v%d.T"}
	fmlaByLane  = opcode{0x4f801000, "fmla v%d.T, v%d.T, v%d.E[0]"}
	zeroAll     = opcode{0x6f00e400, "movi v%d.2d, #0x0"}
	fromHalf    = opcode{0x0e217800, "fcvtl v%d.4s, v%d.4h"}
	toHalf      = opcode{0x0e216800, "fcvtn v%d.4h, v%d.4s"}
	widenLow    = opcode{0x0e617800, "fcvtl v%d.2d, v%d.2s"}
	widenHigh   = opcode{0x4e617800, "fcvtl2 v%d.2d, v%d.4s"}
	narrowLow   = opcode{0x0e616800, "fcvtn v%d.2s, v%d.2d"}
	narrowHigh  = opcode{0x4e616800, "fcvtn2 v%d.4s, v%d.2d"}
	toHighBits  = opcode{0x2e613800, "shll v%d.4s, v%d.4h, #16"}
	highBits    = opcode{0x0f108400, "shrn v%d.4h, v%d.4s, #16"}
	shiftDown16 = opcode{0x6f300400, "ushr v%d.4s, v%d.4s, #16"}
	extendBytes = opcode{0x2f08a400, "uxtl v%d.8h, v%d.8b"}
	extendWords = opcode{0x2f10a400, "uxtl v%d.4s, v%d.4h"}
	ucvtf       = opcode{0x6e21d800, "ucvtf v%d.4s, v%d.4s"}

	// By the bytes of an element:
	shiftToExponent = map[int]opcode{4: {0x4f375400, "shl v%d.4s, v%d.4s, #23"}, 8: {0x4f745400, "shl v%d.2d, v%d.2d, #52"}}
	insertFirst     = map[int]opcode{4: {0x6e040400, "mov v%d.s[0], v%d.s[0]"}, 8: {0x6e080400, "mov v%d.d[0], v%d.d[0]"}}
)

// on fixes the size of the elements, unless that has been done.
func (o opcode) on(bytes int) opcode {
	if !strings.Contains(o.syntax, ".T") {
		return o
	}
	if bytes == 4 {
		return opcode{o.bits, strings.NewReplacer(".T", ".4s", ".E", ".s").Replace(o.syntax)}
	}
	return opcode{o.bits | 1<<22, strings.NewReplacer(".T", ".2d", ".E", ".d").Replace(o.syntax)}
}

func (a *arm) vector() vector {
	a.vectors++
	return vector(a.vectors)
}

// into emits an instruction whose destination is the first vector.
func (a *arm) into(o opcode, operands ...vector) vector {
	o = o.on(a.elem.bytes)
	a.code = append(a.code, statement{vectors: operands, text: func(registers []int) string {
		bits, numbers := o.bits, make([]any, len(registers))
		for i, r := range registers {
			bits, numbers[i] = bits|uint32(r)<<[]int{0, 5, 16}[i], r
		}
		return fmt.Sprintf("\tWORD $%#08x // %s", bits, fmt.Sprintf(o.syntax, numbers...))
	}})
	return operands[0]
}

func (a *arm) op(o opcode, sources ...vector) vector {
	return a.into(o, append([]vector{a.vector()}, sources...)...)
}

// copyOf costs nothing if v is not used again.
func (a *arm) copyOf(v vector) vector {
	c := a.vector()
	a.code = append(a.code, statement{vectors: []vector{c, v}, copies: true, text: func(r []int) string {
		return fmt.Sprintf("\tVMOV V%d.B16, V%d.B16", r[1], r[0])
	}})
	return c
}

func (a *arm) emit(format string, operands ...any) {
	text := fmt.Sprintf(format, operands...)
	if !strings.HasSuffix(text, ":") {
		text = "\t" + text
	}
	a.code = append(a.code, statement{text: func([]int) string { return text }})
}

// withVector emits an instruction in Go's syntax, in which @ is the number of v.
func (a *arm) withVector(v vector, format string, operands ...any) vector {
	text := "\t" + fmt.Sprintf(format, operands...)
	a.code = append(a.code, statement{vectors: []vector{v}, text: func(r []int) string { return strings.Replace(text, "@", fmt.Sprint(r[0]), 1) }})
	return v
}

var moveOf = map[int]string{4: "FMOVS", 8: "FMOVD", 16: "FMOVQ"}

// load clears the rest of the vector.
func (a *arm) load(bytes int, base scalar, offset int) vector {
	return a.withVector(a.vector(), "%s %d(%s), F@", moveOf[bytes], offset, base)
}

func (a *arm) store(bytes int, v vector, base scalar, offset int) {
	a.withVector(v, "%s F@, %d(%s)", moveOf[bytes], offset, base)
}

func (a *arm) broadcast(base scalar) vector {
	return a.withVector(a.vector(), "VLD1R (%s), [V@.%s]", base, map[int]string{4: "S4", 8: "D2"}[a.elem.bytes])
}

// pattern has these bits in every element.
func (a *arm) pattern(bits uint64) vector {
	if bits == 0 {
		return a.op(zeroAll)
	}
	if a.elem.bytes == 4 {
		bits |= bits << 32
	}
	if !slices.Contains(a.constants, bits) {
		a.constants = append(a.constants, bits)
	}
	return a.load(a.isa.bytes, a.table, slices.Index(a.constants, bits)*a.isa.bytes)
}

func (a *arm) scalar() scalar {
	const first, platform, last = 2, 18, 25
	a.scalars++
	if first+a.scalars-1 == platform {
		a.scalars++
	}
	if first+a.scalars-1 > last {
		panic("out of general registers")
	}
	return scalar(fmt.Sprint("R", first+a.scalars-1))
}

// field loads an integer, or the address in a slice.
func (a *arm) field(name string) scalar {
	r := a.scalar()
	a.emit("MOVD %d(R0), %s", a.offsets[name], r)
	return r
}

func (a *arm) scalarCopy(of scalar) scalar {
	r := a.scalar()
	a.emit("MOVD %s, %s", of, r)
	return r
}

// offsetBy sets to to base plus so many elements of some bytes each.
func (a *arm) offsetBy(to, base, count scalar, bytes int) scalar {
	a.emit("ADD %s<<%d, %s, %s", count, map[int]int{2: 1, 4: 2, 8: 3, 16: 4, 32: 5}[bytes], base, to)
	return to
}

func (a *arm) advance(r scalar, bytes int) { a.emit("ADD $%d, %s", bytes, r) }

func (a *arm) label() string {
	a.labels++
	return fmt.Sprint("l", a.labels)
}

// while runs body, and takes step from count, as long as that leaves no less than 0.
func (a *arm) while(count scalar, step int, body func()) {
	top, done := a.label(), a.label()
	a.emit("CMP $%d, %s", step, count)
	a.emit("BLT %s", done)
	a.emit("%s:", top)
	body()
	a.emit("SUB $%d, %s", step, count)
	a.emit("CMP $%d, %s", step, count)
	a.emit("BGE %s", top)
	a.emit("%s:", done)
}

func (a *arm) function(name, fields string) {
	fmt.Fprintf(&a.out, "\nTEXT ·%s(SB), NOSPLIT, $0-8\n", name)
	a.offsets, a.code, a.scalars = map[string]int{}, nil, 0
	at := 0
	for group := range strings.SplitSeq(fields, "; ") {
		words, size := strings.Fields(strings.ReplaceAll(group, ",", "")), 8
		if strings.Contains(group, "[]") {
			size = 24
		}
		for _, field := range words[:len(words)-1] {
			a.offsets[field], at = at, at+size
		}
	}
	a.table = a.scalar()
	a.emit("MOVD t+0(FP), R0")
	a.emit("MOVD $constants<>(SB), %s", a.table)
}

// finish gives each vector the lowest register that is free.
func (a *arm) finish() {
	a.emit("RET")
	last, assigned := map[vector]int{}, map[vector]int{}
	for i, s := range a.code {
		for _, v := range s.vectors {
			last[v] = i
		}
	}
	var busyUntil [32]int
	for i, s := range a.code {
		registers := make([]int, len(s.vectors))
		for j, v := range s.vectors {
			if _, known := assigned[v]; !known {
				assigned[v] = slices.IndexFunc(busyUntil[:], func(until int) bool { return until <= i })
				if s.copies && last[s.vectors[1]] == i {
					assigned[v] = assigned[s.vectors[1]]
				}
				busyUntil[assigned[v]] = last[v]
			}
			registers[j] = assigned[v]
		}
		if !s.copies || registers[0] != registers[1] {
			fmt.Fprintln(&a.out, s.text(registers))
		}
	}
}

func (a *arm) text() ([]byte, error) {
	text := []byte(header + "#include \"textflag.h\"\n\n")
	for i := range 2 * len(a.constants) {
		text = fmt.Appendf(text, "DATA constants<>+%d(SB)/8, $%#016x\n", 8*i, a.constants[i/2])
	}
	return fmt.Appendf(text, "GLOBL constants<>(SB), RODATA|NOPTR, $%d\n%s", len(a.constants)*a.isa.bytes, &a.out), nil
}
