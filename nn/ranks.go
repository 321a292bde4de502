package nn

import (
	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/param"
)

// combinedAlong returns the axes along which solver, or one within it, combines the gradients of the ranks.
func combinedAlong(solver gorgonia.Solver) adapter.Axes {
	switch s := solver.(type) {
	case param.Combiner:
		return s.Along().With(combinedAlong(s.Inner())...)
	case *LossScaler:
		return combinedAlong(s.solver)
	case *accumulating:
		return combinedAlong(s.solver)
	default:
		return nil
	}
}

// holdsOnAll reports whether a condition holds on all of some ranks.
func holdsOnAll(ranks adapter.Axes, op string, holds bool) (bool, error) {
	failures := []float64{1}
	if holds {
		failures[0] = 0
	}
	err := ranks.Sum(op, failures)
	return failures[0] == 0, err
}
