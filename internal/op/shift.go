package op

import "github.com/fusegrad/fusegrad/internal/adapter"

// Shift is x + By.
type Shift struct{ By float64 }

func (Shift) Name() string { return "op.Shift" }

func (o Shift) Define(in adapter.Operands) (adapter.Def, error) {
	if err := Finite("the term", o.By); err != nil {
		return adapter.Def{}, err
	}
	return unary{
		value:    func(x expr) expr { return add(x, constant(o.By)) },
		gradient: func(_, _, dy expr) expr { return dy },
	}.define(in)
}
