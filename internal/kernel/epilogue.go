package kernel

import "slices"

// Addend is the operand that an epilogue adds to the product, if it does no more than that, and in place.
// It is of C's type, and either as large as C or, if isRow, a bias for a product that has none.
func (c MatMul) Addend() (addend Buffer, isRow bool) {
	m := c.Epilogue
	if m == nil || len(m.In) != 2 || !m.IsSum() || m.Out[0] != c.C || m.In[1].Type != c.C.Type {
		return Buffer{}, false
	}
	layout := m.Layouts[1]
	isRow = !c.Bias.Present() && slices.Equal(layout.Shape, []int{c.M, c.N}) && slices.Equal(layout.Strides, []int{0, 1})
	if !isRow && !layout.Packed() {
		return Buffer{}, false
	}
	return m.In[1], isRow
}

// IsSum reports whether f only adds two different inputs.
func (f Formula) IsSum() bool {
	if len(f.Terms) != 3 || !slices.Equal(f.Results, []int{2}) {
		return false
	}
	x, y, sum := f.Terms[0], f.Terms[1], f.Terms[2]
	return x.Kind == InputTerm && y.Kind == InputTerm && x.Func != y.Func &&
		sum.Kind == BinaryTerm && BinaryFunc(sum.Func) == Add && sum.Args[0] != sum.Args[1]
}
