package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Detach is x, without a gradient.
type Detach struct{}

func (Detach) Name() string { return "ops.Detach" }

func (Detach) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := movable(in, 0, "x")
	if err != nil {
		return adapter.Def{}, err
	}
	return adapter.Def{
		Dtype: x.Dtype, Shape: x.Shape, InPlace: true,
		Forward: func(a adapter.Args) kernel.Call { return copying(a.In[0], a.Out) },
	}, nil
}
