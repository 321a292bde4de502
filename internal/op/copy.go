package op

import "github.com/fusegrad/fusegrad/internal/adapter"

// Copy is x, in memory of its own.
type Copy struct{}

func (Copy) Name() string { return "op.Copy" }

func (Copy) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := movable(in, 0, "x")
	if err != nil {
		return adapter.Def{}, err
	}
	return linearMap(x, x.Shape, copying, copying), nil
}
