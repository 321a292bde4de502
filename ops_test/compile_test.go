package ops_test

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/gpt/model"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/cuda"
	"github.com/fusegrad/fusegrad/ops/half"
)

// gptGraph is a small GPT with dropout, on one batch. It returns the loss, and then the gradients.
func gptGraph(layers int, classic bool, dt tensor.Dtype) gorgonia.Nodes {
	const batch, context, vocabulary = 4, 32, 40
	c := model.Config{Vocabulary: vocabulary, Context: context, Width: 16, Heads: 2, Layers: layers, Classic: classic, Dropout: 0.1}
	gpt, g, r := get(model.New(c, tensor.Float32, 1)), gorgonia.NewGraph(), seeded(1)
	tokens := func(name string) *node {
		ids := make([]int, batch*context)
		for i := range ids {
			ids[i] = r.IntN(vocabulary)
		}
		return leaf(g, name, labelsOf(ids, batch, context))
	}
	loss := must(nn.Sequential{
		gpt.Features(dt, gorgonia.NodeFromAny(g, 5, gorgonia.WithName("seed"))),
		nn.LinearCrossEntropyLoss{Output: gpt.Tokens.Tied(), Labels: tokens("labels")},
	}.Forward(tokens("ids")))
	return append(gorgonia.Nodes{loss}, get(gorgonia.Grad(loss, gpt.Params.Nodes(g)...))...)
}

// resultsOf runs a machine twice, closes it, and gives the values of some nodes.
func resultsOf(t *testing.T, vm gorgonia.VM, nodes gorgonia.Nodes) (values [][]float64) {
	t.Helper()
	require.NoError(t, vm.RunAll())
	require.NoError(t, vm.RunAll())
	for _, n := range nodes {
		values = append(values, floats(n.Value()))
	}
	require.NoError(t, vm.Close())
	return values
}

type limitedMachine interface {
	gorgonia.VM
	IntermediateBytes() int
}

// onEachCompiler runs a test with the two public ways to compile a graph under a limit, or under none if that is negative.
func onEachCompiler(t *testing.T, test func(t *testing.T, compile func(g *gorgonia.ExprGraph, limit int) (limitedMachine, error))) {
	t.Run("cpu", func(t *testing.T) {
		test(t, func(g *gorgonia.ExprGraph, limit int) (limitedMachine, error) {
			if limit < 0 {
				return ops.Compile(g)
			}
			return ops.Compile(g, ops.WithMemoryLimit(limit))
		})
	})
	t.Run("cuda", func(t *testing.T) {
		device := openGPU(t)
		test(t, func(g *gorgonia.ExprGraph, limit int) (limitedMachine, error) {
			if limit < 0 {
				return device.NewMachine(g)
			}
			return device.NewMachine(g, cuda.WithMemoryLimit(limit))
		})
	})
}

func TestAMemoryLimitChangesNoBit(t *testing.T) {
	onEachCompiler(t, func(t *testing.T, compile func(*gorgonia.ExprGraph, int) (limitedMachine, error)) {
		for classic, dt := range map[bool]tensor.Dtype{true: half.BFloat16, false: tensor.Float32} {
			nodes := gptGraph(8, classic, dt)
			unlimited := get(compile(nodes[0].Graph(), -1))
			limit := unlimited.IntermediateBytes() / 3
			want := resultsOf(t, unlimited, nodes)
			limited := get(compile(nodes[0].Graph(), limit))
			require.LessOrEqual(t, limited.IntermediateBytes(), limit)
			require.Equal(t, want, resultsOf(t, limited, nodes))
		}
	})
}

func TestTooSmallAMemoryLimitNamesTheLeastThatWouldDo(t *testing.T) {
	onEachCompiler(t, func(t *testing.T, compile func(*gorgonia.ExprGraph, int) (limitedMachine, error)) {
		nodes := gptGraph(2, true, tensor.Float32)
		g := nodes[0].Graph()
		want := resultsOf(t, get(compile(g, -1)), nodes)
		_, err := compile(g, 100)
		require.ErrorContains(t, err, ": the memory limit is 100 bytes, and even with recomputation the graph needs ")
		least := get(strconv.Atoi(regexp.MustCompile(`\d+$`).FindString(err.Error())))
		_, err = compile(g, least-1)
		require.ErrorContains(t, err, fmt.Sprint("needs ", least))
		require.Equal(t, want, resultsOf(t, get(compile(g, least)), nodes))
	})
}

func TestBadArgumentsToCompile(t *testing.T) {
	g := gptGraph(1, true, tensor.Float32)[0].Graph()
	_, err := ops.Compile(g, ops.WithMemoryLimit(-1))
	require.EqualError(t, err, "ops.Compile: the memory limit is -1 bytes; want 0 or more")
	_, err = ops.Compile(g, nil)
	require.EqualError(t, err, "ops.Compile: option 0 is nil")
	_, err = ops.Compile(nil)
	require.EqualError(t, err, "ops.Compile: the graph is nil")
}

func TestAGPTIsTheSameWithoutEachPass(t *testing.T) {
	onEachDevice(t, func(t *testing.T, d *machine.Device) {
		for _, classic := range []bool{false, true} {
			nodes := gptGraph(2, classic, tensor.Float32)
			run := func(skip ...string) []float64 {
				return slices.Concat(resultsOf(t, newMachine(t, d, nodes[0].Graph(), machine.Config{Skip: skip}), nodes)...)
			}
			want := run()
			var all []string
			for _, pass := range machine.Passes {
				requireClose(t, "without "+pass.Name, tensor.Float32, run(pass.Name), want)
				all = append(all, pass.Name)
			}
			requireClose(t, "without any pass", tensor.Float32, run(all...), want)
		}
	})
}

// nativeChain is tanh(x·gain + bias)·x + x², mostly in Gorgonia's own ops, under an upstream gradient. It returns that, and the gradient of x.
func nativeChain(dt tensor.Dtype, x, gain, bias, upstream []float64) gorgonia.Nodes {
	g, width := gorgonia.NewGraph(), len(gain)
	in := leaf(g, "x", valueOf(dt, x, len(x)/width, width))
	scaled := must(gorgonia.BroadcastHadamardProd(in, leaf(g, "gain", valueOf(dt, gain, 1, width)), nil, []byte{0}))
	shifted := must(gorgonia.BroadcastAdd(scaled, leaf(g, "bias", valueOf(dt, bias, 1, width)), nil, []byte{0}))
	y := must(gorgonia.Add(times(must(ops.Tanh(shifted)), in), times(in, in)))
	gorgonia.WithName("y")(y)
	dx := get(gorgonia.Backpropagate(gorgonia.Nodes{y}, gorgonia.Nodes{leaf(g, "upstream", valueOf(dt, upstream, in.Shape()...))}, gorgonia.Nodes{in}))
	return gorgonia.Nodes{y, dx[0]}
}

func TestAnElementwiseChainWithBroadcastsIsOneInstructionInEveryType(t *testing.T) {
	x, gain, bias, upstream := dyadic(1, 5*12), dyadic(2, 12), dyadic(3, 12), dyadic(4, 5*12)
	exact := nativeChain(tensor.Float64, x, gain, bias, upstream)
	want := resultsOf(t, get(ops.Compile(exact[0].Graph())), exact)
	for i, v := range x {
		tanh := math.Tanh(v*gain[i%12] + bias[i%12])
		require.InDelta(t, tanh*v+v*v, want[0][i], 1e-14)
		require.InDelta(t, upstream[i]*(tanh+v*gain[i%12]*(1-tanh*tanh)+2*v), want[1][i], 1e-14)
	}
	onEachCompiler(t, func(t *testing.T, compile func(*gorgonia.ExprGraph, int) (limitedMachine, error)) {
		for _, dt := range allTypes {
			nodes := nativeChain(dt, x, gain, bias, upstream)
			vm := get(compile(nodes[0].Graph(), -1))
			require.Equal(t, 1, strings.Count(fmt.Sprint(vm), "\n"), "%v", vm)
			for i, got := range resultsOf(t, vm, nodes) {
				// Each of the chain's eight ops rounds once.
				requireWithin(t, fmt.Sprint(dt), got, want[i], func(int) float64 { return 8 * ulp(dt, largest(want[i])) })
			}
		}
	})
}

func TestAProfileNamesTheUsersNodes(t *testing.T) {
	onEachCompiler(t, func(t *testing.T, compile func(*gorgonia.ExprGraph, int) (limitedMachine, error)) {
		g := gorgonia.NewGraph()
		x, w := leaf(g, "x", randomValue(seeded(1), tensor.Float32, 1, 8, 16)), leaf(g, "w", randomValue(seeded(2), tensor.Float32, 1, 16, 4))
		scores := must(gorgonia.Mul(x, w))
		gorgonia.WithName("scores")(scores)
		p := must(ops.SoftMax(scores))
		gorgonia.WithName("probabilities")(p)
		vm := get(compile(g, -1))
		profile := get(vm.(interface{ Profile() (ops.Profile, error) }).Profile())
		require.Len(t, profile, 2)
		require.Equal(t, []string{"scores"}, profile[0].Nodes)
		require.Equal(t, 4*(8*16+16*4+8*4), profile[0].Bytes)
		require.Equal(t, float64(2*8*16*4), profile[0].Flops)
		require.Positive(t, profile[1].Share)
		require.Contains(t, profile.String(), "probabilities = ops.SoftMax")
		profiled := floats(p.Value())
		require.Equal(t, [][]float64{profiled}, resultsOf(t, vm, gorgonia.Nodes{p}))
	})
}

func TestAPreparedMachineFollowsWhatChangesBetweenRuns(t *testing.T) {
	onEach(t, []backend{planned, simulated, onGPU}, func(t *testing.T, b backend) {
		g := gorgonia.NewGraph()
		x := leaf(g, "x", valueOf(tensor.Float32, []float64{0, 0, 0, 0}, 2, 2))
		row := must(gorgonia.Slice(x, gorgonia.S(0)))
		y := must(gorgonia.Neg(row))
		vm := b.start(t, g, nil)
		for run := range 6 {
			first := float64(4 * run)
			require.NoError(t, gorgonia.Let(x, valueOf(tensor.Float32, []float64{first, first + 1, first + 2, first + 3}, 2, 2)))
			require.NoError(t, gorgonia.UnsafeLet(row, gorgonia.S(run%2)))
			require.NoError(t, vm.RunAll())
			first += float64(2 * (run % 2))
			require.Equal(t, []float64{-first, -first - 1}, floats(y.Value()))
		}
		require.NoError(t, vm.Close())
	})
}

// Under a limit other Maps become epilogues, which must not change how a bias's gradient is summed.
func TestAMemoryLimitChangesNoBitOfGatedLayersWithBiases(t *testing.T) {
	onEachCompiler(t, func(t *testing.T, compile func(*gorgonia.ExprGraph, int) (limitedMachine, error)) {
		const rows, width = 1500, 32
		g, params := gorgonia.NewGraph(), nn.NewParams(tensor.Float32, 1)
		x := leaf(g, "x", randomValue(seeded(1), tensor.Float32, 1, rows, width))
		linear := func(x *node) *node {
			return must(get(nn.NewLinear(params, fmt.Sprint("layer", len(params.All())), width, width)).Forward(x))
		}
		for range 6 {
			gate := linear(x)
			x = linear(must(ops.SwiGLU(gate, linear(must(ops.Tanh(gate))))))
		}
		gradients := get(gorgonia.Grad(sum(must(ops.Square(x))), params.Nodes(g)...))
		unlimited := get(compile(g, -1))
		limit := unlimited.IntermediateBytes() * 3 / 4
		want := resultsOf(t, unlimited, gradients)
		require.True(t, slices.EqualFunc(want, resultsOf(t, get(compile(g, limit)), gradients), slices.Equal))
	})
}
