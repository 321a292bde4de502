package nn

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/param"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Accumulator makes one step of several batches, each with a weight. If a batch's cost is the mean
// over its kept tokens, and its weight is their number, that is the step for all the tokens together.
//
// It goes outside all other solvers, and keeps the mean where the gradients are.
// Loading a [Checkpoint] into the parameters drops the batches that were added before.
type Accumulator struct {
	solver gorgonia.Solver
	weight float64
	// A running mean, since a weighted sum could overflow. The memory is kept from step to step.
	means  []*storage
	params []param.Param // that the means are for
	loads  int           // of their weights, when the first batch was added
}

// NewAccumulator returns an empty accumulator that steps with solver.
func NewAccumulator(solver gorgonia.Solver) *Accumulator { return &Accumulator{solver: solver} }

const (
	addName   = "nn.Accumulator.Add"
	flushName = "nn.Accumulator.Flush"
)

// Add takes in the gradients of one batch, and clears them as a solver's step does. A batch
// of weight 0 is passed over, whatever its gradients are. So is one that gives an error.
//
// Under mpirun, weight is that of this rank's part. If the graph has ops of package dist, such
// as its losses, on the way to the cost, each rank must call Add for every batch.
func (a *Accumulator) Add(model []gorgonia.ValueGrad, weight float64) error {
	if err := a.add(model, weight); err != nil {
		param.Discard(model...)
		return fmt.Errorf("%s: %w", addName, err)
	}
	return nil
}

func (a *Accumulator) add(model []gorgonia.ValueGrad, weight float64) error {
	params, err := a.list(model)
	if err = errors.Join(err, below("weight", weight, math.Inf(1))); err != nil {
		return err
	}
	// Where the graph makes one gradient of the ranks' parts, each counts as the whole batch does.
	joined, forked := param.CostAxes(params)
	whole := []float64{weight}
	if err := joined.With(forked.Without(combinedAlong(a.solver))...).Sum(addName, whole); err != nil {
		return err
	}
	params, err = param.List(model)
	switch {
	case err != nil && whole[0] > 0:
		return err
	case whole[0] == 0: // the machine need not have run
		return param.ClearGradients(params)
	}
	total := a.weight + whole[0]
	if err := below("the sum of the weights", total, math.Inf(1)); err != nil {
		return err
	}
	if err := a.prepare(params); err != nil {
		return err
	}
	for i, p := range params {
		if err := updateMean(a.means[i], a.weight/total, p, whole[0]/total); err != nil {
			a.Reset()
			return fmt.Errorf("%s: %w; the batches before it are dropped too", p.Name, err)
		}
	}
	a.weight, a.params, a.loads = total, params, param.Loads(params)
	return param.ClearGradients(params)
}

// list checks that model is that of the batches so far.
func (a *Accumulator) list(model []gorgonia.ValueGrad) ([]param.Param, error) {
	if a == nil || a.solver == nil {
		return nil, errors.New("it has no solver; give one to NewAccumulator")
	}
	if param.Loads(a.params) != a.loads {
		a.Reset()
	}
	params, err := param.ListWeights(model)
	if err == nil && a.weight > 0 && !slices.EqualFunc(params, a.params, param.Param.Is) {
		err = errors.New("the parameters are not those of the batches since the last Flush, in their order")
	}
	return params, err
}

// prepare gives each parameter a mean where its gradient is. One without a gradient keeps any that it has.
func (a *Accumulator) prepare(params []param.Param) (err error) {
	for len(a.means) < len(params) {
		a.means = append(a.means, nil)
	}
	for i, p := range params {
		mean, device := a.means[i], param.DeviceOf(p.Grad)
		if mean != nil && mean.Type == p.Spec.Type() && mean.Len == p.Spec.Len() && (p.Grad == nil || mean.device == device) {
			continue
		}
		if a.weight > 0 {
			return fmt.Errorf("the gradient of %s is on another device than in the batches since the last Flush", p.Name)
		}
		mean.release()
		if a.means[i], err = newStorage(device, p.Spec.Type(), p.Spec.Len()); err != nil {
			return fmt.Errorf("%s: %w", p.Name, err)
		}
	}
	return nil
}

// updateMean sets mean to keep·mean + take·gradient. With a keep of 0, the mean is not read.
func updateMean(mean *storage, keep float64, p param.Param, take float64) error {
	grad, err := p.Gradient()
	if err != nil {
		return err
	}
	c := kernel.Axpby{A: take, X: grad, Out: mean.Buffer}
	if keep > 0 {
		c.B, c.Y = keep, mean.Buffer
	}
	return param.Run(mean.device, addName, c)
}

// Flush steps on the weighted mean of the batches that were added, and starts afresh, even
// if the solver fails. With no weight, it does nothing. The solver is given, for each of model,
// a gorgonia.ValueGrad with the same name and weights, whose gradient is that mean.
//
// If the solver is from dist's DataParallel, the mean is over the batches of all its ranks.
// Each must call Flush, even if it has added nothing.
func (a *Accumulator) Flush(model []gorgonia.ValueGrad) error {
	if err := a.flush(model); err != nil {
		return fmt.Errorf("%s: %w", flushName, err)
	}
	return nil
}

func (a *Accumulator) flush(model []gorgonia.ValueGrad) error {
	params, err := a.list(model)
	if err != nil {
		return err
	}
	defer a.Reset()
	combined := combinedAlong(a.solver)
	joined, _ := param.CostAxes(params)
	averaged := combined.Without(joined)
	if a.weight == 0 && len(averaged) == 0 {
		return nil
	}
	if err := a.prepare(params); err != nil {
		return err
	}
	total, alike, err := a.weigh(averaged, a.means[:len(params)])
	if err != nil || total == 0 {
		return err
	}
	share := a.weight / total * float64(averaged.Size()) // the solver divides by their number
	standIns := make([]gorgonia.ValueGrad, len(params))
	for i, p := range params {
		if p.Grad, err = gradientOf(a.means[i], share, p, !alike); err != nil {
			return fmt.Errorf("%s: %w", p.Name, err)
		}
		standIns[i] = &param.Mean{Of: p, Weighed: combined}
	}
	return a.solver.Step(standIns)
}

// weigh adds up the weights of some ranks, and reports whether all have as many means on a device.
// One that has never added a batch has none there, and the ranks must exchange in one kind of memory.
func (a *Accumulator) weigh(ranks adapter.Axes, means []*storage) (total float64, alike bool, err error) {
	var onDevice float64
	for _, mean := range means {
		if mean.device != nil {
			onDevice++
		}
	}
	sums := []float64{a.weight, onDevice, onDevice * onDevice}
	if err := ranks.Sum(flushName, sums); err != nil {
		return 0, false, err
	}
	variance := float64(ranks.Size())*sums[2] - sums[1]*sums[1]
	return sums[0], variance == 0, below("the sum of the weights", sums[0], math.Inf(1))
}

// gradientOf multiplies mean by share, and returns it as a gradient for p.
func gradientOf(mean *storage, share float64, p param.Param, onHost bool) (_ gorgonia.Value, err error) {
	switch share {
	case 0: // whatever the memory holds
		err = param.Run(mean.device, flushName, kernel.Fill{Dst: mean.Buffer})
	case 1:
	default:
		err = param.Run(mean.device, flushName, kernel.Axpby{A: share, X: mean.Buffer, Out: mean.Buffer})
	}
	if err != nil {
		return nil, err
	}
	if mean.device != nil && !onHost {
		return &value.Resident{Spec: p.Spec, Device: mean.device, Buffer: mean.Buffer}, nil
	}
	host, err := mean.fetch()
	if err != nil {
		return nil, err
	}
	// Gorgonia's solvers want the weights and their gradient to be of one Go type.
	if _, isScalar := p.Weights.(gorgonia.Scalar); isScalar {
		return p.Spec.Wrap(host), nil
	}
	return p.Spec.Dense(host), nil
}

// Reset drops the batches that were added since the last step.
func (a *Accumulator) Reset() {
	if a != nil {
		a.weight, a.params, a.loads = 0, nil, 0
	}
}
