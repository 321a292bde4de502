package op

import (
	"fmt"
	"math"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Route sends each token to the K experts that it scores highest. Its operand is [tokens, experts].
// Its results are Expert, Choice, Slot, Token and Load of a [kernel.Route], in that order.
type Route struct{ K int }

func (Route) Name() string { return "op.Route" }

func (o Route) Define(in adapter.Operands) (adapter.Def, error) {
	scores, err := in.Float(0, "scores")
	if err != nil {
		return adapter.Def{}, err
	}
	if len(scores.Shape) != 2 || scores.Dtype != scores.Wide() {
		return adapter.Def{}, fmt.Errorf("%s; want float32 or float64 [tokens experts]", describe(scores))
	}
	tokens, experts := scores.Shape[0], scores.Shape[1]
	if err := o.Check(experts); err != nil {
		return adapter.Def{}, err
	}
	if tokens*experts > math.MaxInt32 {
		return adapter.Def{}, fmt.Errorf("%d tokens for %d experts are too many to route", tokens, experts)
	}
	pairs := tokens * o.K
	var results []adapter.Result
	for i, n := range []int{pairs, pairs, pairs, pairs, experts} {
		results = append(results, statistic(i*pairs, []int{n}))
	}
	return adapter.Def{
		Dtype: tensor.Int32, Shape: tensor.Shape{4*pairs + experts}, Results: results,
		Forward: func(a adapter.Args) kernel.Call {
			part := func(i int) kernel.Buffer { return results[i].In(a.Out) }
			return kernel.Route{
				Tokens: tokens, Experts: experts, K: o.K, Scores: a.In[0],
				Expert: part(0), Choice: part(1), Slot: part(2), Token: part(3), Load: part(4),
			}
		},
	}, nil
}

// Check reports whether K suits so many experts.
func (o Route) Check(experts int) error {
	if o.K < 1 || o.K > experts {
		return fmt.Errorf("top-k is %d; want from 1 to the number of experts, %d", o.K, experts)
	}
	return nil
}
