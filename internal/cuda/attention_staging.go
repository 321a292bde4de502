package cuda

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// attentionStaging is a call in a form that the kernels take, and the copies to and from the scratch memory that this needs.
type attentionStaging struct {
	call          kernel.AttentionGrad
	before, after kernel.Sequence
	dSinks        kernel.Buffer // in the type that q is computed in
	memory        *kernel.Scratch
}

func newAttentionStaging(c kernel.AttentionGrad, memory *kernel.Scratch, onTensorCores bool) attentionStaging {
	s := attentionStaging{call: c, memory: memory}
	if c.Out.Type != c.Q.Type {
		s.narrowResults()
	}
	if onTensorCores && !inWholeVectors(&s.call) {
		s.pad()
	}
	if c.DSinks.Present() {
		s.dSinks = s.widened(c.DSinks)
	}
	return s
}

// widened stands in for a result, in the type that q is computed in.
func (s *attentionStaging) widened(result kernel.Buffer) kernel.Buffer {
	wide := s.memory.Take(s.call.Saved.Type, result.Len)
	s.after = append(s.after, kernel.Cast{Src: wide, Dst: result})
	return wide
}

// narrowResults gives Out and its gradient the type of q. They are wider, and packed, beside a log-sum-exp.
func (s *attentionStaging) narrowResults() {
	c := &s.call
	out := s.memory.Take(c.Q.Type, c.Out.Len)
	if c.DOut.Present() {
		dOut := s.memory.Take(c.Q.Type, c.DOut.Len)
		s.before = append(s.before, kernel.Cast{Src: c.Out, Dst: out}, kernel.Cast{Src: c.DOut, Dst: dOut})
		c.DOut = dOut
	} else {
		s.after = append(s.after, kernel.Cast{Src: out, Dst: c.Out})
	}
	c.Out = out
}

// inWholeVectors reports whether every row of c's tensors is made of aligned vectors, as the tensor cores' kernels need.
func inWholeVectors(c *kernel.AttentionGrad) bool {
	return !slices.ContainsFunc(c.Operands(), func(o kernel.HeadOperand) bool {
		return (o.Dim|o.Batch|o.Head|o.Position)%flashDimStep != 0 || o.Device%vectorBytes != 0
	})
}

// pad puts packed copies, whose rows are whole vectors, in place of the tensors.
func (s *attentionStaging) pad() {
	c := &s.call
	padded := func(dim int) int { return kernel.RoundUp(dim, flashDimStep) }
	for _, o := range c.Operands() {
		shape, given := []int{o.Batches, o.Heads, o.Length, padded(o.Dim)}, o.Layout()
		copied, wide := s.memory.Take(o.Type, kernel.Product(shape)), kernel.PackedStrides(shape)
		if o.Written {
			s.after = slices.Insert(s.after, 0, kernel.Call(kernel.StridedCopy{Shape: given.Shape, SrcStrides: wide, DstStrides: given.Strides, Src: copied, Dst: o.Buffer}))
		} else {
			s.before = append(s.before, kernel.Fill{Dst: copied},
				kernel.StridedCopy{Shape: given.Shape, SrcStrides: given.Strides, DstStrides: wide, Src: o.Buffer, Dst: copied})
		}
		o.Replace(copied, kernel.HeadStrides{})
	}
	c.Dim, c.ValueDim = padded(c.Dim), padded(c.ValueDim)
}
