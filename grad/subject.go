package grad

import (
	"errors"
	"fmt"
	"math/rand/v2"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/ops/half"
)

// input is a packed copy of an Input.
type input struct {
	value.Spec
	data  kernel.Buffer
	fixed bool
}

func newInput(in Input) (input, error) {
	if in.Value == nil {
		return input{}, errors.New("is nil")
	}
	spec := value.Spec{Dtype: in.Value.Dtype(), Shape: in.Value.Shape().Clone()}
	if spec.Type() == 0 {
		return input{}, fmt.Errorf("has type %v, which is not supported", spec.Dtype)
	}
	data, err := spec.Read(in.Value, new(kernel.Buffer))
	return input{spec, data, in.Fixed || !spec.Type().IsFloat()}, err
}

func (in input) clone() input {
	data := in.NewHost()
	copy(kernel.Elements[byte](data), kernel.Elements[byte](in.data))
	return input{in.Spec, data, in.fixed}
}

func floatInput(dt tensor.Dtype, shape tensor.Shape, values []float64, fixed bool) input {
	spec := value.Spec{Dtype: dt, Shape: shape}
	in := input{spec, spec.NewHost(), fixed}
	for i, v := range values {
		in.data.SetFloat(i, v)
	}
	return in
}

func floats(b kernel.Buffer) []float64 {
	values := make([]float64, b.Len)
	for i := range values {
		values[i] = b.Float(i)
	}
	return values
}

func widened(inputs []input) []input {
	wide := make([]input, len(inputs))
	for i, in := range inputs {
		wide[i] = in
		if in.Type().IsFloat() {
			wide[i] = floatInput(tensor.Float64, in.Shape, floats(in.data), in.fixed)
		}
	}
	return wide
}

// node gives g its own copy, which an op that works in place may use up.
func (in input) node(g *gorgonia.ExprGraph, name string) *gorgonia.Node {
	return gorgonia.NewTensor(g, in.Dtype, len(in.Shape),
		gorgonia.WithShape(in.Shape...), gorgonia.WithName(name), gorgonia.WithValue(in.Wrap(in.clone().data)))
}

// subject is a function with the inputs to evaluate it at.
type subject struct {
	build      Func
	inputs     []input
	newMachine func(*gorgonia.ExprGraph) (gorgonia.VM, error)
}

func (s subject) differentiable() (indices []int) {
	for i, in := range s.inputs {
		if !in.fixed {
			indices = append(indices, i)
		}
	}
	return indices
}

// precision is the coarsest type among the inputs that have gradients.
func (s subject) precision() tensor.Dtype {
	dt := tensor.Float64
	for _, i := range s.differentiable() {
		if ToleranceFor(s.inputs[i].Dtype).Relative > ToleranceFor(dt).Relative {
			dt = s.inputs[i].Dtype
		}
	}
	return dt
}

func (s subject) graph() (nodes gorgonia.Nodes, output *gorgonia.Node, err error) {
	g := gorgonia.NewGraph()
	for i, in := range s.inputs {
		nodes = append(nodes, in.node(g, fmt.Sprint("input ", i)))
	}
	if output, err = s.build(nodes...); err != nil {
		return nil, nil, err
	}
	if output == nil || output.Type() == nil || !value.SpecOf(output).Type().IsFloat() {
		return nil, nil, errors.New("it gave no floating-point output")
	}
	return nodes, output, nil
}

func (s subject) machine(g *gorgonia.ExprGraph) (gorgonia.VM, error) {
	native.SeparateHashes(g)
	if s.newMachine != nil {
		return s.newMachine(g)
	}
	return half.NewTapeMachine(g)
}

// evaluation is a subject's output and gradients under one upstream gradient.
type evaluation struct {
	output, upstream []float64
	grads            map[int][]float64
}

// differentiate uses the given upstream gradient, or draws one if that is nil.
func (s subject) differentiate(random *rand.Rand, upstream []float64) (e evaluation, err error) {
	nodes, output, err := s.graph()
	if err != nil {
		return e, err
	}
	spec := value.SpecOf(output)
	if err := kernel.FitsHost(kernel.Float64, spec.Shape...); err != nil {
		return e, fmt.Errorf("its output: %w", err)
	}
	if upstream == nil {
		for range spec.Len() {
			upstream = append(upstream, random.NormFloat64())
		}
	} else if len(upstream) != spec.Len() {
		return e, fmt.Errorf("its output has %d elements, and the op's has %d", spec.Len(), len(upstream))
	}
	seed := floatInput(spec.Dtype, spec.Shape, upstream, true)
	e.upstream, e.grads = floats(seed.data), map[int][]float64{}

	watched := gorgonia.Nodes{output}
	for _, i := range s.differentiable() {
		watched = append(watched, nodes[i])
	}
	values := make([]gorgonia.Value, len(watched))
	gorgonia.Read(output, &values[0])
	grads, err := gorgonia.Backpropagate(watched[:1], gorgonia.Nodes{seed.node(output.Graph(), "upstream")}, watched[1:])
	if err != nil {
		return e, err
	}
	vm, err := s.machine(output.Graph())
	if err != nil {
		return e, err
	}
	defer func() { err = errors.Join(err, vm.Close()) }()
	if err := vm.RunAll(); err != nil {
		return e, err
	}
	if e.output, err = read(output, values[0]); err != nil {
		return e, err
	}
	for at, i := range s.differentiable() {
		if e.grads[i], err = read(nodes[i], grads[at].Value()); err != nil {
			return e, err
		}
	}
	return e, nil
}

func read(like *gorgonia.Node, v gorgonia.Value) ([]float64, error) {
	data, err := value.SpecOf(like).Read(v, new(kernel.Buffer))
	if err != nil {
		return nil, fmt.Errorf("the value for %s %w", like.Name(), err)
	}
	return floats(data), nil
}
