package ops

import (
	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Dropout sets each element of x to 0 with probability rate, and divides the rest by 1 − rate.
// It stores no mask. At a rate of 0, as for evaluation, it returns x itself.
//
// seed is a node of one int, int32 or int64: give it a new value, such as the step's number, for
// each run. The elements that are dropped depend only on that value and on how many dropouts the
// graph had before, so one seed serves a whole model, and every device drops the same.
func Dropout(x *Node, rate float64, seed *Node) (*Node, error) {
	dropout := op.Dropout{Rate: rate}
	if _, err := adapter.DescribeFloat("x", x); err != nil {
		return nil, invalid(dropout.Name(), err)
	}
	if rate == 0 {
		return x, nil
	}
	if x.Graph() != nil {
		dropout.Stream = dropoutsIn(x.Graph())
	}
	return adapter.ApplyOp(dropout, x, seed)
}

// dropoutsIn counts those within attention too.
func dropoutsIn(g *gorgonia.ExprGraph) int {
	count := adapter.Count(g, op.Dropout{}.Name())
	for _, n := range g.AllNodes() {
		if attention, ok := adapter.OpOf(n).(op.Attention); ok && attention.Dropout.Rate != 0 {
			count++
		}
	}
	return count
}
