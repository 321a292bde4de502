package op

import (
	"cmp"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Sum takes x to be Outer × Length × Inner, and adds along the middle axis.
type Sum struct {
	Outer, Length, Inner int
	Shape                []int // of the result
}

// SumAlong is the Sum that drops an axis of some shape.
func SumAlong(shape []int, axis int) Sum {
	lines := kernel.Along(shape, axis)
	return Sum{lines.Outer, lines.Length, lines.Inner, withAxis(shape, axis)}
}

func (Sum) Name() string { return "op.Sum" }

func (o Sum) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := in.Float(0, "x")
	if err == nil {
		err = cmp.Or(holds(x, o.Outer, o.Length, o.Inner), holds(x, append([]int{o.Length}, o.Shape...)...))
	}
	if err != nil {
		return adapter.Def{}, err
	}
	return linearMap(x, o.Shape, o.summing, o.repeating()), nil
}

func (o Sum) summing(src, dst kernel.Buffer) kernel.Call {
	return kernel.Reduce{Lines: kernel.Lines{Outer: o.Outer, Length: o.Length, Inner: o.Inner}, X: src, Y: dst}
}

// repeating is the transpose of summing.
func (o Sum) repeating() mapping {
	return view{shape: []int{o.Outer, o.Length, o.Inner}, strides: []int{o.Inner, 0, 1}}.read()
}
