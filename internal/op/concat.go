package op

import (
	"errors"
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Concat joins its operands along an axis.
type Concat struct{ Axis int }

func (Concat) Name() string { return "ops.Concat" }

func (o Concat) Define(in adapter.Operands) (adapter.Def, error) {
	parts, axis, err := o.check(in)
	if err != nil {
		return adapter.Def{}, err
	}
	shape := withAxis(parts[0].Shape, axis, 0)
	for _, part := range parts {
		shape[axis] += part.Shape[axis]
	}
	def := adapter.Def{Op: Concat{axis}, Dtype: parts[0].Dtype, Shape: shape}
	var writes []mapping
	start := 0
	for i, part := range parts {
		within := places(kernel.Along(shape, axis), start, 1, part.Shape[axis])
		start += part.Shape[axis]
		writes = append(writes, within.write())
		if part.IsFloat() {
			read := within.read()
			def.Grads = append(def.Grads, adapter.Grad{Of: i, Kernel: func(a adapter.Args) kernel.Call { return read(a.Upstream, a.Grad) }})
		}
	}
	def.Forward = func(a adapter.Args) kernel.Call {
		calls := make(kernel.Sequence, len(writes))
		for i, write := range writes {
			calls[i] = write(a.In[i], a.Out)
		}
		return calls
	}
	return def, nil
}

func (o Concat) check(in adapter.Operands) (parts []adapter.Operand, axis int, err error) {
	if in.Len() == 0 {
		return nil, 0, errors.New("there are no parts; want one or more")
	}
	parts = make([]adapter.Operand, in.Len())
	for i := range parts {
		if parts[i], err = movable(in, i, fmt.Sprint("part ", i)); err != nil {
			return nil, 0, err
		}
	}
	first := parts[0]
	if axis, err = first.Axis(o.Axis); err != nil {
		return nil, 0, err
	}
	for _, part := range parts[1:] {
		sameRank := len(part.Shape) == len(first.Shape)
		if part.Dtype != first.Dtype || !sameRank || !slices.Equal(withAxis(part.Shape, axis), withAxis(first.Shape, axis)) {
			return nil, 0, fmt.Errorf("%s and %s; want one type, and shapes that differ only along axis %d", describe(first), describe(part), axis)
		}
	}
	return parts, axis, nil
}
