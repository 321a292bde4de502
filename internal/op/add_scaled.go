package op

import "github.com/fusegrad/fusegrad/internal/adapter"

// AddScaled is a + Factor·b, rounded once.
type AddScaled struct{ Factor float64 }

func (AddScaled) Name() string { return "op.AddScaled" }

func (o AddScaled) Define(in adapter.Operands) (adapter.Def, error) {
	return binary{
		value:     func(a, b expr) expr { return add(a, mul(b, constant(o.Factor))) },
		gradients: func(_, _, dy expr) (da, db expr) { return dy, mul(dy, constant(o.Factor)) },
	}.define(in)
}
