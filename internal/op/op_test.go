package op_test

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/ops/half"
)

func input(g *gorgonia.ExprGraph, name string, shape ...int) *gorgonia.Node {
	return gorgonia.NewTensor(g, tensor.Float32, len(shape), gorgonia.WithShape(shape...), gorgonia.WithName(name))
}

func TestEqualOpsAreOneNodeAndOthersAreNot(t *testing.T) {
	x := input(gorgonia.NewGraph(), "x", 3, 3)
	apply := func(o adapter.Op) *gorgonia.Node { return gorgonia.Must(adapter.ApplyAs("f", o, x)) }
	nodes := map[*gorgonia.Node]bool{}
	for _, o := range []adapter.Op{
		op.Exp{}, op.Log{}, op.Scale{}, op.Scale{Factor: math.Copysign(0, -1)}, op.Scale{Factor: 1}, op.Scale{Factor: math.Nextafter(1, 2)},
		op.SoftMax{}, op.SoftMax{Axis: 1}, op.SoftMax{Min: true}, op.SoftMax{Log: true},
		op.Cast{To: half.Float16}, op.Cast{To: half.BFloat16},
		op.ScaledSoftMax{}, op.ScaledLogSoftMax{}, op.ScaledSoftMax{Masking: op.Masking{Causal: op.TopLeft}},
		op.Slice{End: 2}, op.Slice{Start: 1, End: 3},
	} {
		n := apply(o)
		require.False(t, nodes[n], "%#v is merged with an earlier op", o)
		nodes[n] = true
		require.Same(t, n, apply(o))
		require.Equal(t, o, adapter.OpOf(n))
	}
	require.Same(t, apply(op.SoftMax{Axis: 1}), apply(op.SoftMax{Axis: -1}))
	require.Nil(t, adapter.OpOf(x))
	require.Nil(t, adapter.OpOf(gorgonia.Must(gorgonia.Exp(x))))
}

func TestALabelHasTheAttributesThatAreSet(t *testing.T) {
	x := input(gorgonia.NewGraph(), "x", 2, 3)
	for label, o := range map[string]adapter.Op{
		"ops.Exp{}":                                       op.Exp{},
		"ops.LogSoftMax:SoftMax{Axis:1 Log}":              op.SoftMax{Axis: -1, Log: true},
		"ops.Reshape{To:[3 2]}":                           op.Reshape{To: []int{3, -1}},
		"ops.Cast{To:float64}":                            op.Cast{To: tensor.Float64},
		"ops.ScaledSoftMax{Scale:0.5 Masking:{Causal:1}}": op.ScaledSoftMax{Scale: 0.5, Masking: op.Masking{Causal: op.TopLeft}},
	} {
		require.Equal(t, label, gorgonia.Must(adapter.ApplyOp(o, x)).Op().String())
	}
}

type withClosure struct {
	op.Exp
	F func()
}

type withHiddenField struct {
	op.Exp
	factor float64
}

func TestAnOpThatCannotBeComparedIsRefused(t *testing.T) {
	x := input(gorgonia.NewGraph(), "x", 2)
	_, err := adapter.ApplyOp(withClosure{}, x)
	require.ErrorContains(t, err, "is not plain data: F: a func() cannot be compared")
	_, err = adapter.ApplyOp(withHiddenField{factor: 2}, x)
	require.ErrorContains(t, err, "is not plain data: factor is not exported")
}

// Fusion takes only a bare call, and a tensor that a gradient reads stays in memory until the backward pass.
func TestAnElementwiseGradientIsOneCallOnWhatItNeeds(t *testing.T) {
	for _, c := range []struct {
		op       adapter.Op
		operands int
		reads    string // by the gradient of the first operand, besides the upstream gradient
	}{
		{op.Neg{}, 1, ""}, {op.Scale{Factor: 2}, 1, ""}, {op.Exp{}, 1, "y"}, {op.ReLU{}, 1, "y"}, {op.Tanh{}, 1, "y"},
		{op.GELU{}, 1, "a"}, {op.Mul{}, 2, "b"}, {op.Div{}, 2, "b"}, {op.SwiGLU{}, 2, "ab"},
	} {
		g := gorgonia.NewGraph()
		inputs := gorgonia.Nodes{input(g, "a", 4), input(g, "b", 4)}[:c.operands]
		y := gorgonia.Must(adapter.ApplyOp(c.op, inputs...))
		grads, err := gorgonia.Grad(gorgonia.Must(gorgonia.Sum(y)), inputs...)
		require.NoError(t, err)
		step, _ := adapter.StepOf(grads[0], func(*gorgonia.Node) bool { return true })
		reads := ""
		for _, n := range step.Reads[1:] {
			if n == y {
				reads += "y"
			} else {
				reads += n.Name()
			}
		}
		require.Equal(t, c.reads, reads, c.op.Name())
		buffers := func(nodes gorgonia.Nodes) []kernel.Buffer {
			return slices.Repeat([]kernel.Buffer{kernel.NewHost(kernel.Float32, 4)}, len(nodes))
		}
		call := step.Call(buffers(step.Reads), buffers(step.Writes))
		require.IsType(t, kernel.Map{}, call, c.op.Name())
		if c.op == (op.SwiGLU{}) {
			require.Len(t, call.(kernel.Map).Out, 2, "one pass gives both gradients")
		}
	}
}
