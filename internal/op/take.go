package op

import (
	"cmp"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Take selects elements of x by their row-major positions, and has the shape of those.
type Take struct {
	// Chosen says that a [Route] or a [TopK] made the positions. They then need no check, and no gradients add up.
	Chosen bool
}

func (Take) Name() string { return "op.Take" }

func (o Take) Define(in adapter.Operands) (adapter.Def, error) {
	x, xErr := in.Float(0, "x")
	positions, positionsErr := indices(in, 1, "positions")
	if err := cmp.Or(xErr, positionsErr); err != nil {
		return adapter.Def{}, err
	}
	if !o.Chosen {
		return gathering(x, kernel.Lines{Outer: 1, Length: kernel.Product(x.Shape), Inner: 1}, positions.Shape), nil
	}
	return adapter.Def{
		Dtype: x.Dtype, Shape: positions.Shape,
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.Gather{Width: 1, Table: a.In[0], IDs: a.In[1], Y: a.Out, Valid: true}
		},
		Grads: []adapter.Grad{{Inputs: []int{1}, Kernel: func(a adapter.Args) kernel.Call { return amongZeros(a.Grad, a.In[1], a.Upstream) }}},
	}, nil
}

// amongZeros puts values at some positions of dst, none of which repeats, and 0 at the others.
func amongZeros(dst, positions, values kernel.Buffer) kernel.Call {
	return kernel.Sequence{kernel.Fill{Dst: dst}, kernel.Scatter{Width: 1, Table: dst, IDs: positions, Y: values}}
}
