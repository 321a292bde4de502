package nn

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/param"
)

// AdamW is Adam with decoupled weight decay, as PyTorch computes it. It updates
// each weight where it lives, on the CPU or a GPU, and keeps its state there.
// The fields may be changed between steps.
//
// A parameter is known by the memory of its weights, not by its name: graphs that share a tensor
// share its state, and a copy starts afresh. A node keeps its state through gorgonia.Let.
type AdamW struct {
	LearningRate float64
	Beta1, Beta2 float64
	Epsilon      float64
	WeightDecay  float64

	// ClipNorm, unless it is 0, bounds the length of all the gradients together, over all ranks if the weights
	// are sharded. Longer ones are scaled down for the step; if their length is not finite, that is an error.
	ClipNorm float64
	// Schedule, if set, multiplies LearningRate. It is given the number of steps taken so far.
	Schedule func(step int) float64
	// DecayGroups, if set, multiplies WeightDecay for each parameter.
	DecayGroups func(name string, shape tensor.Shape) float64

	steps  int
	states param.Table[moments]
	warned bool
}

// WarmupCosine is a Schedule that rises evenly to 1 over the first warmup
// steps, and then falls along a cosine to floor, which it reaches after total steps.
func WarmupCosine(warmup, total int, floor float64) func(step int) float64 {
	return func(step int) float64 {
		if step < warmup {
			return float64(step+1) / float64(warmup)
		}
		progress := min(float64(step-warmup)/float64(max(total-warmup, 1)), 1)
		return floor + (1-floor)*(1+math.Cos(math.Pi*progress))/2
	}
}

// DecayMatrices is the usual DecayGroups: it spares biases and the gains of norms.
func DecayMatrices(_ string, shape tensor.Shape) float64 {
	if len(shape) < 2 {
		return 0
	}
	return 1
}

var _ gorgonia.Solver = (*AdamW)(nil)

// NewAdamW returns a solver with PyTorch's defaults: betas 0.9 and 0.999, epsilon 1e-8 and decay 0.01.
func NewAdamW(learningRate float64) *AdamW {
	return &AdamW{LearningRate: learningRate, Beta1: 0.9, Beta2: 0.999, Epsilon: 1e-8, WeightDecay: 0.01}
}

// Step updates the weights, and then clears gradients that are in host memory,
// as Gorgonia's solvers do. If any argument is bad, no weight changes.
// A step that fails leaves no gradient for the next run to add to.
func (o *AdamW) Step(model []gorgonia.ValueGrad) error {
	if err := o.step(model); err != nil {
		param.Discard(model...)
		return adamWError(err)
	}
	return nil
}

const adamWName = "nn.AdamW"

func adamWError(err error) error { return fmt.Errorf("%s: %w", adamWName, err) }

func (o *AdamW) step(model []gorgonia.ValueGrad) error {
	params, err := param.List(model)
	if err = errors.Join(o.check(), err); err != nil {
		return err
	}
	u, err := o.newUpdate(params)
	if err != nil {
		return err
	}
	if err := u.run(); err != nil {
		return errors.Join(err, param.ClearGradients(params))
	}
	// Only now, because without dual values two parameters may share one gradient.
	return param.ClearGradients(params)
}

// rules gives each parameter its decay, and returns the learning rate of this step.
func (o *AdamW) rules(params []param.Param) (rate float64, decays []float64, err error) {
	rate, decays = o.LearningRate, slices.Repeat([]float64{o.WeightDecay}, len(params))
	if o.Schedule != nil {
		factor := o.Schedule(o.steps)
		if !isFactor(factor) {
			return 0, nil, below(fmt.Sprint("the Schedule at step ", o.steps), factor, math.Inf(1))
		}
		rate *= factor
	}
	if o.DecayGroups == nil {
		return rate, decays, nil
	}
	shapes := make(tensor.Shape, 0, 2*len(params)) // copies, which DecayGroups may keep or change
	for i, p := range params {
		start := len(shapes)
		shapes = append(shapes, p.Spec.Shape...)
		factor := o.DecayGroups(p.Name, slices.Clip(shapes[start:]))
		if !isFactor(factor) {
			return 0, nil, below("DecayGroups of "+p.Name, factor, math.Inf(1))
		}
		decays[i] *= factor
	}
	return rate, decays, nil
}

func isFactor(v float64) bool { return v >= 0 && v < math.Inf(1) }

func below(what string, v, limit float64) error {
	if !(v >= 0 && v < limit) {
		return fmt.Errorf("%s is %v; want a number in [0, %v)", what, v, limit)
	}
	return nil
}

func (o *AdamW) check() error {
	inf := math.Inf(1)
	return cmp.Or(below("LearningRate", o.LearningRate, inf), below("Beta1", o.Beta1, 1), below("Beta2", o.Beta2, 1),
		below("Epsilon", o.Epsilon, inf), below("WeightDecay", o.WeightDecay, inf), below("ClipNorm", o.ClipNorm, inf))
}
