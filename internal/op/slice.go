package op

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Slice is the places from Start up to End along an axis of x. Negative ones count from the end.
type Slice struct{ Axis, Start, End int }

func (Slice) Name() string { return "ops.Slice" }

func (o Slice) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := movable(in, 0, "x")
	if err == nil {
		o.Axis, err = x.Axis(o.Axis)
	}
	if err != nil {
		return adapter.Def{}, err
	}
	length := x.Shape[o.Axis]
	start, end := fromEnd(o.Start, length), fromEnd(o.End, length)
	if start < 0 || start >= end || end > length {
		return adapter.Def{}, fmt.Errorf("start is %d and end is %d; for axis %d of x of shape %v, want one place or more within [0, %d)",
			o.Start, o.End, o.Axis, []int(x.Shape), length)
	}
	selected := places(kernel.Along(x.Shape, o.Axis), start, 1, end-start)
	def := linearMap(x, withAxis(x.Shape, o.Axis, end-start), selected.read(), selected.writeAmongZeros())
	def.Op = Slice{o.Axis, start, end}
	return def, nil
}

func fromEnd(place, length int) int {
	if place < 0 {
		return place + length
	}
	return place
}
