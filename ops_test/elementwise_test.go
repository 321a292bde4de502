package ops_test

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// unaryOp is an elementwise op as a layer, as a graph of native ops, and as a function with its slope.
type unaryOp struct {
	layer        nn.Layer
	native       func(*node) (*node, error)
	value, slope func(float64) float64
	positive     bool // it is defined only there
}

func (u unaryOp) name() string { return strings.TrimPrefix(fmt.Sprintf("%T", u.layer), "nn.") }

func logistic(x float64) float64 { return 1 / (1 + math.Exp(-x)) }

var unaryOps = []unaryOp{
	{layer: nn.Neg{}, native: gorgonia.Neg, value: func(x float64) float64 { return -x }, slope: func(float64) float64 { return -1 }},
	{layer: nn.Abs{}, native: gorgonia.Abs, value: math.Abs, slope: func(x float64) float64 { return truth(x > 0) - truth(x < 0) }},
	{layer: nn.Square{}, native: gorgonia.Square, value: func(x float64) float64 { return x * x }, slope: func(x float64) float64 { return 2 * x }},
	{layer: nn.Sqrt{}, native: gorgonia.Sqrt, value: math.Sqrt, slope: func(x float64) float64 { return 0.5 / math.Sqrt(x) }, positive: true},
	{layer: nn.InverseSqrt{}, native: func(x *node) (*node, error) { return gorgonia.Inverse(must(gorgonia.Sqrt(x))) },
		value: func(x float64) float64 { return 1 / math.Sqrt(x) }, slope: func(x float64) float64 { return -0.5 / (x * math.Sqrt(x)) }, positive: true},
	{layer: nn.Exp{}, native: gorgonia.Exp, value: math.Exp, slope: math.Exp},
	{layer: nn.Expm1{}, native: gorgonia.Expm1, value: math.Expm1, slope: math.Exp},
	{layer: nn.Log{}, native: gorgonia.Log, value: math.Log, slope: func(x float64) float64 { return 1 / x }, positive: true},
	{layer: nn.Log1p{}, native: gorgonia.Log1p, value: math.Log1p, slope: func(x float64) float64 { return 1 / (1 + x) }, positive: true},
	{layer: nn.Sin{}, native: gorgonia.Sin, value: math.Sin, slope: math.Cos},
	{layer: nn.Cos{}, native: gorgonia.Cos, value: math.Cos, slope: func(x float64) float64 { return -math.Sin(x) }},
	{layer: nn.Tanh{}, native: gorgonia.Tanh, value: math.Tanh, slope: func(x float64) float64 { return math.Pow(math.Cosh(x), -2) }},
	{layer: nn.Sigmoid{}, native: gorgonia.Sigmoid, value: logistic, slope: func(x float64) float64 { return logistic(x) * logistic(-x) }},
	{layer: nn.ReLU{}, native: gorgonia.Rectify, value: func(x float64) float64 { return max(x, 0) }, slope: func(x float64) float64 { return truth(x > 0) }},
	{layer: nn.SiLU{}, native: func(x *node) (*node, error) { return gorgonia.HadamardProd(x, must(gorgonia.Sigmoid(x))) },
		value: func(x float64) float64 { return x * logistic(x) }, slope: func(x float64) float64 { return logistic(x) * (1 + x*logistic(-x)) }},
	{layer: nn.GELUTanh{}, native: nativeGELUTanh, value: geluTanh, slope: geluTanhSlope},
	{layer: nn.Softplus{}, native: gorgonia.Softplus, value: func(x float64) float64 { return math.Log1p(math.Exp(x)) }, slope: logistic},
	{layer: nn.Scale{Factor: -0.3}, native: func(x *node) (*node, error) { return gorgonia.Mul(x, gorgonia.NewConstant(-0.3)) },
		value: func(x float64) float64 { return -0.3 * x }, slope: func(float64) float64 { return -0.3 }},
}

func unaryCases(shape ...int) (cases []opCase) {
	for _, u := range unaryOps {
		reference := pointwise(func(x, _ float64) [3]float64 { return [3]float64{u.value(x), u.slope(x)} })
		cases = append(cases, opCase{
			name: u.name(), shapes: [][]int{shape}, shape: shape, positive: u.positive, op: ofFirst(u.layer.Forward), native: ofFirst(u.native),
			reference: func(in [][]float64, dy []float64) [][]float64 { return reference(in, dy, 0, 0) },
		})
	}
	return cases
}

// binaryOp is like unaryOp. Its function returns the value and the two slopes.
type binaryOp struct {
	name     string
	layer    func(b *node) nn.Layer
	native   func(a, b *node) (*node, error)
	function func(a, b float64) [3]float64
}

var binaryOps = []binaryOp{
	{"Add", func(b *node) nn.Layer { return nn.Add{Term: b} }, gorgonia.Add, func(a, b float64) [3]float64 { return [3]float64{a + b, 1, 1} }},
	{"Sub", func(b *node) nn.Layer { return nn.Sub{Term: b} }, gorgonia.Sub, func(a, b float64) [3]float64 { return [3]float64{a - b, 1, -1} }},
	{"Mul", func(b *node) nn.Layer { return nn.Mul{By: b} }, gorgonia.HadamardProd, func(a, b float64) [3]float64 { return [3]float64{a * b, b, a} }},
	{"Div", func(b *node) nn.Layer { return nn.Div{By: b} }, gorgonia.HadamardDiv, func(a, b float64) [3]float64 { return [3]float64{a / b, 1 / b, -a / (b * b)} }},
}

// sourceOf is the element of a tensor of shape small that lies at place i once it is broadcast to whole.
func sourceOf(i int, small, whole []int) (at int) {
	stride := 1
	for back := 1; back <= len(small); back++ {
		size, full := small[len(small)-back], whole[len(whole)-back]
		at += i % full % size * stride
		i, stride = i/full, stride*size
	}
	return at
}

func (o binaryOp) on(a, b, shape []int) opCase {
	return opCase{
		name: o.name, shapes: [][]int{a, b}, shape: shape,
		op: func(in ...*node) (*node, error) { return o.layer(in[1]).Forward(in[0]) },
		reference: func(in [][]float64, dy []float64) [][]float64 {
			y, da, db := make([]float64, len(dy)), make([]float64, len(in[0])), make([]float64, len(in[1]))
			for i, g := range dy {
				j, k := sourceOf(i, a, shape), sourceOf(i, b, shape)
				v := o.function(in[0][j], in[1][k])
				y[i], da[j], db[k] = v[0], da[j]+g*v[1], db[k]+g*v[2]
			}
			return [][]float64{y, da, db}
		},
	}
}

func TestUnaryOpsAgainstTheirReferences(t *testing.T) {
	testAgainstReferences(t, slices.Concat(unaryCases(3, 37), unaryCases()[:3]))
}

func TestBinaryOpsAgainstTheirReferences(t *testing.T) {
	var cases []opCase
	for i, shapes := range [][3][]int{
		{{3, 37}, {3, 37}, {3, 37}},
		{{2, 3, 5}, {5}, {2, 3, 5}},
		{{4, 1}, {1, 19}, {4, 19}},
		{{3, 1, 2, 1}, {2, 3, 4, 2, 5}, {2, 3, 4, 2, 5}},
		{nil, {2, 3}, {2, 3}},
		{{6}, {1, 6}, {1, 6}},
		{{5}, {1}, {5}},
		{nil, nil, nil},
		{{70, 130}, {130}, {70, 130}},
	} {
		// The first shapes meet every op, and the others two each.
		for j, o := range binaryOps {
			if i < 4 || (i+j)%2 == 0 {
				cases = append(cases, o.on(shapes[0], shapes[1], shapes[2]))
			}
		}
	}
	testAgainstReferences(t, cases)
}

func TestElementwiseOpsAgainstTheNativeGraph(t *testing.T) {
	cases := unaryCases(3, 5)
	for _, o := range binaryOps {
		c := o.on([]int{3, 5}, []int{3, 1}, nil)
		c.native = func(in ...*node) (*node, error) {
			a, b, err := gorgonia.Broadcast(in[0], in[1], gorgonia.NewBroadcastPattern(nil, []byte{1}))
			if err != nil {
				return nil, err
			}
			return o.native(a, b)
		}
		cases = append(cases, c)
	}
	testAgainstNativeGraphs(t, cases)
}

// These are what PyTorch gives, but that SiLU has its limits at the infinities.
func TestUnaryOpsAtZeroAndInTheTails(t *testing.T) {
	x := []float64{-inf, -1000, 0, 1000, inf, nan}
	for layer, want := range map[nn.Layer][2][]float64{
		nn.Abs{}:         {{inf, 1000, 0, 1000, inf, nan}, {-1, -1, 0, 1, 1, 0}},
		nn.ReLU{}:        {{0, 0, 0, 1000, inf, nan}, {0, 0, 0, 1, 1, 1}},
		nn.Exp{}:         {{0, 0, 1, inf, inf, nan}, {0, 0, 1, inf, inf, nan}},
		nn.Expm1{}:       {{-1, -1, 0, inf, inf, nan}, {0, 0, 1, inf, inf, nan}},
		nn.Log{}:         {{nan, nan, -inf, math.Log(1000), inf, nan}, {0, -1e-3, inf, 1e-3, 0, nan}},
		nn.Sqrt{}:        {{nan, nan, 0, math.Sqrt(1000), inf, nan}, {nan, nan, inf, 0.5 / math.Sqrt(1000), 0, nan}},
		nn.InverseSqrt{}: {{nan, nan, inf, 1 / math.Sqrt(1000), 0, nan}, {nan, nan, -inf, -0.5 / math.Sqrt(1e9), 0, nan}},
		nn.Tanh{}:        {{-1, -1, 0, 1, 1, nan}, {0, 0, 1, 0, 0, nan}},
		nn.Sigmoid{}:     {{0, 0, 0.5, 1, 1, nan}, {0, 0, 0.25, 0, 0, nan}},
		nn.Softplus{}:    {{0, 0, math.Ln2, 1000, inf, nan}, {0, 0, 0.5, 1, 1, nan}},
		nn.GELUTanh{}:    {{0, 0, 0, 1000, inf, nan}, {0, 0, 0.5, 1, 1, nan}},
		nn.SiLU{}:        {{0, 0, 0, 1000, inf, nan}, {0, 0, 0.5, 1, 1, nan}},
	} {
		onEach(t, kernelBackends(), func(t *testing.T, b backend) {
			for _, dt := range allTypes {
				o := trial{inputs: []gorgonia.Value{valueOf(dt, x, len(x))}, upstream: [][]float64{repeated(1, len(x))}, build: one(layer.Forward)}.run(t, b)
				for i, got := range []gorgonia.Value{o.outputs[0], o.grads[0]} {
					requireWithin(t, fmt.Sprintf("result %d of %T in %v", i, layer, dt), floats(got), want[i], func(j int) float64 {
						if isHalf(dt) {
							return ulp(dt, want[i][j])
						}
						return grad.ToleranceFor(dt).Relative * math.Abs(want[i][j])
					})
				}
			}
		})
	}
}

// Summed in a half type, these gradients would stop growing at 256 or 2048, or lose their last terms.
func TestABroadcastGradientIsRoundedOnce(t *testing.T) {
	onEach(t, append(fastest(), planned), func(t *testing.T, b backend) {
		for _, dt := range halfTypes {
			for _, o := range binaryOps[:3] {
				c := o.on([]int{3, 1}, []int{67, 3, 67}, []int{67, 3, 67})
				inputs, dy := c.inputs(dt), rounded(dt, normals(seeded(1), 67*3*67, 1))
				got := trial{inputs: inputs, upstream: [][]float64{dy}, build: func(in []*node) []*node { return []*node{must(c.op(in...))} }}.run(t, b)
				want := c.reference([][]float64{floats(inputs[0]), floats(inputs[1])}, dy)[1]
				requireWithin(t, o.name, floats(got.grads[0]), want, func(i int) float64 { return 0.51 * ulp(dt, want[i]) })
			}
		}
	})
}

func TestSwiGLUGivesEitherGradientAlone(t *testing.T) {
	swiGLU := blockOps[slices.IndexFunc(blockOps, func(o blockOp) bool { return o.name == "SwiGLU" })]
	onEach(t, machineBackends(), func(t *testing.T, b backend) {
		inputs, dy := swiGLU.inputs(1, tensor.Float64, 3, 5), normals(seeded(2), 30, 1)
		for wanted := range 2 {
			o := trial{inputs: []gorgonia.Value{inputs[wanted], inputs[1-wanted]}, upstream: [][]float64{dy}, build: func(in []*node) []*node {
				return []*node{must(ops.SwiGLU(in[wanted], in[1-wanted]))}
			}}.run(t, b)
			want := swiGLU.reference([][]float64{floats(inputs[0]), floats(inputs[1])}, dy, 0, 0)
			requireClose(t, "gradient", tensor.Float64, floats(o.grads[0]), want[1+wanted])
		}
	})
}

func TestLogOfASoftMaxComesFromItsScores(t *testing.T) {
	x, dy := []float64{896, 0, 1, 2, -896, 3, 0, 1, 800}, []float64{1, 0, 2, -1, 3, 0, 0.5, 1, 0}
	for name, c := range map[string]struct {
		softMax func(*node) (*node, error)
		scale   float64
		hidden  []int
	}{
		"SoftMax": {func(x *node) (*node, error) { return ops.SoftMax(x) }, 1, nil},
		"SoftMin": {func(x *node) (*node, error) { return ops.SoftMin(x) }, -1, nil},
		"causal":  {func(x *node) (*node, error) { return ops.ScaledSoftMax(x, 2, ops.WithCausal()) }, 2, []int{1, 2, 5}},
		"selected": {func(x *node) (*node, error) {
			all := leaf(x.Graph(), "all", labelsOf([]int{0, 1, 2, 3, 4, 5, 6, 7, 8}, 9))
			return nn.Sequential{nn.SoftMax{}, nn.Slice{End: 3}, nn.Reshape{To: tensor.Shape{9}}, nn.Gather{Indices: all}}.Forward(x)
		}, 1, nil},
	} {
		scores := mapped(x, func(_ int, v float64) float64 { return c.scale * v })
		for _, i := range c.hidden {
			scores[i] = nan
		}
		logs, slopes := logOfScores(scores, dy, 3)
		onEach(t, machineBackends(), func(t *testing.T, b backend) {
			for _, dt := range typesOn(b) {
				warnings := recordWarnings(t)
				o := trial{
					inputs: []gorgonia.Value{valueOf(dt, x, 3, 3)}, upstream: [][]float64{dy},
					build: one(func(x *node) (*node, error) { return ops.Log(must(c.softMax(x))) }),
				}.run(t, b)
				requireClose(t, name, dt, floats(o.outputs[0]), logs)
				requireClose(t, "gradient of "+name, dt, floats(o.grads[0]), mapped(slopes, func(_ int, v float64) float64 { return c.scale * v }))
				require.Empty(t, warnings.String())
			}
		})
	}
}

func TestEntropyThroughLogIsFinite(t *testing.T) {
	onEach(t, machineBackends(), func(t *testing.T, b backend) {
		o := trial{inputs: []gorgonia.Value{valueOf(tensor.Float32, []float64{110, 0, 0, 0}, 2, 2)}, build: one(func(x *node) (*node, error) {
			p := must(ops.SoftMax(x))
			return gorgonia.Sum(must(ops.Mul(p, must(ops.Log(p)))))
		})}.run(t, b)
		require.InDeltaSlice(t, []float64{-math.Ln2}, floats(o.outputs[0]), 1e-6)
		require.InDeltaSlice(t, repeated(0, 4), floats(o.grads[0]), 1e-6)
	})
}

func TestLogOfDetachedProbabilitiesIsFiniteAndHasNoGradient(t *testing.T) {
	onEach(t, machineBackends(), func(t *testing.T, b backend) {
		o := trial{inputs: []gorgonia.Value{valueOf(tensor.Float32, []float64{200, 0}, 2)}, upstream: [][]float64{{1, 2}}, build: one(func(x *node) (*node, error) {
			return nn.Residual{nn.SoftMax{}, nn.Detach{}, nn.Log{}}.Forward(x)
		})}.run(t, b)
		require.Equal(t, []float64{200, -200}, floats(o.outputs[0]))
		require.Equal(t, []float64{1, 2}, floats(o.grads[0]))
	})
}
