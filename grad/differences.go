package grad

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// probesPerInput is how many elements get a difference of their own. One more,
// along a random direction, covers all the others at once.
const probesPerInput = 12

// prober evaluates upstream·f near a subject's inputs.
type prober struct {
	subject
	nodes    gorgonia.Nodes
	output   *gorgonia.Node
	value    gorgonia.Value
	vm       gorgonia.VM
	upstream []float64

	step, epsilon, relative float64
}

// finiteDifferences compares got's gradients, computed in type precision, with the slopes of s.
func (s subject) finiteDifferences(got evaluation, precision tensor.Dtype, random *rand.Rand) (report Report, err error) {
	p := &prober{subject: s, upstream: got.upstream, step: 1e-5, epsilon: 0x1p-52, relative: 1e-6}
	if s.precision() != tensor.Float64 {
		p.step, p.epsilon, p.relative = 1e-2, 0x1p-23, 1e-2
	}
	p.relative = max(p.relative, 2*ToleranceFor(precision).OfLargest)
	if p.nodes, p.output, err = s.graph(); err != nil {
		return nil, err
	}
	gorgonia.Read(p.output, &p.value)
	if p.vm, err = s.machine(p.output.Graph()); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, p.vm.Close()) }()

	for _, i := range s.differentiable() {
		findings, err := p.probe(i, got.grads[i], random)
		if err != nil {
			return nil, fmt.Errorf("finite differences: %w", err)
		}
		report = append(report, findings.Worst())
	}
	return report, nil
}

func (p *prober) probe(i int, grad []float64, random *rand.Rand) (findings Report, err error) {
	what := fmt.Sprintf("gradient of input %d against finite differences", i)
	largest, at := 0.0, 0
	for j, g := range grad {
		if math.IsNaN(g) {
			return Report{{what, j, g, 0, math.Inf(1)}}, nil
		}
		if math.Abs(g) > largest {
			largest, at = math.Abs(g), j
		}
	}
	for _, element := range append(random.Perm(len(grad))[:min(len(grad), probesPerInput)], at, -1) {
		direction := make([]float64, len(grad))
		if element >= 0 {
			direction[element] = 1
		} else {
			for j := range direction {
				direction[j] = float64(2*random.IntN(2) - 1)
			}
		}
		slope, noise, taken, err := p.slope(i, direction)
		if err != nil {
			return nil, err
		}
		predicted, squares := 0.0, largest*largest
		for j, d := range taken {
			predicted, squares = predicted+grad[j]*d, squares+grad[j]*d*grad[j]*d
		}
		allowed := p.relative*math.Sqrt(squares) + noise
		finding := Finding{what, element, predicted, slope, excess(predicted, slope, allowed)}
		if math.IsNaN(slope) {
			finding.Excess = math.Inf(1)
		}
		findings = append(findings, finding)
	}
	return findings, nil
}

// slope is the central difference along direction, with a bound on its rounding
// error, and the direction as the input's type could represent it.
func (p *prober) slope(i int, direction []float64) (slope, noise float64, taken []float64, err error) {
	var moved [2]input
	var outputs [2][]float64
	for side, sign := range []float64{1, -1} {
		moved[side] = p.inputs[i].clone()
		for j, d := range direction {
			moved[side].data.SetFloat(j, moved[side].data.Float(j)+sign*p.step*d)
		}
		if outputs[side], err = p.evaluate(i, moved[side]); err != nil {
			return 0, 0, nil, err
		}
	}
	taken = make([]float64, len(direction))
	for j := range taken {
		if high, low := moved[0].data.Float(j), moved[1].data.Float(j); high != low {
			taken[j] = (high - low) / (2 * p.step)
		}
	}
	var magnitude, fallback float64
	for j, u := range p.upstream {
		high, low := outputs[0][j], outputs[1][j]
		if high != low {
			slope, magnitude = slope+u*(high-low), magnitude+math.Abs(u*high)
		} else if !math.IsInf(high, 0) {
			fallback = max(fallback, math.Abs(u*high))
		}
	}
	const roundings = 8
	return slope / (2 * p.step), roundings * p.epsilon * (magnitude + fallback) / p.step, taken, nil
}

func (p *prober) evaluate(changed int, to input) ([]float64, error) {
	for i, in := range p.inputs {
		if i == changed {
			in = to
		}
		if err := gorgonia.Let(p.nodes[i], in.Wrap(in.clone().data)); err != nil {
			return nil, err
		}
	}
	p.value = nil
	p.vm.Reset()
	if err := p.vm.RunAll(); err != nil {
		return nil, err
	}
	return read(p.output, p.value)
}
