package op

import (
	"fmt"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// LowRank is a [kernel.LowRank]. Its operands are a projection of x, then x, the stacks of the adapters'
// matrices, which are [slots, rank, in] and [slots, rank, out], and each row's slot.
type LowRank struct{}

func (LowRank) Name() string { return "op.LowRank" }

func (LowRank) Define(in adapter.Operands) (def adapter.Def, err error) {
	var operands [5]adapter.Operand
	for i, name := range []string{"base", "x", "down", "up", "slots"} {
		if operands[i], err = in.Any(i, name); err != nil {
			return def, err
		}
	}
	base, x, down, up, slots := operands[0], operands[1], operands[2], operands[3], operands[4]
	if len(down.Shape) != 3 || down.Shape[1]%kernel.RankStep != 0 {
		return def, fmt.Errorf("%s; want [slots rank in], with a multiple of %d for the rank", describe(down), kernel.RankStep)
	}
	rows, rank := kernel.Product(x.Shape)/down.Shape[2], down.Shape[1]
	if err := slots.Expect(tensor.Int32, tensor.Shape{rows}); err != nil {
		return def, err
	}
	if err := up.Expect(x.Dtype, tensor.Shape{down.Shape[0], rank, kernel.Product(base.Shape) / rows}); err != nil {
		return def, err
	}
	return adapter.Def{Dtype: base.Dtype, Shape: base.Shape, Forward: func(a adapter.Args) kernel.Call {
		return kernel.LowRank{Rank: rank, Base: a.In[0], X: a.In[1], Down: a.In[2], Up: a.In[3], Slots: a.In[4], Y: a.Out}
	}}, nil
}
