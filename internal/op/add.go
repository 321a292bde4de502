package op

import "github.com/fusegrad/fusegrad/internal/adapter"

// Add is a + b.
type Add struct{}

func (Add) Name() string { return "ops.Add" }

func (Add) Define(in adapter.Operands) (adapter.Def, error) {
	return binary{
		value:     add,
		gradients: func(_, _, dy expr) (da, db expr) { return dy, dy },
	}.define(in)
}

// AddAlike resolves to [Add], but refuses operands that would broadcast.
type AddAlike struct{}

func (AddAlike) Name() string { return Add{}.Name() }

func (AddAlike) Define(in adapter.Operands) (adapter.Def, error) {
	if _, err := alike(in, "a", "b"); err != nil {
		return adapter.Def{}, err
	}
	def, err := Add{}.Define(in)
	def.Op = Add{}
	return def, err
}
