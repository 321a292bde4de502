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
		err = o.check(in, 1)
	}
	if err != nil {
		return adapter.Def{}, err
	}
	drop := func(seed, x, y kernel.Buffer) kernel.Call {
		return o.call(seed, x, y)
	}
	return adapter.Def{
		Dtype: x.Dtype, Shape: x.Shape, InPlace: true,
		Forward: func(a adapter.Args) kernel.Call { return drop(a.In[1], a.In[0], a.Out) },
		Grads: []adapter.Grad{{Inputs: []int{1}, Over: adapter.OverUpstream, Kernel: func(a adapter.Args) kernel.Call {
			return drop(a.In[1], a.Upstream, a.Grad)
		}}},
	}, nil
}

// check takes the number of the operand that is the seed.
func (o Dropout) check(in adapter.Operands, at int) error {
	if err := Within("rate", o.Rate, 0, math.Nextafter(1, 0), "a number in [0, 1)"); err != nil {
		return err
	}
	seed, err := in.Any(at, "seed")
	if err == nil && (!seed.IsIndex() || kernel.Product(seed.Shape) != 1) {
		err = fmt.Errorf("%s; want one int, int32 or int64", describe(seed))
	}
	return err
}

func (o Dropout) call(seed, x, y kernel.Buffer) kernel.Dropout {
	return kernel.Dropout{Rate: o.Rate, Stream: uint64(o.Stream), Seed: seed, X: x, Y: y}
}
