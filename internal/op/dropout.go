package op

import (
	"fmt"
	"math"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Dropout sets each element of x to 0 with probability Rate. Its second operand is the
// seed. Stream sets its draws apart from those of other dropouts with that seed.
type Dropout struct {
	Rate   float64
	Stream int
}

func (Dropout) Name() string { return "ops.Dropout" }

func (o Dropout) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := in.Float(0, "x")
	if err == nil {
		err = Within("rate", o.Rate, 0, math.Nextafter(1, 0), "a number in [0, 1)")
	}
	if err != nil {
		return adapter.Def{}, err
	}
	seed, err := in.Any(1, "seed")
	if err != nil {
		return adapter.Def{}, err
	}
	if !seed.IsIndex() || kernel.Product(seed.Shape) != 1 {
		return adapter.Def{}, fmt.Errorf("%s; want one int, int32 or int64", describe(seed))
	}
	drop := func(seed, x, y kernel.Buffer) kernel.Call {
		return kernel.Dropout{Rate: o.Rate, Stream: uint64(o.Stream), Seed: seed, X: x, Y: y}
	}
	return adapter.Def{
		Dtype: x.Dtype, Shape: x.Shape, InPlace: true,
		Forward: func(a adapter.Args) kernel.Call { return drop(a.In[1], a.In[0], a.Out) },
		Grads: []adapter.Grad{{Inputs: []int{1}, Over: adapter.OverUpstream, Kernel: func(a adapter.Args) kernel.Call {
			return drop(a.In[1], a.Upstream, a.Grad)
		}}},
	}, nil
}
