package nn

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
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
		return fmt.Errorf("nn.AdamW: %w", err)
	}
	return nil
}

func (o *AdamW) step(model []gorgonia.ValueGrad) error {
	params, err := param.List(model)
	if err = errors.Join(o.check(), err); err != nil {
		return err
	}
	rate, decays := o.LearningRate, slices.Repeat([]float64{o.WeightDecay}, len(params))
	if o.Schedule != nil {
		factor := o.Schedule(o.steps)
		rate, err = rate*factor, below(fmt.Sprint("the Schedule at step ", o.steps), factor, math.Inf(1))
	}
	for i := 0; o.DecayGroups != nil && err == nil && i < len(params); i++ {
		factor := o.DecayGroups(params[i].Name, params[i].Spec.Shape.Clone())
		decays[i], err = decays[i]*factor, below("DecayGroups of "+params[i].Name, factor, math.Inf(1))
	}
	if err != nil {
		return err
	}
	gradScale, err := o.clip(params)
	if err != nil {
		return errors.Join(err, param.ClearGradients(params))
	}
	states, err := o.statesOf(params)
	if err != nil {
		return err
	}
	for i, p := range params {
		if err := o.apply(p, states[i], rate, decays[i], gradScale); err != nil {
			return fmt.Errorf("%s: %w", p.Name, err)
		}
	}
	o.steps++
	// Only now, because without dual values two parameters may share one gradient.
	return param.ClearGradients(params)
}

// clip returns what to multiply the gradients by, as PyTorch's clip_grad_norm_ has it.
func (o *AdamW) clip(params []param.Param) (float64, error) {
	if o.ClipNorm == 0 {
		return 1, nil
	}
	norm, err := param.GradientNorm("nn.AdamW", params)
	if err == nil && !(norm < math.Inf(1)) {
		err = fmt.Errorf("the gradients have length %v, which cannot be clipped", norm)
	}
	return min(o.ClipNorm/(norm+1e-6), 1), err
}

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

func (o *AdamW) apply(u param.Param, state *moments, rate, decay, gradScale float64) error {
	step := float64(state.steps + 1)
	err := update(u, state, func(w, g, m, v kernel.Buffer) kernel.Call {
		return kernel.AdamW{
			Beta1: o.Beta1, Beta2: o.Beta2, GradScale: gradScale, Epsilon: o.Epsilon,
			Decay:     1 - rate*decay,
			StepSize:  rate / (1 - math.Pow(o.Beta1, step)),
			RootScale: 1 / math.Sqrt(1-math.Pow(o.Beta2, step)),
			W:         w, G: g, M: m, V: v,
		}
	})
	if err == nil {
		state.steps++
	}
	return err
}
