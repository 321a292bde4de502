package native

import (
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// These pin what the package reads of Gorgonia, so that an upgrade that changes it shows.

func matrix(g *gorgonia.ExprGraph, name string) *Node {
	return gorgonia.NewMatrix(g, tensor.Float64, gorgonia.WithShape(3, 3), gorgonia.WithName(name), gorgonia.WithInit(gorgonia.Ones()))
}

func TestKindsAndParameters(t *testing.T) {
	g, must := gorgonia.NewGraph(), gorgonia.Must
	x, y := matrix(g, "x"), matrix(g, "y")
	var read gorgonia.Value

	require.Empty(t, Kind(x))
	require.True(t, IsConstant(gorgonia.NewConstant(1.0)))
	require.True(t, IsConstant(gorgonia.NewConstant(x.Value())))
	require.True(t, IsReshape(must(gorgonia.Reshape(x, tensor.Shape{9}))))
	require.True(t, ReadsShapeOnly(must(gorgonia.SizeOf(0, x))))
	require.True(t, IsSet(gorgonia.Set(x, y)))
	require.Same(t, &read, ReadTarget(gorgonia.Read(x, &read)))
	require.Equal(t, []int{1}, Ints(must(gorgonia.Sum(x, 1)), "along"))
	require.True(t, Bool(must(gorgonia.LogSoftMax(x, 1)), "isLog"))
	require.Equal(t, 1, SliceOf(must(gorgonia.Slice(x, gorgonia.S(1, 3)))).Start())

	square := must(gorgonia.Sub(y, y))
	require.Equal(t, gorgonia.Nodes{y, y}, Children(square))
	require.Contains(t, Readers(y), square)
	require.Same(t, y, Overwritable(square))
	require.True(t, ReturnsOwnMemory(square))
	require.False(t, ReturnsOwnMemory(must(gorgonia.Concat(0, x))))
}

func TestMergedNodesLeaveTraces(t *testing.T) {
	x := matrix(gorgonia.NewGraph(), "x")
	p := gorgonia.Must(gorgonia.SoftMax(x))
	require.Equal(t, 1, TimesBuilt(p))
	require.Same(t, p, gorgonia.Must(gorgonia.LogSoftMax(x)))
	require.Equal(t, 2, TimesBuilt(p))

	before := gorgonia.Read(p, new(gorgonia.Value))
	require.Same(t, p, gorgonia.Must(gorgonia.Log(p)))
	require.True(t, Bool(p, "isLog"))
	require.Contains(t, before.Name(), "read Softmax{-1, false}")
}

func TestGradientsAndDualValues(t *testing.T) {
	for _, dual := range []bool{false, true} {
		g := gorgonia.NewGraph()
		x := matrix(g, "x")
		cost := gorgonia.Must(gorgonia.Sum(gorgonia.Must(gorgonia.Square(x))))
		grads, err := gorgonia.Grad(cost, x)
		require.NoError(t, err)
		require.True(t, IsGradient(grads[0]))
		require.False(t, IsGradient(cost))

		var opts []gorgonia.VMOpt
		if dual {
			opts = append(opts, gorgonia.BindDualValues(x))
		}
		require.NoError(t, gorgonia.NewTapeMachine(g, opts...).RunAll())
		require.Equal(t, dual, HasDualValue(x))
	}
}
