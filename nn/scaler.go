package nn

import (
	"errors"
	"fmt"
	"math"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/param"
	"github.com/fusegrad/fusegrad/internal/value"
)

// LossScaler keeps small float16 gradients from rounding to zero. It multiplies
// the loss by a factor, and divides the weights' gradients by that again before
// another solver sees them. If one has overflowed, it skips the step and halves
// the factor; after GrowthInterval good steps in a row it doubles the factor.
// Ranks that share or shard the weights skip the same steps.
// bfloat16 has the range of float32, and needs none of this.
type LossScaler struct {
	GrowthInterval int

	solver        gorgonia.Solver
	factor        float64
	nodes         gorgonia.Nodes // that hold the factor, one in each graph
	good, skipped int
}

var _ gorgonia.Solver = (*LossScaler)(nil)

// The factor stays a power of two, so that it changes no digit, within these bounds.
const (
	firstFactor = 1 << 16
	leastFactor = 1.0 / (1 << 24)
	mostFactor  = 1 << 48
)

// NewLossScaler wraps solver, with PyTorch's defaults: a factor of 65536 and an interval of 2000.
func NewLossScaler(solver gorgonia.Solver) *LossScaler {
	return &LossScaler{GrowthInterval: 2000, solver: solver, factor: firstFactor}
}

// Factor is what the next run multiplies the loss by.
func (s *LossScaler) Factor() float64 { return s.factor }

// Skipped counts the steps that changed no weight because a gradient was not finite.
func (s *LossScaler) Skipped() int { return s.skipped }

// Scale returns loss times the factor, to give to gorgonia.Grad in place of loss.
func (s *LossScaler) Scale(loss *Node) (*Node, error) {
	in, err := adapter.Describe("loss", loss)
	if err == nil && (!loss.IsScalar() || in.Dtype != tensor.Float32 && in.Dtype != tensor.Float64) {
		err = fmt.Errorf("loss is %v %v; want a float32 or float64 scalar", in.Dtype, []int(in.Shape))
	}
	if err = errors.Join(err, s.check()); err != nil {
		return nil, fmt.Errorf("nn.LossScaler: %w", err)
	}
	name := "loss scale"
	for len(loss.Graph().ByName(name)) > 0 {
		name += "'"
	}
	factor := gorgonia.NewScalar(loss.Graph(), in.Dtype, gorgonia.WithName(name))
	s.nodes = append(s.nodes, factor)
	if err := s.setFactor(s.factor); err != nil {
		return nil, err
	}
	return gorgonia.HadamardProd(factor, loss)
}

func (s *LossScaler) check() error {
	switch {
	case s.solver == nil:
		return errors.New("it has no solver; make it with NewLossScaler")
	case s.GrowthInterval < 1:
		return fmt.Errorf("GrowthInterval is %d; want 1 or more", s.GrowthInterval)
	default:
		return nil
	}
}

func (s *LossScaler) setFactor(factor float64) (err error) {
	s.factor = math.Min(math.Max(factor, leastFactor), mostFactor)
	for _, n := range s.nodes {
		spec := value.SpecOf(n)
		v := spec.NewHost()
		v.SetFloat(0, s.factor)
		err = errors.Join(err, gorgonia.Let(n, spec.Wrap(v)))
	}
	return err
}

// Step implements gorgonia.Solver.
func (s *LossScaler) Step(model []gorgonia.ValueGrad) error {
	if err := s.step(model); err != nil {
		param.Discard(model...)
		return fmt.Errorf("nn.LossScaler: %w", err)
	}
	return nil
}

func (s *LossScaler) step(model []gorgonia.ValueGrad) error {
	if err := s.check(); err != nil {
		return err
	}
	if len(s.nodes) == 0 {
		return errors.New("no loss was scaled; differentiate the result of Scale")
	}
	updates, err := param.List(model)
	if err != nil {
		return err
	}
	finite, err := rescale(updates, 1/s.factor)
	if err == nil {
		finite, err = holdsOnAll(param.Sharded(updates).With(combinedAlong(s.solver)...), "nn.LossScaler", finite)
	}
	if err != nil {
		return err
	}
	if !finite {
		s.good, s.skipped = 0, s.skipped+1
		return errors.Join(param.ClearGradients(updates), s.setFactor(s.factor/2))
	}
	if err := param.StepWith(s.solver, model, updates); err != nil {
		return err
	}
	s.good++
	if s.good < s.GrowthInterval {
		return nil
	}
	s.good = 0
	return s.setFactor(s.factor * 2)
}

// rescale multiplies each gradient by factor where it lives, once even if it is shared, and reports whether all are finite.
func rescale(params []param.Param, factor float64) (finite bool, err error) {
	nonFinite := kernel.NewHost(kernel.Int32, 1)
	err = param.Change(params, func(all []param.Gradients) (err error) {
		for _, g := range all {
			err = errors.Join(err, param.Run(g.Device, "nn.LossScaler", kernel.WithScratch(nonFinite.Bytes(), func(scratch kernel.Buffer) kernel.Call {
				flag := scratch.As(kernel.Int32)
				calls := kernel.Sequence{kernel.Upload(flag, nonFinite)}
				for _, b := range g.Buffers {
					calls = append(calls, kernel.Rescale{Factor: factor, X: b, NonFinite: flag})
				}
				return append(calls, kernel.Download(nonFinite, flag))
			})))
		}
		return err
	})
	return nonFinite.Index(0) == 0, err
}
