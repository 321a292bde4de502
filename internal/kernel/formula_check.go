package kernel

import (
	"errors"
	"fmt"
	"slices"
)

// Check says how c breaks the contract of Map, if it does. Back ends check no bounds after it.
func (c Map) Check() error {
	switch {
	case len(c.Out) == 0 || len(c.Out) != len(c.Results):
		return fmt.Errorf("a formula of %d results has %d outputs", len(c.Results), len(c.Out))
	case len(c.In) != len(c.Layouts):
		return fmt.Errorf("a formula has %d inputs and %d layouts", len(c.In), len(c.Layouts))
	case c.OutLayouts != nil && len(c.Out) != len(c.OutLayouts):
		return fmt.Errorf("a formula has %d outputs and %d layouts for them", len(c.Out), len(c.OutLayouts))
	case len(c.In)+len(c.Out) > MaxMapOperands:
		return fmt.Errorf("a formula has %d inputs and outputs; the most is %d", len(c.In)+len(c.Out), MaxMapOperands)
	case len(c.Terms) > MaxMapTerms:
		return fmt.Errorf("a formula has %d terms; the most is %d", len(c.Terms), MaxMapTerms)
	}
	for i, t := range c.Terms {
		if !c.isValid(t, i) {
			return fmt.Errorf("term %d of a formula in %v is not valid: %+v", i, c.Out[0].Type.Compute(), t)
		}
	}
	for i := range c.Out {
		if err := c.checkOutput(i); err != nil {
			return fmt.Errorf("output %d of a formula %w", i, err)
		}
	}
	for i := range c.In {
		if err := c.checkInput(i); err != nil {
			return fmt.Errorf("input %d of a formula %w", i, err)
		}
	}
	return nil
}

func (c Map) isValid(t Term, index int) bool {
	var known bool
	switch t.Kind {
	case InputTerm:
		known = t.Func < len(c.In)
	case ConstantTerm, SelectTerm:
		known = true
	case UnaryTerm:
		known = t.Func <= int(Softplus)
	case BinaryTerm:
		known = t.Func <= int(Minimum)
	case ActivationTerm:
		known = t.Func <= int(SwiGLUGrad)
	case RoundTerm:
		known = (t.Func == int(Float16) || t.Func == int(BFloat16)) && c.Out[0].Type != Float64
	}
	if !known || t.Func < 0 {
		return false
	}
	return !slices.ContainsFunc(t.Args[:t.Arity()], func(arg int) bool { return arg < 0 || arg >= index })
}

func (c Map) checkType(t Type) error {
	if !t.IsFloat() || t.Compute() != c.Out[0].Type.Compute() {
		return fmt.Errorf("in %v has type %v", c.Out[0].Type.Compute(), t)
	}
	return nil
}

func (c Map) checkOutput(i int) error {
	out, l := c.Out[i], c.OutLayout(i)
	switch {
	case c.Results[i] < 0 || c.Results[i] >= len(c.Terms):
		return fmt.Errorf("receives term %d of %d", c.Results[i], len(c.Terms))
	case !l.Packed() && !l.isRowsWithin(out.Len):
		return fmt.Errorf("has shape %v and strides %v; want packed rows within its %d elements", l.Shape, l.Strides, out.Len)
	case c.outputLen(i) != c.Len():
		return fmt.Errorf("has %d elements; want %d", c.outputLen(i), c.Len())
	}
	for j, other := range c.Out[:i] {
		if out.sharesMemory(other) && !c.areSideBySide(i, j) {
			return errors.New("overlaps another output")
		}
	}
	return c.checkType(out.Type)
}

func (l Layout) isRowsWithin(length int) bool {
	if len(l.Shape) != 2 || len(l.Strides) != 2 {
		return false
	}
	rows, width, stride := l.Shape[0], l.Shape[1], l.Strides[0]
	return rows > 0 && width > 0 && l.Strides[1] == 1 && width <= stride && width <= length && rows-1 <= (length-width)/stride
}

// areSideBySide reports whether two outputs are different columns of one matrix.
func (c Map) areSideBySide(i, j int) bool {
	l, other, size := c.OutLayout(i), c.OutLayout(j), uint64(c.Out[i].Type.Size())
	if l.Packed() || !slices.Equal(l.Shape, other.Shape) || !slices.Equal(l.Strides, other.Strides) || c.Out[i].Type != c.Out[j].Type {
		return false
	}
	a, b := c.Out[i].address(), c.Out[j].address()
	apart := int((max(a, b) - min(a, b)) / size)
	return l.Shape[1] <= apart && apart <= l.Strides[0]-l.Shape[1]
}

func (c Map) checkInput(i int) error {
	in, l, n := c.In[i], c.Layouts[i], c.Len()
	if err := c.checkType(in.Type); err != nil || n == 0 {
		return err
	}
	backward := slices.ContainsFunc(l.Strides, func(stride int) bool { return stride < 0 })
	if len(l.Shape) != len(l.Strides) || backward || !l.Packed() && Quotient(n, l.Shape) != 1 {
		return fmt.Errorf("has shape %v and strides %v for %d elements", l.Shape, l.Strides, n)
	}
	reach := l.Offset(n-1) + 1
	if reach > in.Len {
		return fmt.Errorf("has %d elements, and its layout needs %d", in.Len, reach)
	}
	in.Len = reach
	for j, out := range c.Out {
		if !in.sharesMemory(out) {
			continue
		}
		if in.address() != out.address() || in.Type.Size() != out.Type.Size() || !l.Simplified().Packed() || !c.OutLayout(j).Packed() {
			return fmt.Errorf("overlaps output %d, and not element for element", j)
		}
	}
	return nil
}

// address is where b begins, on the host or on a device.
func (b Buffer) address() uint64 {
	if b.Host != nil {
		return uint64(uintptr(b.Host))
	}
	return b.Device
}

func (b Buffer) sharesMemory(c Buffer) bool {
	return b.address() < c.address()+uint64(c.Bytes()) && c.address() < b.address()+uint64(b.Bytes())
}

// LastUses gives, for each term, the last term that takes it as an argument. That is len(f.Terms) for
// a result, and 0 for a term that no result depends on. It appends to uses.
func (f Formula) LastUses(uses []int) []int {
	start := len(uses)
	uses = append(uses, make([]int, len(f.Terms))...)
	last := uses[start:]
	for _, term := range f.Results {
		last[term] = len(f.Terms)
	}
	for i, t := range slices.Backward(f.Terms) {
		if last[i] == 0 {
			continue
		}
		for _, arg := range t.Args[:t.Arity()] {
			last[arg] = max(last[arg], i)
		}
	}
	return uses
}
