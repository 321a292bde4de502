package op

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Reshape is x in another shape, one size of which may be −1.
type Reshape struct{ To []int }

func (Reshape) Name() string { return "ops.Reshape" }

func (o Reshape) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := movable(in, 0, "x")
	if err != nil {
		return adapter.Def{}, err
	}
	shape := slices.Clone(o.To)
	if free := slices.Index(shape, -1); free >= 0 {
		shape[free] = 1
		shape[free] = kernel.Quotient(kernel.Product(x.Shape), shape)
	}
	if holds(x, shape...) != nil {
		return adapter.Def{}, fmt.Errorf("x of shape %v cannot take shape %v", []int(x.Shape), o.To)
	}
	def := inPlace(linearMap(x, shape, copying, copying))
	def.Op = Reshape{shape}
	return def, nil
}
