package nn

import (
	"errors"
	"fmt"
	"math"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/param"
)

// AdamW is Adam with decoupled weight decay, as PyTorch computes it. It updates
// each weight where it lives, on the CPU or a GPU, and keeps its state there.
// The fields may be changed between steps, for a schedule.
type AdamW struct {
	LearningRate float64
	Beta1, Beta2 float64
	Epsilon      float64
	WeightDecay  float64

	states map[param.Key]*moments
}

var _ gorgonia.Solver = (*AdamW)(nil)

// NewAdamW returns a solver with PyTorch's defaults: betas 0.9 and 0.999, epsilon 1e-8 and decay 0.01.
func NewAdamW(learningRate float64) *AdamW {
	return &AdamW{LearningRate: learningRate, Beta1: 0.9, Beta2: 0.999, Epsilon: 1e-8, WeightDecay: 0.01}
}

// Step updates the weights, and then clears gradients that are in host memory,
// as Gorgonia's solvers do. If any argument is bad, no weight changes.
func (o *AdamW) Step(model []gorgonia.ValueGrad) error {
	updates, err := param.List(model)
	err = errors.Join(o.check(), err)
	for i := 0; err == nil && i < len(updates); i++ {
		err = o.apply(updates[i])
	}
	if err == nil { // only now, because without dual values two parameters may share one gradient
		err = param.ClearGradients(updates)
	}
	if err != nil {
		return fmt.Errorf("nn.AdamW: %w", err)
	}
	return nil
}

func (o *AdamW) check() error {
	for _, f := range []struct {
		name     string
		v, limit float64
	}{
		{"LearningRate", o.LearningRate, math.Inf(1)}, {"Beta1", o.Beta1, 1}, {"Beta2", o.Beta2, 1},
		{"Epsilon", o.Epsilon, math.Inf(1)}, {"WeightDecay", o.WeightDecay, math.Inf(1)},
	} {
		if !(f.v >= 0 && f.v < f.limit) {
			return fmt.Errorf("%s is %v; want a number in [0, %v)", f.name, f.v, f.limit)
		}
	}
	return nil
}

func (o *AdamW) apply(u param.Param) error {
	if o.states == nil {
		o.states = map[param.Key]*moments{}
	}
	state := o.states[u.Key]
	if state == nil {
		state = new(moments)
		o.states[u.Key] = state
	}
	step := float64(state.steps + 1)
	err := update(u, state, func(w, g, m, v kernel.Buffer) kernel.Call {
		return kernel.AdamW{
			Beta1: o.Beta1, Beta2: o.Beta2, GradScale: 1, Epsilon: o.Epsilon,
			Decay:     1 - o.LearningRate*o.WeightDecay,
			StepSize:  o.LearningRate / (1 - math.Pow(o.Beta1, step)),
			RootScale: 1 / math.Sqrt(1-math.Pow(o.Beta2, step)),
			W:         w, G: g, M: m, V: v,
		}
	})
	if err != nil {
		return fmt.Errorf("%s: %w", u.Name, err)
	}
	state.steps++
	return nil
}
