package ops_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

type node = gorgonia.Node

var (
	must       = func(n *node, err error) *node { return gorgonia.Must(n, err) }
	inf, nan   = math.Inf(1), math.NaN()
	floatTypes = []tensor.Dtype{tensor.Float32, tensor.Float64}
	halfTypes  = []tensor.Dtype{half.Float16, half.BFloat16}
	allTypes   = slices.Concat(floatTypes, halfTypes)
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
	return get(value.Spec{Dtype: v.Dtype(), Shape: v.Shape()}.Fetch(v))
}

// section is some elements of v, which may be too large to fetch whole.
func section(v gorgonia.Value, start, n int) kernel.Buffer {
	r, onDevice := v.(*value.Resident)
	if !onDevice {
		return packed(v).Slice(start, n)
	}
	return packed(&value.Resident{Spec: value.Spec{Dtype: v.Dtype(), Shape: tensor.Shape{n}}, Device: r.Device, Buffer: r.Buffer.Slice(start, n)})
}

func isHalf(dt tensor.Dtype) bool { return value.TypeOf(dt).IsHalf() }

// rounded is values as type dt holds them.
func rounded(dt tensor.Dtype, values []float64) []float64 {
	return floats(valueOf(dt, values, len(values)))
}

// ulp is the gap between the values of half type dt around v.
func ulp(dt tensor.Dtype, v float64) float64 {
	digits, leastExponent := 11, -13
	if dt == half.BFloat16 {
		digits, leastExponent = 8, -125
	}
	_, exponent := math.Frexp(v)
	if v == 0 {
		exponent = leastExponent
	}
	return math.Ldexp(1, max(exponent, leastExponent)-digits)
}

func largest(values []float64) (top float64) {
	for _, v := range values {
		if a := math.Abs(v); a > top && a < inf {
			top = a
		}
	}
	return top
}

// requireWithin holds each element to an error of its own.
func requireWithin(t *testing.T, what string, got, want []float64, allowed func(i int) float64) {
	t.Helper()
	require.Len(t, got, len(want))
	for i, w := range want {
		if g := got[i]; g != w && !(math.IsNaN(g) && math.IsNaN(w)) && !(math.Abs(g-w) <= allowed(i) && !math.IsInf(w, 0)) {
			require.Failf(t, "out of tolerance", "%s, element %d: got %v, want %v within %v", what, i, g, w, allowed(i))
		}
	}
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
	plan     ops.Plan // forced on the first output
	offline  bool
	// inspect, if set, sees the outcome while the machine is open, and gradients then stay on a GPU.
	inspect func(outcome)
	once    bool // skip the run that checks that nothing is left over from an earlier one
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
		y, shape := must(ops.Cast(outputs[i], value.Compute(outputs[i].Dtype()))), []int(nil)
		if !y.IsScalar() {
			shape = []int{len(u)}
			y = must(ops.Reshape(y, shape))
		}
		weights := leaf(y.Graph(), fmt.Sprint("upstream ", i), valueOf(y.Dtype(), u, shape...))
		term := must(gorgonia.Sum(must(gorgonia.HadamardProd(weights, y))))
		if cost == nil {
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
	c.inputs = slices.Clone(c.inputs)
	for i, v := range c.inputs {
		if b.disguise != nil {
			v = b.disguise(v)
			c.inputs[i] = v
		}
		in = append(in, leaf(g, fmt.Sprint("input ", i), v))
	}
	outputs, params := c.build(in), in[:max(c.wrt, 1)]
	if c.plan != ops.PlanAuto {
		require.NoError(t, ops.ForcePlan(outputs[0], c.plan))
	}
	if c.offline {
		require.NoError(t, ops.DisableOnline(g))
	}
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
	var vm gorgonia.VM
	if c.inspect != nil {
		vm = b.startKeeping(t, g, params[0].Deriv())
	} else {
		vm = b.start(t, g, params)
	}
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
	if c.inspect != nil {
		c.inspect(o)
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

func allVaried(values []gorgonia.Value) (inputs []grad.Input) {
	for _, v := range values {
		inputs = append(inputs, varied(v))
	}
	return inputs
}
