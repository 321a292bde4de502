package program

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// An op's call is looked at on buffers that have addresses, but no memory: the i-th operand lies at (i + 1) << operandShift.
const operandShift = 48

func (in Instruction) symbolicCall() kernel.Call {
	var buffers []kernel.Buffer
	for i, v := range slices.Concat(in.Reads, in.Writes) {
		buffers = append(buffers, kernel.Buffer{Type: v.Type, Len: v.Len(), Device: uint64(i+1) << operandShift})
	}
	reads := len(in.Reads)
	return in.Op.Call(buffers[:reads:reads], buffers[reads:])
}

// locate finds the operand that a buffer of the symbolic call is a part of, and where in it that begins.
func (in Instruction) locate(b kernel.Buffer) (v *Value, offset int) {
	operands := slices.Concat(in.Reads, in.Writes)
	i := int(b.Device>>operandShift) - 1
	if i < 0 || i >= len(operands) || operands[i].Type != b.Type {
		return nil, 0
	}
	return operands[i], int(b.Device%(1<<operandShift)) / b.Type.Size()
}

// Inspect looks at the call of in's op, for the passes' sake. Elementwise work becomes a Map, and
// work that holds a procedure, of which nothing can be known, becomes ordered.
func Inspect(in Instruction) Instruction {
	call := in.symbolicCall()
	in.Ordered = in.Ordered || hasProcedure(call)
	c, ok := asMap(call)
	if !ok || in.Ordered || len(c.Out) != len(in.Writes) {
		return in
	}
	m, mapped := Map{Formula: c.Formula}, Instruction{Nodes: in.Nodes}
	for i, b := range c.In {
		v, offset := in.locate(b)
		if !slices.Contains(in.Reads, v) {
			return in
		}
		mapped.Reads = append(mapped.Reads, v)
		m.Views = append(m.Views, newView(offset, c.Layouts[i].Shape, c.Layouts[i].Strides))
	}
	for _, b := range c.Out {
		v, _ := in.locate(b)
		if !slices.Contains(in.Writes, v) || v.Len() != b.Len {
			return in
		}
		mapped.Writes = append(mapped.Writes, v)
	}
	mapped.Op = m
	return mapped
}

func asMap(call kernel.Call) (kernel.Map, bool) {
	moving := func(src, dst kernel.Buffer, layout kernel.Layout) kernel.Map {
		return kernel.Map{Formula: kernel.Identity, Layouts: []kernel.Layout{layout}, In: []kernel.Buffer{src}, Out: []kernel.Buffer{dst}}
	}
	switch c := call.(type) {
	case kernel.Map:
		return c, true
	case kernel.Copy:
		return moving(c.Src, c.Dst, kernel.Layout{}), true
	case kernel.Cast:
		return moving(c.Src, c.Dst, kernel.Layout{}), true
	case kernel.StridedCopy:
		fillsDst := newView(0, c.Shape, c.DstStrides).plain() && kernel.Product(c.Shape) == c.Dst.Len
		return moving(c.Src, c.Dst, kernel.Layout{Shape: c.Shape, Strides: c.SrcStrides}), fillsDst
	default:
		return kernel.Map{}, false
	}
}

func hasProcedure(call kernel.Call) bool {
	switch c := call.(type) {
	case kernel.Sequence:
		return slices.ContainsFunc(c, hasProcedure)
	case kernel.Procedure:
		return true
	default:
		return false
	}
}

// Traffic is the bytes of in's operands, which it moves if it passes over each once.
func (in Instruction) Traffic() int {
	read := bytesOf(distinct(in.Reads))
	if m, ok := in.Op.(Map); ok {
		read = 0
		for i := range m.Views {
			read += min(in.Reads[i].Len(), in.Writes[0].Len()) * in.Reads[i].Type.Size()
		}
	}
	return read + bytesOf(in.Writes)
}

// Flops counts the arithmetic of in's matrix products, and gives the type of their factors.
func (in Instruction) Flops() (float64, kernel.Type) { return kernel.Flops(in.symbolicCall()) }
