package op

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Repeat takes x to be Outer × 1 × Inner, and repeats it Length times along the middle axis.
type Repeat Sum

func (Repeat) Name() string { return "op.Repeat" }

func (o Repeat) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := in.Float(0, "x")
	if err == nil {
		err = holds(x, o.Outer, o.Inner)
	}
	if err != nil {
		return adapter.Def{}, err
	}
	if kernel.Product(o.Shape) != o.Outer*o.Length*o.Inner {
		return adapter.Def{}, fmt.Errorf("x of shape %v, repeated %d times, cannot take shape %v", []int(x.Shape), o.Length, o.Shape)
	}
	return linearMap(x, o.Shape, Sum(o).repeating(), Sum(o).summing), nil
}
