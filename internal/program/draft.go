package program

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// draft lets a pass edit kernel calls, and make instructions of them. Its
// buffers have no memory: as in a symbolic call, each address stands for a value.
type draft struct{ values []*Value }

func (d *draft) buffer(v *Value) kernel.Buffer {
	if v == nil {
		return kernel.Buffer{}
	}
	if !slices.Contains(d.values, v) {
		d.values = append(d.values, v)
	}
	return kernel.Buffer{Type: v.Type, Len: v.Len(), Device: uint64(slices.Index(d.values, v)+1) << operandShift}
}

func (d *draft) buffers(values []*Value) (list []kernel.Buffer) {
	for _, v := range values {
		list = append(list, d.buffer(v))
	}
	return list
}

// locate finds the value that b is a part of, if any, and where in it that begins.
func (d *draft) locate(b kernel.Buffer) (v *Value, offset int) {
	return Instruction{Reads: d.values}.locate(b)
}

// whole is the value that b is all of, if any.
func (d *draft) whole(b kernel.Buffer) *Value {
	if v, _ := d.locate(b); v != nil && v.Len() == b.Len {
		return v
	}
	return nil
}

// callOf is in's call, or nil if a draft cannot edit that.
func (d *draft) callOf(in Instruction) kernel.Call {
	if _, isMap := in.Op.(Map); isMap || in.Ordered || in.Op == nil {
		return nil
	}
	located := true
	call := replaceBuffers(in.symbolicCall(), func(b kernel.Buffer, _ bool) kernel.Buffer {
		v, offset := in.locate(b)
		if v == nil {
			located = false
			return b
		}
		return d.buffer(v).Slice(offset, b.Len)
	})
	if !located {
		return nil
	}
	return call
}

// instruction makes call the work of the instructions that it replaces, under the name of the first, which it prints before a remark.
func (d *draft) instruction(call kernel.Call, remark string, replaced ...Instruction) Instruction {
	var in Instruction
	replaceBuffers(call, func(b kernel.Buffer, written bool) kernel.Buffer {
		v, _ := d.locate(b)
		if written {
			in.Writes = append(in.Writes, v)
		} else {
			in.Reads = append(in.Reads, v)
		}
		return b
	})
	in.Reads, in.Writes = distinct(in.Reads), distinct(in.Writes)
	operands := draft{slices.Concat(in.Reads, in.Writes)}
	op := draftedOp{name: NameOf(replaced[0].Op), label: replaced[0].Op.String() + remark}
	op.call = replaceBuffers(call, func(b kernel.Buffer, _ bool) kernel.Buffer {
		v, offset := d.locate(b)
		return operands.buffer(v).Slice(offset, b.Len)
	})
	in.Op = op
	for _, old := range replaced {
		in.Nodes = append(in.Nodes, old.Nodes...)
	}
	return in
}

// NameOf is what errors call an op.
func NameOf(op Op) string {
	if named, ok := op.(interface{ Name() string }); ok {
		return named.Name()
	}
	return op.String()
}

// draftedOp is an op that is given by its symbolic call.
type draftedOp struct {
	name, label string
	call        kernel.Call
}

func (o draftedOp) Name() string   { return o.name }
func (o draftedOp) String() string { return o.label }

// Call implements Op.
func (o draftedOp) Call(reads, writes []kernel.Buffer) kernel.Call {
	operands := slices.Concat(reads, writes)
	return replaceBuffers(o.call, func(b kernel.Buffer, _ bool) kernel.Buffer {
		offset := int(b.Device%(1<<operandShift)) / b.Type.Size()
		return operands[b.Device>>operandShift-1].Slice(offset, b.Len)
	})
}

// replaceBuffers returns call with each buffer that is present replaced, or nil for a kind of call that it does not know.
func replaceBuffers(call kernel.Call, replace func(b kernel.Buffer, written bool) kernel.Buffer) kernel.Call {
	each := func(written bool, buffers ...*kernel.Buffer) {
		for _, b := range buffers {
			if b.Present() {
				*b = replace(*b, written)
			}
		}
	}
	inMap := func(m kernel.Map, firstIsWritten bool) kernel.Map {
		m.In, m.Out = slices.Clone(m.In), slices.Clone(m.Out)
		for i := range m.In {
			each(i == 0 && firstIsWritten, &m.In[i])
		}
		for i := range m.Out {
			each(true, &m.Out[i])
		}
		return m
	}
	inSum := func(c kernel.ProductSum) kernel.ProductSum {
		c.Terms = slices.Clone(c.Terms)
		for i := range c.Terms {
			each(false, &c.Terms[i].A, &c.Terms[i].B)
		}
		each(false, &c.Bias)
		each(true, &c.C)
		return c
	}
	switch c := call.(type) {
	case kernel.Sequence:
		c = slices.Clone(c)
		for i := range c {
			if c[i] = replaceBuffers(c[i], replace); c[i] == nil {
				return nil
			}
		}
		return c
	case kernel.Copy:
		each(false, &c.Src)
		each(true, &c.Dst)
		return c
	case kernel.StridedCopy:
		each(false, &c.Src)
		each(true, &c.Dst)
		return c
	case kernel.GatherGrad:
		each(false, &c.IDs, &c.DY)
		each(true, &c.DTable)
		return c
	case kernel.Rotate:
		each(false, &c.X, &c.Cosines, &c.Sines)
		each(true, &c.Y)
		return c
	case kernel.RotateHeads:
		c.Rotate = replaceBuffers(c.Rotate, replace).(kernel.Rotate)
		return c
	case kernel.ProductSum:
		return inSum(c)
	case kernel.GatedProducts:
		c.Gate, c.Up = inSum(c.Gate), inSum(c.Up)
		each(true, &c.Y)
		return c
	case kernel.GatedProductsGrad:
		c.Upstream = inSum(c.Upstream)
		each(false, &c.Gate, &c.Up)
		each(true, &c.DGate, &c.DUp)
		return c
	case kernel.ThinProducts:
		each(false, &c.X)
		c.Products = slices.Clone(c.Products)
		for i := range c.Products {
			each(false, &c.Products[i].Factor)
			each(true, &c.Products[i].Out)
		}
		return c
	case kernel.MatMul:
		if c.Accumulate {
			return nil
		}
		each(false, &c.A, &c.B, &c.Bias)
		each(true, &c.C)
		if c.Epilogue != nil {
			c.Epilogue = new(inMap(*c.Epilogue, true))
		}
		return c
	case kernel.Map:
		return inMap(c, false)
	case kernel.Reduce:
		each(false, &c.X)
		each(true, &c.Y)
		return c
	case kernel.Attention:
		each(false, &c.Q, &c.K, &c.V, &c.Dropout.Seed)
		each(false, c.Masks.Buffers()...)
		each(true, &c.Saved, &c.Out, &c.LSE)
		return c
	case kernel.AttentionGrad:
		each(false, &c.Q, &c.K, &c.V, &c.Dropout.Seed)
		each(false, c.Masks.Buffers()...)
		each(false, &c.Saved, &c.Out, &c.DOut, &c.LSE, &c.DLSE)
		each(true, &c.DQ, &c.DK, &c.DV, &c.DBias, &c.DSinks)
		return c
	default:
		return nil
	}
}
