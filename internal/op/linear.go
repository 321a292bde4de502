package op

import (
	"cmp"
	"fmt"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Linear is x·weightᵀ, plus a third operand if there is one. It resolves to a [MatMul].
type Linear struct{}

func (Linear) Name() string { return "ops.Linear" }

func (Linear) Define(in adapter.Operands) (adapter.Def, error) {
	x, xErr := in.Float(0, "x")
	w, wErr := in.Float(1, "weight")
	if err := cmp.Or(xErr, wErr); err != nil {
		return adapter.Def{}, err
	}
	last := len(x.Shape) - 1
	if last < 0 || len(w.Shape) != 2 || w.Shape[1] != x.Shape[last] || !multiplies(x, w) {
		return adapter.Def{}, fmt.Errorf("%s and %s; want [... in] and [out in], %s", describe(x), describe(w), factorTypes)
	}
	outputs := w.Shape[0]
	if in.Len() > 2 {
		bias, err := in.Any(2, "bias")
		if err == nil {
			err = bias.Expect(biasType(x, w, bias), tensor.Shape{outputs})
		}
		if err != nil {
			return adapter.Def{}, err
		}
	}
	product := MatMul{
		Batch: 1, M: kernel.Product(x.Shape[:last]), N: outputs, K: x.Shape[last], TransB: true,
		Shape: withAxis(x.Shape, last, outputs),
	}
	def, err := product.Define(in)
	def.Op = product
	return def, err
}
