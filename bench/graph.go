package main

import (
	"math/rand/v2"

	"gonum.org/v1/gonum/blas/gonum"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// graph is a workload as a Gorgonia graph, with random inputs.
type graph struct {
	*gorgonia.ExprGraph
	workload
	random    *rand.Rand
	variables gorgonia.Nodes // the inputs that get gradients
	tensors   gorgonia.Nodes // the inputs, and the output unless it is a scalar
	deviation float64        // of the next variable
	blas      gorgonia.BLAS
	output    *node
	rewritten bool
	usedUp    *node // an input that each run overwrites
}

func newGraph(w workload, build func(*graph) (*node, error)) (*graph, error) {
	g := &graph{ExprGraph: gorgonia.NewGraph(), workload: w, deviation: 1, blas: gonum.Implementation{}, random: rand.New(rand.NewPCG(1, 2))}
	y, err := build(g)
	if err != nil {
		return nil, err
	}
	g.output = y
	if !y.IsScalar() {
		g.tensors = append(g.tensors, y)
	}
	switch {
	case !w.Backward:
	case y.IsScalar():
		_, err = gorgonia.Grad(y, g.variables...)
	default:
		upstream := g.input("upstream", g.normal(y.Dtype(), y.Shape()))
		_, err = gorgonia.Backpropagate(gorgonia.Nodes{y}, gorgonia.Nodes{upstream}, g.variables)
	}
	return g, err
}

func (g *graph) dtype() tensor.Dtype { return dtypes[g.Dtype] }

func (g *graph) axis() int { return (g.Axis + len(g.Shape)) % len(g.Shape) }

func (g *graph) input(name string, v gorgonia.Value) *node {
	n := gorgonia.NewTensor(g.ExprGraph, v.Dtype(), v.Shape().Dims(),
		gorgonia.WithShape(v.Shape()...), gorgonia.WithName(name), gorgonia.WithValue(v))
	g.tensors = append(g.tensors, n)
	return n
}

func (g *graph) variable(name string, shape ...int) *node {
	n := g.input(name, g.normal(g.dtype(), shape))
	g.variables = append(g.variables, n)
	return n
}

// normal repeats a prime number of draws, since drawing gigabytes would take minutes.
func (g *graph) normal(dt tensor.Dtype, shape tensor.Shape) gorgonia.Value {
	const draws = 1_000_003
	spec := value.Spec{Dtype: dt, Shape: shape}
	data := spec.NewHost()
	for i := range min(draws, data.Len) {
		data.SetFloat(i, g.deviation*g.random.NormFloat64())
	}
	bytes, period := kernel.Elements[byte](data), draws*data.Type.Size()
	parallel.For((len(bytes)-1)/period, func(i int) { copy(bytes[(i+1)*period:], bytes[:period]) })
	return spec.Wrap(data)
}

func (g *graph) labels() []int {
	labels := make([]int, g.Shape[0])
	for i := range labels {
		labels[i] = g.random.IntN(g.Shape[len(g.Shape)-1])
	}
	return labels
}

func (g *graph) teacher() *node { return g.input("teacher", g.normal(g.dtype(), g.Shape)) }
