package ops_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// fusingSimulator is a kernel.Fuser that makes each such call of plain ones.
type fusingSimulator struct{ *simulator }

var fusing = backend{name: "fusing-simulator", start: func(t *testing.T, g *gorgonia.ExprGraph, _ gorgonia.Nodes) gorgonia.VM {
	return newMachine(t, machine.NewDevice(fusingSimulator{newSimulator()}), g, machine.Config{})
}}

func (fusingSimulator) Takes(call kernel.Call) bool {
	thin, isThin := call.(kernel.ThinProducts)
	flops, factors := kernel.Flops(call)
	return (flops == 0 || factors.IsHalf()) && (!isThin || thin.Products[0].Rank <= 32)
}

func (s fusingSimulator) Run(op string, call kernel.Call) error {
	var calls kernel.Sequence
	round := func(sums, out kernel.Buffer, finish func(i int, sum float64) float64) {
		calls = append(calls, kernel.EachRun(func() kernel.Call {
			for i := range out.Len {
				out.SetFloat(i, finish(i, sums.Float(i)))
			}
			return kernel.Sequence{}
		}))
	}
	sum := func(c kernel.ProductSum) kernel.Buffer {
		sums := kernel.NewHost(kernel.Float32, c.M*c.N)
		for _, term := range c.Terms {
			calls = append(calls, kernel.MatMul{Batch: 1, M: c.M, N: c.N, K: term.K, TransB: c.TransB, A: term.A, B: term.B, C: sums, Accumulate: true})
		}
		if !c.C.Present() {
			c.C = kernel.NewHost(kernel.DataType(c), sums.Len)
		}
		round(sums, c.C, func(i int, sum float64) float64 {
			if c.Bias.Present() {
				sum += c.Bias.Float(i % c.N)
			}
			return sum
		})
		return c.C
	}
	activate := func(f kernel.Activation, out kernel.Buffer, in ...kernel.Buffer) {
		m, last := kernel.Map{In: in, Out: []kernel.Buffer{out}, Layouts: make([]kernel.Layout, len(in))}, kernel.Term{Kind: kernel.ActivationTerm, Func: int(f)}
		for i := range in {
			m.Terms, last.Args[i] = append(m.Terms, kernel.Term{Func: i}), i
		}
		m.Terms, m.Results = append(m.Terms, last), []int{len(in)}
		calls = append(calls, m)
	}
	switch c := call.(type) {
	case kernel.ProductSum:
		sum(c)
	case kernel.GatedProducts:
		if c.Gate.Terms[0].A != c.Up.Terms[0].A {
			return errors.New("the gate and up have different inputs")
		}
		activate(kernel.SwiGLU, c.Y, sum(c.Gate), sum(c.Up))
	case kernel.GatedProductsGrad:
		dy := sum(c.Upstream)
		activate(kernel.SwiGLUGrad, c.DGate, c.Gate, c.Up, dy)
		activate(kernel.SwiGLU, c.DUp, c.Gate, dy)
	case kernel.Sequence:
		return c.RunOn(s, op)
	case kernel.RotateHeads:
		shape := []int{c.Batch, c.Heads, c.Length, c.Width}
		strides := func(s kernel.HeadStrides) []int { return []int{s.Batch, s.Head, s.Position, 1} }
		packed := c.Rotate
		packed.X, packed.Y = kernel.NewHost(c.X.Type, kernel.Product(shape)), kernel.NewHost(c.X.Type, kernel.Product(shape))
		calls = kernel.Sequence{
			kernel.StridedCopy{Shape: shape, SrcStrides: strides(c.XStrides), DstStrides: kernel.PackedStrides(shape), Src: c.X, Dst: packed.X}, packed,
			kernel.StridedCopy{Shape: shape, SrcStrides: kernel.PackedStrides(shape), DstStrides: strides(c.YStrides), Src: packed.Y, Dst: c.Y},
		}
	case kernel.ThinProducts:
		for _, p := range c.Products {
			m := kernel.MatMul{M: c.Rows, N: p.Rank, K: c.Width, TransB: p.Transposed, A: c.X, B: p.Factor}
			if p.Across && p.Transposed {
				m = kernel.MatMul{M: p.Rank, N: c.Width, K: c.Rows, TransA: true, A: p.Factor, B: c.X}
			} else if p.Across {
				m = kernel.MatMul{M: c.Width, N: p.Rank, K: c.Rows, TransA: true, A: c.X, B: p.Factor}
			}
			m.Batch, m.C = 1, kernel.NewHost(kernel.Float32, p.Out.Len)
			calls = append(calls, m)
			round(m.C, p.Out, func(_ int, sum float64) float64 { return p.Scale * sum })
		}
	default:
		calls = kernel.Sequence{call}
	}
	return s.simulator.Run(op, calls)
}

// adaptedBlock is a feed-forward block with SwiGLU. Each of its layers has an adapter, unless the rank is 0.
type adaptedBlock struct {
	dt                        tensor.Dtype
	rows, width, hidden, rank int
	biases, transposed        bool
}

func (c adaptedBlock) trial() trial {
	r := seeded(c.rows)
	inputs := []gorgonia.Value{randomValue(r, c.dt, 1, c.rows, c.width)}
	for _, size := range [][2]int{{c.hidden, c.width}, {c.hidden, c.width}, {c.width, c.hidden}} {
		inputs = append(inputs, randomValue(r, c.dt, 0.06, size[0], size[1]))
		if c.rank > 0 {
			inputs = append(inputs, randomValue(r, c.dt, 0.06, c.rank, size[1]), randomValue(r, c.dt, 0.2, size[0], c.rank))
		}
		if c.biases {
			inputs = append(inputs, randomValue(r, c.dt, 1, size[0]))
		}
	}
	run := trial{inputs: inputs, wrt: len(inputs), upstream: [][]float64{rounded(c.dt, normals(r, c.rows*c.width, 1))}}
	linear := func(x, weight, bias *node) *node {
		if !c.transposed {
			return must(ops.Linear(x, weight, bias))
		}
		out, in := weight.Shape()[0], weight.Shape()[1] // but it is read as [in, out]
		return must(adapter.ApplyOp(op.MatMul{Batch: 1, M: c.rows, N: out, K: in, Shape: []int{c.rows, out}}, x, weight))
	}
	run.build = func(in []*node) []*node {
		each := len(in) / 3
		layer := func(i int, x *node) *node {
			own := in[1+i*each:][:each]
			var bias *node
			if c.biases {
				bias = own[each-1]
			}
			y := linear(x, own[0], bias)
			if c.rank == 0 {
				return y
			}
			return must(ops.Add(y, linear(must(ops.Scale(linear(x, own[1], nil), 1.5)), own[2], nil)))
		}
		return []*node{must(ops.Add(in[0], layer(2, must(ops.SwiGLU(layer(0, in[0]), layer(1, in[0]))))))}
	}
	return run
}

// verify compares with float32, and returns the program.
func (c adaptedBlock) verify(t *testing.T, b backend) (program string) {
	t.Helper()
	start, run := b.start, c.trial()
	b.start = func(t *testing.T, g *gorgonia.ExprGraph, params gorgonia.Nodes) gorgonia.VM {
		vm := start(t, g, params)
		program = fmt.Sprint(vm)
		return vm
	}
	got := run.run(t, b).results()
	for i, v := range run.inputs {
		run.inputs[i] = valueOf(tensor.Float32, floats(v), v.Shape()...)
	}
	for i, want := range run.run(t, planned).results() {
		modeltest.Near(t, floats(want), floats(got[i]), map[tensor.Dtype]float64{half.BFloat16: 0.016, half.Float16: 0.002}[c.dt], fmt.Sprintf("result %d of %+v", i, c))
	}
	return program
}

func TestAdaptersAndGatesAreFusedIntoTheirProducts(t *testing.T) {
	onEach(t, []backend{fusing, onGPUUnpooled}, func(t *testing.T, b backend) {
		for _, c := range []adaptedBlock{
			{dt: half.BFloat16, rows: 256, width: 128, hidden: 256, rank: 16},
			{dt: half.Float16, rows: 388, width: 136, hidden: 328, rank: 8, biases: true},
			{dt: half.Float16, rows: 260, width: 264, hidden: 136, rank: 24},
			{dt: half.Float16, rows: 256, width: 136, hidden: 200, rank: 16, transposed: true},
			{dt: half.Float16, rows: 131, width: 72, hidden: 520, biases: true},
		} {
			program := c.verify(t, b)
			if usesGPU(b) && !isHopper(t) {
				continue
			}
			count := func(part string) int { return strings.Count(program, part) }
			require.Equal(t, 2, count(" with map{swiglu"), program)
			require.Equal(t, 2, count("swiglu("), program)
			if c.rank > 0 {
				require.Equal(t, 12, count(" 1 thin(")+2*count(" 2 thin("), program)
				require.Zero(t, count("1.5")+count("concat"), program)
			}
		}
	})
}

func smallIntegers(seed int, shape ...int) gorgonia.Value {
	r := seeded(seed)
	return valueOf(half.Float16, mapped(make([]float64, kernel.Product(shape)), func(int, float64) float64 { return float64(r.IntN(3) - 1) }), shape...)
}

// evaluated runs a graph that has no gradient.
func evaluated(t *testing.T, b backend, inputs []gorgonia.Value, build func(in []*node) *node) (output []float64, program string) {
	t.Helper()
	g := gorgonia.NewGraph()
	var in []*node
	for i, v := range inputs {
		in = append(in, leaf(g, fmt.Sprint("input ", i), v))
	}
	y := build(in)
	vm := b.start(t, g, nil)
	defer func() { require.NoError(t, vm.Close()) }()
	require.NoError(t, vm.RunAll())
	return floats(y.Value()), fmt.Sprint(vm)
}

func TestAGateWithoutAGradientKeepsNoOperands(t *testing.T) {
	onEach(t, []backend{fusing, onGPUUnpooled}, func(t *testing.T, b backend) {
		run := adaptedBlock{dt: half.Float16, rows: 300, width: 136, hidden: 200, rank: 16}.trial()
		build := func(in []*node) *node { return run.build(in)[0] }
		want, _ := evaluated(t, planned, run.inputs, build)
		got, program := evaluated(t, b, run.inputs, build)
		modeltest.Near(t, want, got, 0.002, "the output")
		if !usesGPU(b) || isHopper(t) {
			require.Equal(t, 1, strings.Count(program, "float16[300 200]"), program)
		}
	})
}

// On an H100 or H200 these take our own kernel and not cuBLAS: with a bias, with a residual, and with the
// padded rows of a linear loss. The inputs are small integers, so that every sum is exact.
func TestShallowProductsOfManyTiles(t *testing.T) {
	const rows, in, out = 1020, 72, 8184
	inputs := []gorgonia.Value{smallIntegers(1, rows, in), smallIntegers(2, out, in), smallIntegers(3, out), smallIntegers(4, rows, out), smallIntegers(5, out+3, in), labelsOf(make([]int, rows), rows)}
	onEach(t, []backend{onGPUUnpooled}, func(t *testing.T, b backend) {
		for name, build := range map[string]func(in []*node) *node{
			"bias":     func(in []*node) *node { return must(ops.Linear(in[0], in[1], in[2])) },
			"residual": func(in []*node) *node { return must(ops.Add(must(ops.Linear(in[0], in[1], in[2])), in[3])) },
			"[in, out]": func(nodes []*node) *node {
				return must(ops.Add(must(adapter.ApplyOp(op.MatMul{Batch: 1, M: rows, N: out, K: in, Shape: []int{rows, out}}, nodes[0], nodes[1])), nodes[3]))
			},
			"loss": func(in []*node) *node {
				return must(ops.LinearCrossEntropy(in[0], in[4], in[5], ops.WithReduction(ops.ReduceNone)))
			},
		} {
			want, _ := evaluated(t, planned, inputs, build)
			got, _ := evaluated(t, b, inputs, build)
			modeltest.Near(t, want, got, 1e-6, name)
		}
	})
}

// Each block of the GPU takes several tiles, of a depth that writes all of one during the next, and of one that does not.
func TestFusedProductsOfManyTiles(t *testing.T) {
	heavy(t)
	onEach(t, []backend{onGPUUnpooled}, func(t *testing.T, b backend) {
		adaptedBlock{dt: half.Float16, rows: 4092, width: 128, hidden: 2056, rank: 16}.verify(t, b)
		adaptedBlock{dt: half.BFloat16, rows: 2040, width: 2040, hidden: 4088, rank: 16}.verify(t, b)
	})
}

// Each graph is one step from a pattern that is fused.
func TestNearMissesOfFusedProducts(t *testing.T) {
	const rows, width, rank = 256, 128, 8
	inputs := []gorgonia.Value{
		smallIntegers(1, rows, width), smallIntegers(2, rows, width), smallIntegers(3, width, width), smallIntegers(4, width, width),
		smallIntegers(5, rank, width), smallIntegers(6, width, rank), smallIntegers(7, width),
	}
	linear := func(x, weight *node) *node { return must(ops.Linear(x, weight, nil)) }
	add := func(a, b *node) *node { return must(ops.Add(a, b)) }
	for name, build := range map[string]func(x, other, w, v, down, up, bias *node) *node{
		"two biases": func(x, _, w, _, down, up, bias *node) *node {
			return add(must(ops.Linear(x, w, bias)), must(ops.Linear(linear(x, down), up, bias)))
		},
		"a term that is needed again": func(x, _, w, _, down, up, _ *node) *node {
			base := linear(x, w)
			return must(ops.Sub(add(base, linear(linear(x, down), up)), must(ops.Abs(base))))
		},
		"a residual between the terms": func(x, other, w, _, down, up, _ *node) *node {
			return add(add(linear(x, w), other), linear(linear(x, down), up))
		},
		"a thin product that is needed unscaled": func(x, _, _, _, down, up, _ *node) *node {
			thin := linear(x, down)
			return linear(must(ops.Sub(must(ops.Scale(thin, 2)), thin)), up)
		},
		"a gate and an up of two inputs": func(x, other, w, v, _, _, _ *node) *node { return must(ops.SwiGLU(linear(x, w), linear(other, v))) },
		"a gate that is its own up": func(x, _, w, _, _, _, _ *node) *node {
			both := linear(x, w)
			return must(ops.SwiGLU(both, both))
		},
		"a gate that is read first": func(x, _, w, v, _, _, _ *node) *node {
			gate := linear(x, w)
			return add(must(ops.Abs(gate)), must(ops.SwiGLU(gate, linear(x, v))))
		},
		"a gate that is read afterwards": func(x, _, w, v, _, _, _ *node) *node {
			gate := linear(x, w)
			return add(must(ops.SwiGLU(gate, linear(x, v))), must(ops.Abs(gate)))
		},
	} {
		apply := func(in []*node) *node { return build(in[0], in[1], in[2], in[3], in[4], in[5], in[6]) }
		want, _ := evaluated(t, planned, inputs, apply)
		onEach(t, []backend{fusing, onGPUUnpooled}, func(t *testing.T, b backend) {
			got, program := evaluated(t, b, inputs, apply)
			modeltest.Near(t, want, got, 1e-3, name+"\n"+program)
		})
	}
}
