package ops

import (
	"fmt"
	"math"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Dropout sets each element of x to 0 with probability rate, and divides the rest by 1 − rate.
// It stores no mask. At a rate of 0, as for evaluation, it returns x itself.
//
// seed is a node of one int, int32 or int64: give it a new value, such as the step's number, for
// each run. The elements that are dropped depend only on that value and on how many dropouts the
// graph had before, so one seed serves a whole model, and every device drops the same.
func Dropout(x *Node, rate float64, seed *Node) (*Node, error) {
	const name = "ops.Dropout"
	in, err := adapter.DescribeFloat("x", x)
	if err == nil {
		err = within("rate", rate, 0, math.Nextafter(1, 0), "a number in [0, 1)")
	}
	if err == nil && rate == 0 {
		return x, nil
	}
	if err == nil {
		err = checkSeed(seed)
	}
	if err != nil {
		return nil, invalid(name, err)
	}
	stream := 0
	if x.Graph() != nil {
		stream = adapter.Count(x.Graph(), name)
	}
	drop := func(seed, x, y kernel.Buffer) kernel.Call {
		return kernel.Dropout{Rate: rate, Stream: uint64(stream), Seed: seed, X: x, Y: y}
	}
	return adapter.Apply(adapter.Def{
		Name: name, Params: fmt.Sprint("rate ", rate, " stream ", stream), Dtype: in.Dtype, Shape: in.Shape, InPlace: true,
		Forward: func(a adapter.Args) kernel.Call { return drop(a.In[1], a.In[0], a.Out) },
		Grads: []adapter.Grad{{
			Inputs: []int{1}, Over: adapter.OverUpstream, Kernel: func(a adapter.Args) kernel.Call { return drop(a.In[1], a.Upstream, a.Grad) },
		}},
	}, x, seed)
}

func checkSeed(n *Node) error {
	seed, err := adapter.Describe("seed", n)
	if err == nil && (!seed.IsIndex() || kernel.Product(seed.Shape) != 1) {
		err = fmt.Errorf("seed is %v %v; want one int, int32 or int64", seed.Dtype, []int(seed.Shape))
	}
	return err
}
