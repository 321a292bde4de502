package cuda

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

const formulaEntry = "formula"

// The classes of registers. Their names differ from those that nvcc uses in the pasted blocks.
const (
	valueRegister     = "%value"
	offsetRegister    = "%offset"
	addressRegister   = "%address"
	wordRegister      = "%word"
	halfRegister      = "%half"
	predicateRegister = "%holds"
)

// printer writes the PTX of a formulaPlan.
type printer struct {
	formulaPlan
	library       termLibrary
	float, offset string // the types of values and of offsets
	lastUses      []int
	forHalf       []bool   // of each term: it reaches the outputs only through a half type
	bases         []string // of the operands

	code      strings.Builder
	registers map[string]int
	err       error
}

func printFormula(plan formulaPlan) (string, error) {
	return printKernel(plan, unsafe.Sizeof(formulaArgs{}), (*printer).body)
}

// printKernel gives a module of one kernel, whose argument begins with formulaArgs.
func printKernel(plan formulaPlan, argumentBytes uintptr, body func(*printer)) (string, error) {
	library, err := termLibraries[plan.computed()]()
	if err != nil {
		return "", err
	}
	p := printer{
		formulaPlan: plan, library: library, float: "f32", offset: "u32",
		lastUses: plan.LastUses(nil), forHalf: plan.termsForHalf(), registers: map[string]int{},
	}
	if plan.computed() == kernel.Float64 {
		p.float = "f64"
	}
	if plan.wide {
		p.offset = "u64"
	}
	body(&p)

	var entry strings.Builder
	fmt.Fprintf(&entry, ".visible .entry %s(.param .align 8 .b8 args[%d])\n.maxntid %d, 1, 1\n{\n", formulaEntry, argumentBytes, defaultThreads)
	for _, class := range [][2]string{
		{valueRegister, p.float}, {offsetRegister, p.offset}, {addressRegister, "u64"},
		{wordRegister, "b32"}, {halfRegister, "b16"}, {predicateRegister, "pred"},
	} {
		fmt.Fprintf(&entry, "\t.reg .%s %s<%d>;\n", class[1], class[0], p.registers[class[0]]+1)
	}
	entry.WriteString(p.code.String() + "}\n")
	target := "sm_70"
	if plan.newestType() == kernel.BFloat16 {
		target = "sm_80"
	}
	return ".version 8.0\n.target " + target + "\n.address_size 64\n" + library.withSupport(entry.String()), p.err
}

func (p formulaPlan) termsForHalf() []bool {
	forHalf := slices.Repeat([]bool{true}, len(p.Terms))
	for i, term := range p.Results {
		forHalf[term] = forHalf[term] && p.operands[p.firstOutput()+i].stored.IsHalf()
	}
	for i, t := range slices.Backward(p.Terms) {
		for _, arg := range t.Args[:t.Arity()] {
			forHalf[arg] = forHalf[arg] && (forHalf[i] || t.Kind == kernel.RoundTerm)
		}
	}
	return forHalf
}

func (p *printer) emit(format string, operands ...any) {
	fmt.Fprintf(&p.code, "\t"+format+";\n", operands...)
}

func (p *printer) register(class string) string {
	p.registers[class]++
	return fmt.Sprint(class, p.registers[class])
}

func (p *printer) newRegisters(class string, n int) []string {
	registers := make([]string, n)
	for i := range registers {
		registers[i] = p.register(class)
	}
	return registers
}

// compute emits an instruction whose destination is a new register, which it returns.
func (p *printer) compute(class, instruction string, sources ...any) string {
	result := p.register(class)
	p.emit("%s %s"+strings.Repeat(", %v", len(sources)), append([]any{instruction, result}, sources...)...)
	return result
}

func (p *printer) arithmetic(instruction string, sources ...any) string {
	return p.compute(offsetRegister, instruction+"."+p.offset, sources...)
}

func (p *printer) below(a, b string) string {
	return p.compute(predicateRegister, "setp.lt."+p.offset, a, b)
}

func (p *printer) special(name string) string {
	return p.compute(offsetRegister, "cvt."+p.offset+".u32", p.compute(wordRegister, "mov.u32", name))
}

func (p *printer) argument(offset uintptr) string {
	return p.compute(addressRegister, "ld.param.u64", fmt.Sprintf("[args+%d]", offset))
}

func (p *printer) count(offset uintptr) string {
	return p.compute(offsetRegister, "cvt."+p.offset+".u64", p.argument(offset))
}

func (p *printer) loadBases() {
	var args formulaArgs
	for i := range p.operands {
		p.bases = append(p.bases, p.compute(addressRegister, "cvta.to.global.u64", p.argument(unsafe.Offsetof(args.operands)+8*uintptr(i))))
	}
}

func (p *printer) body() {
	var args formulaArgs
	p.loadBases()
	groups, block, thread := p.count(unsafe.Offsetof(args.groups)), p.special("%ctaid.x"), p.special("%tid.x")
	if p.hasTail {
		p.emit("@!%s bra.uni $L__tail", p.below(p.arithmetic("add", block, 1), p.special("%nctaid.x")))
	}
	first := p.arithmetic("mad.lo", block, defaultThreads*p.unroll, thread)
	p.emit("@!%s ret", p.below(first, groups))
	p.evaluate(p.groupsFrom(first, fmt.Sprint(defaultThreads), groups))
	p.emit("ret")
	if p.hasTail {
		p.code.WriteString("$L__tail:\n")
		p.emit("@!%s ret", p.below(thread, p.count(unsafe.Offsetof(args.tail))))
		p.evaluate([]laneGroup{{first: p.arithmetic("mad.lo", groups, p.lanes, thread), lanes: 1}})
		p.emit("ret")
	}
}

// groupsFrom gives the groups that a thread takes at once, a step apart, of so many in all.
func (p *printer) groupsFrom(first, step, groups string) []laneGroup {
	own := []laneGroup{{first: p.arithmetic("mul.lo", first, p.lanes), lanes: p.lanes}}
	for i := 1; i < p.unroll; i++ {
		// In place of a group past the end, the first is read again, so that no branch parts the loads.
		next := p.arithmetic("mad.lo", step, i, first)
		exists := p.below(next, groups)
		next = p.arithmetic("selp", next, first, exists)
		own = append(own, laneGroup{first: p.arithmetic("mul.lo", next, p.lanes), lanes: p.lanes, guard: "@" + exists + " "})
	}
	return own
}

// laneGroup is some adjacent elements.
type laneGroup struct {
	first string
	lanes int
	guard string // of its stores
}

// evaluate emits every load before any store, since an output may be an input. It returns the values, by group, term and lane.
func (p *printer) evaluate(groups []laneGroup) [][][]string {
	values := make([][][]string, len(groups))
	for g, group := range groups {
		values[g] = make([][]string, len(p.Terms))
		for i, t := range p.Terms {
			if t.Kind == kernel.InputTerm && p.lastUses[i] > 0 {
				values[g][i] = p.load(t.Func, group)
			}
		}
	}
	for g, group := range groups {
		for i, t := range p.Terms {
			if t.Kind != kernel.InputTerm && p.lastUses[i] > 0 {
				values[g][i] = p.term(i, values[g], group.lanes)
			}
		}
	}
	for g, group := range groups {
		for i, term := range p.Results {
			p.store(p.firstOutput()+i, group, values[g][term])
		}
	}
	return values
}

// rounded is a value as it would be read back from memory of some type.
func (p *printer) rounded(stored kernel.Type, value string) string {
	switch stored {
	case kernel.BFloat16: // a pair whose lower half is 0 is the rounded float32
		return p.compute(valueRegister, "mov.b32", p.narrowPair(stored, p.literal(0), value))
	case kernel.Float16:
		return p.widen(stored, p.narrow(stored, value))
	default:
		return value
	}
}

// term computes a term in each lane, or once where the lanes have the same arguments.
func (p *printer) term(index int, values [][]string, lanes int) []string {
	t := p.Terms[index]
	results, known := make([]string, lanes), map[[3]string]string{}
	for lane := range results {
		var args [3]string
		for i, arg := range t.Args[:t.Arity()] {
			args[i] = values[arg][lane]
		}
		if known[args] == "" {
			known[args] = p.termOf(index, args)
		}
		results[lane] = known[args]
	}
	return results
}

func (p *printer) termOf(index int, args [3]string) string {
	t := p.Terms[index]
	switch t.Kind {
	case kernel.ConstantTerm:
		return p.compute(valueRegister, "mov."+p.float, p.literal(t.Value))
	case kernel.SelectTerm:
		holds := p.compute(predicateRegister, "setp.neu."+p.float, args[0], p.literal(0))
		return p.compute(valueRegister, "selp."+p.float, args[1], args[2], holds)
	case kernel.RoundTerm:
		return p.rounded(kernel.Type(t.Func), args[0])
	}
	template := map[kernel.TermKind]string{kernel.UnaryTerm: "unaryTerm", kernel.BinaryTerm: "binaryTerm", kernel.ActivationTerm: "activationTerm"}[t.Kind]
	if t.Kind == kernel.ActivationTerm && p.forHalf[index] {
		template = "halfActivationTerm"
	}
	result := p.register(valueRegister)
	block, err := p.library.paste(template, t.Func, result, args)
	p.code.WriteString(block + "\n")
	p.err = cmp.Or(p.err, err)
	return result
}

func (p *printer) literal(v float64) string {
	if p.computed() == kernel.Float64 {
		return fmt.Sprintf("0d%016X", math.Float64bits(v))
	}
	return fmt.Sprintf("0f%08X", math.Float32bits(float32(v)))
}
