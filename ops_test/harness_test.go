package ops_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/ops"
)

type node = gorgonia.Node

var (
	must       = func(n *node, err error) *node { return gorgonia.Must(n, err) }
	inf, nan   = math.Inf(1), math.NaN()
	floatTypes = []tensor.Dtype{tensor.Float32, tensor.Float64}
)

func seeded(seed int) *rand.Rand { return rand.New(rand.NewPCG(uint64(seed), 7)) }

func normals(r *rand.Rand, n int, deviation float64) []float64 {
	values := make([]float64, n)
	for i := range values {
		values[i] = deviation * r.NormFloat64()
	}
	return values
}

func repeated(v float64, n int) []float64 {
	values := make([]float64, n)
	for i := range values {
		values[i] = v
	}
	return values
}

// valueOf rounds values to dt. With no shape it gives a scalar.
func valueOf(dt tensor.Dtype, values []float64, shape ...int) gorgonia.Value {
	spec := value.Spec{Dtype: dt, Shape: shape}
	b := spec.NewHost()
	for i, v := range values {
		b.SetFloat(i, v)
	}
	return spec.Wrap(b)
}

func randomValue(r *rand.Rand, dt tensor.Dtype, deviation float64, shape ...int) gorgonia.Value {
	return valueOf(dt, normals(r, kernel.Product(shape), deviation), shape...)
}

func labelsOf[I int | int32 | int64](labels []I, shape ...int) gorgonia.Value {
	return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(labels))
}

func packed(v gorgonia.Value) kernel.Buffer {
	if r, ok := v.(*value.Resident); ok {
		host, err := r.Fetch()
		if err != nil {
			panic(err)
		}
		v = host
	}
	b, err := value.Spec{Dtype: v.Dtype(), Shape: v.Shape()}.Read(v, new(kernel.Buffer))
	if err != nil {
		panic(err)
	}
	return b
}

func floatsIn(b kernel.Buffer) []float64 {
	values := make([]float64, b.Len)
	for i := range values {
		values[i] = b.Float(i)
	}
	return values
}

func floats(v gorgonia.Value) []float64 { return floatsIn(packed(v)) }

func clone(v gorgonia.Value) gorgonia.Value {
	c, err := gorgonia.CloneValue(v)
	if err != nil {
		panic(err)
	}
	return c
}

func leaf(g *gorgonia.ExprGraph, name string, v gorgonia.Value) *node {
	return gorgonia.NewTensor(g, v.Dtype(), v.Shape().Dims(), gorgonia.WithShape(v.Shape()...), gorgonia.WithName(name), gorgonia.WithValue(v))
}

func requireClose(t *testing.T, what string, dt tensor.Dtype, got, want []float64) {
	t.Helper()
	finding := grad.Compare(what, got, want, grad.ToleranceFor(dt))
	require.True(t, finding.OK(), finding.String())
}

// trial is a graph to run forward and backward.
type trial struct {
	inputs []gorgonia.Value
	wrt    int // how many of the inputs get gradients; 0 means the first alone
	build  func(in []*node) []*node
	// upstream has the gradient of each output that has one. If it is nil, the first output is the cost.
	upstream [][]float64
	once     bool // skip the run that checks that nothing is left over from an earlier one
}

type outcome struct{ outputs, grads []gorgonia.Value }

func one(build func(x *node) (*node, error)) func([]*node) []*node {
	return func(in []*node) []*node { return []*node{must(build(in[0]))} }
}

func (c trial) cost(outputs []*node) (cost *node) {
	if c.upstream == nil {
		return outputs[0]
	}
	for i, u := range c.upstream {
		y, shape := outputs[i], []int(nil)
		if !y.IsScalar() {
			shape = []int{len(u)}
			y = must(ops.Reshape(y, shape))
		}
		weights := leaf(y.Graph(), fmt.Sprint("upstream ", i), valueOf(y.Dtype(), u, shape...))
		if term := must(gorgonia.Sum(must(gorgonia.HadamardProd(weights, y)))); cost == nil {
			cost = term
		} else {
			cost = must(gorgonia.Add(cost, term))
		}
	}
	return cost
}

func (c trial) run(t *testing.T, b backend) outcome {
	t.Helper()
	o, err := c.try(t, b)
	require.NoError(t, err)
	return o
}

// try runs the graph on halved inputs, and then on the real ones.
func (c trial) try(t *testing.T, b backend) (o outcome, err error) {
	t.Helper()
	g := gorgonia.NewGraph()
	var in gorgonia.Nodes
	for i, v := range c.inputs {
		in = append(in, leaf(g, fmt.Sprint("input ", i), v))
	}
	outputs, params := c.build(in), in[:max(c.wrt, 1)]
	cost := c.cost(outputs)
	o.outputs = make([]gorgonia.Value, len(outputs))
	for i, y := range outputs {
		gorgonia.Read(y, &o.outputs[i])
	}
	if !b.lisp {
		_, err := gorgonia.Grad(cost, params...)
		require.NoError(t, err)
	}
	require.NoError(t, grad.CheckHashes(g))
	vm := b.start(t, g, params)
	defer func() { require.NoError(t, vm.Close()) }()

	if !c.once && !b.lisp {
		halved := floats(c.inputs[0])
		for i := range halved {
			halved[i] /= 2
		}
		require.NoError(t, gorgonia.Let(in[0], valueOf(in[0].Dtype(), halved, in[0].Shape()...)))
		if err := vm.RunAll(); err != nil {
			return o, err
		}
		vm.Reset()
		for _, p := range params {
			if total, err := p.Grad(); err == nil && b.accumulates {
				clear(kernel.Elements[byte](value.Storage(total)))
			}
		}
		require.NoError(t, gorgonia.Let(in[0], c.inputs[0]))
	}
	if err := vm.RunAll(); err != nil {
		return o, err
	}
	for _, p := range params {
		v, err := p.Grad()
		require.NoError(t, err)
		o.grads = append(o.grads, v)
	}
	return o, nil
}

// checkGradient compares an op with the native graph and with finite differences.
func checkGradient(t *testing.T, b backend, op, reference grad.Func, inputs ...grad.Input) {
	t.Helper()
	_, err := grad.Check(grad.Case{
		Op: op, Reference: reference, Inputs: inputs, Seed: 3,
		NewMachine: func(g *gorgonia.ExprGraph) (gorgonia.VM, error) { return b.start(t, g, nil), nil },
	})
	require.NoError(t, err)
}

func varied(v gorgonia.Value) grad.Input { return grad.Input{Value: v.(tensor.Tensor)} }

func fixed(v gorgonia.Value) grad.Input { return grad.Input{Value: v.(tensor.Tensor), Fixed: true} }
