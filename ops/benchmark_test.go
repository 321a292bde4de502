package ops_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
)

const benchRows, benchWidth = 1024, 1024

// benchInputs makes the inputs of a benchmark, in one graph.
type benchInputs struct {
	g      *gorgonia.ExprGraph
	floats gorgonia.Nodes
}

// float is an input of elements in [0.5, 1.5).
func (in *benchInputs) float(shape ...int) *gorgonia.Node {
	name := gorgonia.WithName(fmt.Sprint("input ", len(in.floats)))
	n := gorgonia.NewTensor(in.g, tensor.Float32, len(shape), gorgonia.WithShape(shape...), gorgonia.WithInit(gorgonia.Uniform(0.5, 1.5)), name)
	in.floats = append(in.floats, n)
	return n
}

func (in *benchInputs) matrix() *gorgonia.Node { return in.float(benchRows, benchWidth) }

func (in *benchInputs) ids() *gorgonia.Node {
	ids := rand.New(rand.NewPCG(1, 2)).Perm(benchRows)
	return gorgonia.NodeFromAny(in.g, tensor.New(tensor.WithBacking(ids)), gorgonia.WithName("ids"))
}

// step times the forward and backward pass of an op, and of a sum that makes it a cost.
func step(b *testing.B, name string, build func(in *benchInputs) (*gorgonia.Node, error)) {
	b.Helper()
	b.Run(name, func(b *testing.B) {
		in := &benchInputs{g: gorgonia.NewGraph()}
		cost := gorgonia.Must(gorgonia.Sum(gorgonia.Must(build(in))))
		_, err := gorgonia.Grad(cost, in.floats...)
		require.NoError(b, err)
		vm, err := ops.NewMachine(in.g)
		require.NoError(b, err)
		b.SetBytes(benchRows * benchWidth * 4)
		b.ReportAllocs()
		for b.Loop() {
			vm.Reset()
			if err := vm.RunAll(); err != nil {
				b.Fatal(err)
			}
		}
		require.NoError(b, vm.Close())
	})
}

func BenchmarkUnary(b *testing.B) {
	for _, c := range []struct {
		name string
		op   func(*gorgonia.Node) (*gorgonia.Node, error)
	}{
		{"Neg", ops.Neg}, {"Abs", ops.Abs}, {"Square", ops.Square}, {"Sqrt", ops.Sqrt}, {"InverseSqrt", ops.InverseSqrt},
		{"Exp", ops.Exp}, {"Expm1", ops.Expm1}, {"Log", ops.Log}, {"Log1p", ops.Log1p}, {"Sin", ops.Sin}, {"Cos", ops.Cos},
		{"Tanh", ops.Tanh}, {"Sigmoid", ops.Sigmoid}, {"ReLU", ops.ReLU}, {"SiLU", ops.SiLU}, {"GELU", ops.GELU}, {"Softplus", ops.Softplus},
		{"GELUTanh", ops.GELUTanh},
		{"SparseMax", func(x *gorgonia.Node) (*gorgonia.Node, error) { return ops.SparseMax(x) }},
		{"Scale", func(x *gorgonia.Node) (*gorgonia.Node, error) { return ops.Scale(x, 2) }},
		{"Detach", func(x *gorgonia.Node) (*gorgonia.Node, error) { return ops.Mul(x, gorgonia.Must(ops.Detach(x))) }},
	} {
		step(b, c.name, func(in *benchInputs) (*gorgonia.Node, error) { return c.op(in.matrix()) })
	}
}

func BenchmarkBinary(b *testing.B) {
	for _, c := range []struct {
		name string
		op   func(a, b *gorgonia.Node) (*gorgonia.Node, error)
	}{{"Add", ops.Add}, {"Sub", ops.Sub}, {"Mul", ops.Mul}, {"Div", ops.Div}} {
		step(b, c.name, func(in *benchInputs) (*gorgonia.Node, error) { return c.op(in.matrix(), in.matrix()) })
		step(b, c.name+"Row", func(in *benchInputs) (*gorgonia.Node, error) { return c.op(in.matrix(), in.float(benchWidth)) })
	}
}

func BenchmarkGated(b *testing.B) {
	step(b, "GeGLU", func(in *benchInputs) (*gorgonia.Node, error) { return ops.GeGLU(in.matrix(), in.matrix()) })
	step(b, "GeGLUTanh", func(in *benchInputs) (*gorgonia.Node, error) { return ops.GeGLUTanh(in.matrix(), in.matrix()) })
}

func BenchmarkRotaryAt(b *testing.B) {
	frequencies, err := ops.PlainFrequencies(64, 1e4)
	require.NoError(b, err)
	for name, opts := range map[string][]ops.RotaryOption{"Halves": nil, "Interleaved": {ops.WithInterleaved()}} {
		step(b, name, func(in *benchInputs) (*gorgonia.Node, error) {
			return ops.RotaryAt(in.float(1, benchWidth/64, benchRows, 64), in.ids(), gorgonia.NewConstant(tensor.New(tensor.WithBacking(frequencies))), opts...)
		})
	}
}

func BenchmarkLinear(b *testing.B) {
	step(b, "Bias", func(in *benchInputs) (*gorgonia.Node, error) {
		return ops.Linear(in.matrix(), in.float(256, benchWidth), in.float(256))
	})
}

func BenchmarkSelection(b *testing.B) {
	step(b, "Embedding", func(in *benchInputs) (*gorgonia.Node, error) { return ops.Embedding(in.matrix(), in.ids()) })
	step(b, "Gather", func(in *benchInputs) (*gorgonia.Node, error) { return ops.Gather(in.matrix(), 1, in.ids()) })
	step(b, "Slice", func(in *benchInputs) (*gorgonia.Node, error) { return ops.Slice(in.matrix(), 1, 0, benchWidth/2) })
	step(b, "Concat", func(in *benchInputs) (*gorgonia.Node, error) { return ops.Concat(1, in.matrix(), in.matrix()) })
	step(b, "TopK", func(in *benchInputs) (*gorgonia.Node, error) {
		values, _, err := ops.TopK(in.matrix(), 8, 1)
		return values, err
	})
}
