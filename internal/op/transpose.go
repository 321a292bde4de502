package op

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
)

// Transpose takes x to have the shape View, puts those axes in an Order, and gives the result another Shape.
type Transpose struct{ View, Order, Shape []int }

func (Transpose) Name() string { return "op.Transpose" }

func (o Transpose) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := movable(in, 0, "x")
	if err == nil {
		err = cmp.Or(holds(x, o.View...), holds(x, o.Shape...))
	}
	if err != nil {
		return adapter.Def{}, err
	}
	if !slices.Equal(slices.Sorted(slices.Values(o.Order)), upTo(len(o.View))) {
		return adapter.Def{}, fmt.Errorf("%v is no order of %d axes", o.Order, len(o.View))
	}
	from := packed(o.View...).permuted(o.Order...)
	// The way back is written as a read too, since a device is faster at scattered reads than at scattered writes.
	inverse := make([]int, len(o.Order))
	for to, axis := range o.Order {
		inverse[axis] = to
	}
	back := packed(from.shape...).permuted(inverse...)
	def := linearMap(x, o.Shape, from.read(), back.read())
	def.Op = o
	return def, nil
}

// Swap is the Transpose that exchanges two axes of a shape.
func Swap(shape []int, i, j int) Transpose {
	order := upTo(len(shape))
	order[i], order[j] = j, i
	return Transpose{View: shape, Order: order, Shape: packed(shape...).permuted(order...).shape}
}
