package ops_test

import (
	"math"
	"testing"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/ops"
)

func geluTanh(x float64) float64 {
	return x / 2 * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(x+0.044715*x*x*x)))
}

func geluTanhSlope(x float64) float64 {
	t := math.Tanh(math.Sqrt(2/math.Pi) * (x + 0.044715*x*x*x))
	return (1+t)/2 + x/2*(1-t*t)*math.Sqrt(2/math.Pi)*(1+3*0.044715*x*x)
}

func nativeGELUTanh(x *node) (*node, error) {
	times := func(x *node, c float64) *node {
		return must(gorgonia.Mul(x, gorgonia.NewConstant(valueOf(x.Dtype(), []float64{c}))))
	}
	inner := times(must(gorgonia.Add(x, times(must(gorgonia.Cube(x)), 0.044715))), math.Sqrt(2/math.Pi))
	half := times(x, 0.5)
	return gorgonia.Add(half, must(gorgonia.HadamardProd(half, must(gorgonia.Tanh(inner)))))
}

func gatedGELUCases(shape ...int) []opCase {
	gated := func(name string, op func(gate, up *node) (*node, error), graph func(*node) (*node, error), value, slope func(float64) float64) opCase {
		reference := pointwise(func(gate, up float64) [3]float64 { return [3]float64{value(gate) * up, slope(gate) * up, value(gate)} })
		return opCase{
			name: name, shapes: [][]int{shape, shape}, shape: shape,
			op:        func(in ...*node) (*node, error) { return op(in[0], in[1]) },
			native:    func(in ...*node) (*node, error) { return gorgonia.HadamardProd(must(graph(in[0])), in[1]) },
			reference: func(in [][]float64, dy []float64) [][]float64 { return reference(in, dy, 0, 0) },
		}
	}
	below := func(x float64) float64 { return math.Erfc(-x/math.Sqrt2) / 2 }
	return []opCase{
		gated("GeGLUTanh", ops.GeGLUTanh, nativeGELUTanh, geluTanh, geluTanhSlope),
		gated("GeGLU", ops.GeGLU, native.GELU, func(x float64) float64 { return x * below(x) },
			func(x float64) float64 { return below(x) + x*math.Exp(-x*x/2)/math.Sqrt(2*math.Pi) }),
	}
}

func TestGatedGELUsAgainstTheirReferences(t *testing.T) {
	testAgainstReferences(t, gatedGELUCases(3, 37))
}

func TestGatedGELUsAgainstTheNativeGraph(t *testing.T) {
	testAgainstNativeGraphs(t, gatedGELUCases(3, 5))
}
