package grad_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad"
	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/ops"
)

type node = gorgonia.Node

func inputs[T float32 | float64](values ...T) []grad.Input {
	return []grad.Input{{Value: tensor.New(tensor.WithShape(2, len(values)/2), tensor.WithBacking(values))}}
}

func reference(in ...*node) (*node, error) { return native.SoftMax(in[0], 1) }

// faultySoftMax is right going forward. fault spoils its gradient.
func faultySoftMax(fault func(dx kernel.Buffer) kernel.Call) grad.Func {
	return func(in ...*node) (*node, error) {
		lines := kernel.Along(in[0].Shape(), 1)
		return adapter.Apply(adapter.Def{
			Name: "faulty", Dtype: in[0].Dtype(), Shape: in[0].Shape(),
			Forward: func(a adapter.Args) kernel.Call { return kernel.SoftMax{Lines: lines, Scale: 1, X: a.In[0], Y: a.Out} },
			Grads: []adapter.Grad{{Output: true, Kernel: func(a adapter.Args) kernel.Call {
				return kernel.Sequence{kernel.SoftMaxGrad{Lines: lines, Scale: 1, Y: a.Out, DY: a.Upstream, DX: a.Grad}, fault(a.Grad)}
			}}},
		}, in[0])
	}
}

func TestCheckFindsAWrongGradient(t *testing.T) {
	for name, c := range map[string]struct {
		fault   func(dx kernel.Buffer) kernel.Call
		element int
	}{
		"none":        {func(kernel.Buffer) kernel.Call { return kernel.Sequence{} }, 0},
		"all zeros":   {func(dx kernel.Buffer) kernel.Call { return kernel.Fill{Dst: dx} }, -1},
		"one element": {func(dx kernel.Buffer) kernel.Call { return kernel.Fill{Dst: dx.Slice(4, 1)} }, 4},
		"NaN":         {func(dx kernel.Buffer) kernel.Call { return kernel.Fill{Dst: dx.Slice(2, 1), Value: math.NaN()} }, 2},
	} {
		for _, in := range [][]grad.Input{inputs[float32](1, 2, 0, -1, 0.5, 1), inputs[float64](1, 2, 0, -1, 0.5, 1)} {
			for _, ref := range []grad.Func{reference, nil} {
				report, err := grad.Check(grad.Case{Op: faultySoftMax(c.fault), Reference: ref, Inputs: in})
				if name == "none" {
					require.NoError(t, err)
					continue
				}
				require.ErrorIs(t, err, grad.ErrMismatch, name)
				if ref != nil && c.element >= 0 {
					require.Equal(t, c.element, report[1].Index, name)
				}
			}
		}
	}
}

func TestCheckFindsAWrongValue(t *testing.T) {
	report, err := grad.Check(grad.Case{
		Op: func(in ...*node) (*node, error) { return gorgonia.SoftMax(in[0]) }, Reference: reference,
		Inputs: inputs[float32](200, 0, 0, 0),
	})
	require.ErrorIs(t, err, grad.ErrMismatch)
	require.True(t, math.IsNaN(report[0].Got), "Gorgonia's SoftMax gives NaN here")
}

func TestCheckFindsGorgoniasWrongInverseSqrt(t *testing.T) {
	_, err := grad.Check(grad.Case{
		Op: func(in ...*node) (*node, error) { return gorgonia.InverseSqrt(in[0]) }, Inputs: inputs[float64](1, 2, 3, 4),
	})
	require.ErrorContains(t, err, "against finite differences")
}

func TestCheckReportsABadCase(t *testing.T) {
	for message, c := range map[string]grad.Case{
		"the case has no Op":      {},
		"no input has a gradient": {Op: reference},
		"input 0 is nil":          {Op: reference, Inputs: []grad.Input{{}}},
		"index out of range":      {Op: func(in ...*node) (*node, error) { return in[1], nil }, Inputs: inputs[float64](1, 2)},
	} {
		_, err := grad.Check(c)
		require.ErrorContains(t, err, message)
		require.NotErrorIs(t, err, grad.ErrMismatch)
	}
}

func TestCompareDoesNotPassZerosForSmallNumbers(t *testing.T) {
	tolerance := grad.ToleranceFor(tensor.Float32)
	require.False(t, grad.Compare("", []float64{0, 0}, []float64{1e-7, 2e-7}, tolerance).OK())
	require.False(t, grad.Compare("", []float64{1}, []float64{math.NaN()}, tolerance).OK())
	require.False(t, grad.Compare("", []float64{1}, []float64{math.Inf(1)}, tolerance).OK())
	require.False(t, grad.Compare("", []float64{1}, []float64{1, 1}, tolerance).OK())
	require.True(t, grad.Compare("", []float64{math.NaN(), 1 + 1e-6}, []float64{math.NaN(), 1}, tolerance).OK())
}

func TestCheckHashesFindsACollision(t *testing.T) {
	scalar := func(g *gorgonia.ExprGraph, i int) *node {
		return gorgonia.NewScalar(g, tensor.Float32, gorgonia.WithName(fmt.Sprintf("%x", uint64(i)*0x9e3779b97f4a7c15)))
	}
	seen := map[uint32]int{}
	for i := 0; ; i++ {
		g := gorgonia.NewGraph()
		hash := scalar(g, i).Hashcode()
		if other, collides := seen[hash]; collides {
			require.NoError(t, grad.CheckHashes(g))
			scalar(g, other)
			require.ErrorContains(t, grad.CheckHashes(g), "have the same hash")
			return
		}
		seen[hash] = i
	}
}

func ExampleCheck() {
	x := tensor.New(tensor.WithShape(2, 3), tensor.WithBacking([]float32{1, 2, 3, 200, 0, -1}))
	report, err := grad.Check(grad.Case{
		Op:        func(in ...*gorgonia.Node) (*gorgonia.Node, error) { return ops.LogSoftMax(in[0]) },
		Reference: func(in ...*gorgonia.Node) (*gorgonia.Node, error) { return native.LogSoftMax(in[0], -1) },
		Inputs:    []grad.Input{{Value: x}},
	})
	for _, finding := range report {
		fmt.Println(finding.What, finding.OK())
	}
	fmt.Println(err)
	// Output:
	// value against the reference true
	// gradient of input 0 against the reference true
	// gradient of input 0 against finite differences true
	// <nil>
}
