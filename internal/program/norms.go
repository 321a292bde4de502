package program

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// FuseAddsIntoNorms has a norm of a sum compute the sum too, which saves reading it back.
//
// Like FuseAddsIntoNormGradients it runs after Fuse, and takes only a Map that is one add and
// nothing else: to take the add out of a longer chain would save no pass over memory.
func FuseAddsIntoNorms(p Program) Program { return eachNorm(p, fuser.takeAddends) }

// FuseAddsIntoNormGradients has a norm's backward pass add the residual's gradient to dx before it stores that.
func FuseAddsIntoNormGradients(p Program) Program { return eachNorm(p, fuser.takeResidual) }

// FuseSumsIntoNormGradients has a norm's backward pass sum the rows of dx, which is the gradient of the
// bias before it. The terms are added in another order than by a sum of its own, so the last bits may differ.
func FuseSumsIntoNormGradients(p Program) Program { return eachNorm(p, fuser.takeRowSum) }

func eachNorm(p Program, change func(f fuser, i int, n normWork)) Program {
	f := fuser{editor{slices.Clone(p), usesOf(p)}}
	for i := range p {
		if f.Program[i].Op == nil {
			continue
		}
		if n, ok := asNorm(f.Program[i]); ok {
			change(f, i, n)
		}
	}
	return f.finished()
}

func (f fuser) takeAddends(i int, n normWork) {
	at, written := f.writer[n.values[normX]]
	if n.backward || n.values[normSum] != nil || !written || !f.Program[at].isAddition() {
		return
	}
	first, second := f.Program[at].Reads[0], f.Program[at].Reads[1]
	if !f.onlyFor(first, at) { // the sum may take the first one's memory
		first, second = second, first
	}
	n.values[normFirstAddend], n.values[normSecondAddend] = first, second
	n.values[normSum], n.values[normX] = n.values[normX], nil
	n.label = "add+" + n.label
	f.replacePair(at, i, n.instruction())
}

func (f fuser) takeResidual(i int, n normWork) {
	dx := n.values[normDX]
	at := f.lastRead(dx)
	if at < 0 || !f.onlyFor(dx, at) || !f.Program[at].isAddition() || n.values[normResidual] != nil || n.values[normDXSum] != nil {
		return
	}
	add := f.Program[at]
	n.values[normResidual], n.values[normDX] = add.Reads[1-slices.Index(add.Reads, dx)], add.Writes[0]
	n.label += "+add"
	f.replacePair(i, at, n.instruction())
}

func (f fuser) takeRowSum(i int, n normWork) {
	readers := f.readers[n.values[normDX]]
	found := slices.IndexFunc(readers, func(at int) bool {
		width, ok := f.Program[at].rowSumOf(n.values[normDX])
		return ok && width == n.Width
	})
	if found < 0 || n.values[normDXSum] != nil {
		return
	}
	n.values[normDXSum] = f.Program[readers[found]].Writes[0]
	n.label += "+sum"
	f.replacePair(i, readers[found], n.instruction())
}

// replacePair puts one instruction in the place of the first of two, or else of the second, if it can run at either.
func (f fuser) replacePair(first, second int, joined Instruction) {
	at := first
	if !f.canHoist(first, second) {
		at = second
	}
	neededSooner := func(v *Value) bool {
		return slices.Contains(joined.Reads, v) || len(f.readers[v]) > 0 && f.readers[v][0] < at
	}
	if slices.ContainsFunc(f.Program[first].Writes, neededSooner) {
		return
	}
	joined.Nodes = slices.Concat(f.Program[first].Nodes, f.Program[second].Nodes)
	f.set(first, Instruction{})
	f.set(second, Instruction{})
	f.set(at, joined)
}

// soleCall is in's call, out of any sequence that holds nothing else. It is nil for what must stay as it is.
func (in Instruction) soleCall() kernel.Call {
	if in.Ordered {
		return nil
	}
	call := in.symbolicCall()
	if sequence, ok := call.(kernel.Sequence); ok && len(sequence) == 1 {
		return sequence[0]
	}
	return call
}

// whole is the operand that a buffer of the symbolic call is the whole of, or nil.
func (in Instruction) whole(b kernel.Buffer) *Value {
	v, _ := in.locate(b)
	if v == nil || v.Len() != b.Len {
		return nil
	}
	return v
}

// rowSumOf gives the length of x's rows, if in only adds them up.
func (in Instruction) rowSumOf(x *Value) (width int, ok bool) {
	c, ok := in.soleCall().(kernel.Reduce)
	ofWholes := len(in.Reads) == 1 && in.whole(c.X) == x && len(in.Writes) == 1 && in.whole(c.Y) == in.Writes[0]
	return c.Inner, ok && ofWholes && !c.Max && c.Outer == 1
}

// normOperand is a buffer of kernel.Norm or kernel.NormGrad.
type normOperand int

// What is read comes first, and what may take a read's memory comes last.
const (
	normX normOperand = iota
	normFirstAddend
	normSecondAddend
	normGain
	normBias
	normDY
	normResidual
	normY
	normDGain
	normDBias
	normDXSum
	normDX
	normSum // X, where it is written
	normOperands
)

func (o normOperand) isWritten() bool { return o >= normY }

func (o normOperand) of(c *kernel.NormGrad) *kernel.Buffer {
	return [normOperands]*kernel.Buffer{
		normX: &c.X, normFirstAddend: &c.Addends[0], normSecondAddend: &c.Addends[1], normGain: &c.Gain, normBias: &c.Bias,
		normDY: &c.DY, normResidual: &c.Residual,
		normY: &c.Y, normDGain: &c.DGain, normDBias: &c.DBias, normDXSum: &c.DXSum, normDX: &c.DX, normSum: &c.X,
	}[o]
}

// normOp is the op of a norm, or of its backward pass, that has taken in other work.
type normOp struct {
	kernel.Norm // without buffers
	backward    bool
	label       string
	operands    []normOperand // of the reads, and then the writes
}

func (n normOp) String() string { return n.label }

// Call implements Op.
func (n normOp) Call(reads, writes []kernel.Buffer) kernel.Call {
	c := kernel.NormGrad{Norm: n.Norm}
	for i, b := range slices.Concat(reads, writes) {
		*n.operands[i].of(&c) = b
	}
	if n.backward {
		return c
	}
	return c.Norm
}

// normWork is a norm's instruction, with its values by what they are for.
type normWork struct {
	normOp
	values [normOperands]*Value
}

// asNorm sees whether in is one norm, or one backward pass, of whole values.
func asNorm(in Instruction) (n normWork, ok bool) {
	var c kernel.NormGrad
	operands := []normOperand{normX, normGain, normBias, normY}
	switch call := in.soleCall().(type) {
	case kernel.Norm:
		c.Norm = call
		if call.Addends[0].Present() {
			operands = append(operands[1:], normFirstAddend, normSecondAddend, normSum)
		}
	case kernel.NormGrad:
		c, n.backward = call, true
		operands = []normOperand{normX, normGain, normDY, normResidual, normDGain, normDBias, normDXSum, normDX}
	default:
		return n, false
	}
	n.Norm, n.label = kernel.Norm{Width: c.Width, Centred: c.Centred, Epsilon: c.Epsilon}, fmt.Sprint(in.Op)
	for _, o := range operands {
		b := *o.of(&c)
		n.values[o] = in.whole(b)
		if b.Present() && n.values[o] == nil {
			return n, false
		}
	}
	unaccounted := func(v *Value) bool { return !slices.Contains(n.values[:], v) }
	return n, !slices.ContainsFunc(in.Writes, unaccounted)
}

func (n normWork) instruction() (in Instruction) {
	for o := range normOperands {
		switch v := n.values[o]; {
		case v == nil:
			continue
		case o.isWritten():
			in.Writes = append(in.Writes, v)
		default:
			in.Reads = append(in.Reads, v)
		}
		n.operands = append(n.operands, o)
	}
	in.Op, in.Over = n.normOp, n.values[normFirstAddend]
	if n.backward {
		in.Over = n.values[normResidual]
	}
	return in
}
