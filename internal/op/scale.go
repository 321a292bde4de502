package op

import (
	"math"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
)

// Scale is Factor·x.
type Scale struct{ Factor float64 }

func (Scale) Name() string { return "ops.Scale" }

func (o Scale) Define(in adapter.Operands) (adapter.Def, error) {
	def, err := unary{
		value:    func(x expr) expr { return mul(x, constant(o.Factor)) },
		gradient: func(_, _, dy expr) expr { return mul(dy, constant(o.Factor)) },
	}.define(in)
	if err != nil {
		return def, err
	}
	if def.Dtype == tensor.Float64 {
		return def, Within("factor", o.Factor, -math.MaxFloat64, math.MaxFloat64, "a finite number")
	}
	return def, Within("factor", o.Factor, -math.MaxFloat32, math.MaxFloat32, "a number that is finite in float32")
}
