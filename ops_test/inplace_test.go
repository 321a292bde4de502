package ops_test

import (
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// toolkit is the ops of a graph: fused and in place, or their safe native references.
type toolkit struct {
	softMax, logSoftMax, tanh, loss func(x *node) *node
	// bareReshape is Gorgonia's own in the fused graph.
	reshape, bareReshape func(x *node, shape ...int) *node
}

func reshaper(f func(*node, tensor.Shape) (*node, error)) func(*node, ...int) *node {
	return func(x *node, shape ...int) *node { return must(f(x, shape)) }
}

// The toolkits' losses are for 3×4 logits.
var (
	fusedKit = toolkit{
		softMax:    func(x *node) *node { return must(ops.SoftMax(x)) },
		logSoftMax: func(x *node) *node { return must(ops.LogSoftMax(x)) },
		tanh:       func(x *node) *node { return must(nn.Tanh{}.Forward(x)) },
		loss: func(x *node) *node {
			return must(ops.CrossEntropy(x, leaf(x.Graph(), "labels", labelsOf([]int{2, 0, 3}, 3)), ops.WithInPlaceBackward()))
		},
		reshape: reshaper(ops.Reshape), bareReshape: reshaper(gorgonia.Reshape),
	}
	nativeKit = toolkit{
		softMax:    func(x *node) *node { return must(native.SoftMax(x, -1)) },
		logSoftMax: func(x *node) *node { return must(native.LogSoftMax(x, -1)) },
		tanh:       func(x *node) *node { return must(gorgonia.Tanh(x)) },
		loss: func(x *node) *node {
			oneHot := valueOf(x.Dtype(), []float64{0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 1}, 3, 4)
			return must(native.CrossEntropy(x, leaf(x.Graph(), "targets", oneHot), native.Loss{OneHot: true}))
		},
		reshape: reshaper(native.Reshape), bareReshape: reshaper(native.Reshape),
	}
)

func add(a, b *node) *node   { return must(gorgonia.Add(a, b)) }
func times(a, b *node) *node { return must(gorgonia.HadamardProd(a, b)) }
func sum(x *node) *node      { return must(gorgonia.Sum(x)) }

// hazards are graphs of two 3×4 inputs in which a careless write in place gives a wrong number.
var hazards = map[string]func(k toolkit, x, y *node) *node{
	"logits from a product": func(k toolkit, x, y *node) *node { return k.loss(times(x, y)) },
	"logits from Tanh":      func(k toolkit, x, y *node) *node { return k.loss(must(gorgonia.Tanh(times(x, y)))) },
	"logits from our Tanh":  func(k toolkit, x, y *node) *node { return k.loss(k.tanh(times(x, y))) },
	"logits from Exp":       func(k toolkit, x, y *node) *node { return k.loss(must(gorgonia.Exp(times(x, y)))) },
	"logits from a softmax": func(k toolkit, x, y *node) *node { return k.loss(k.softMax(times(x, y))) },
	"logits from a reshaped Tanh": func(k toolkit, x, y *node) *node {
		return k.loss(k.bareReshape(must(gorgonia.Tanh(k.reshape(times(x, y), 12))), 3, 4))
	},
	"logits from a reshaped input": func(k toolkit, x, y *node) *node {
		return add(k.loss(k.bareReshape(k.bareReshape(x, 4, 3), 3, 4)), sum(y))
	},
	"logits from our Reshape of an input": func(k toolkit, x, y *node) *node {
		return add(k.loss(k.reshape(k.reshape(x, 4, 3), 3, 4)), sum(y))
	},
	"logits with a later reader": func(k toolkit, x, y *node) *node {
		z := times(x, y)
		return add(k.loss(z), sum(times(z, z)))
	},
	"logits with an earlier reader": func(k toolkit, x, y *node) *node {
		z := times(x, y)
		return add(sum(times(z, z)), k.loss(z))
	},
	"logits that also feed a Reshape": func(k toolkit, x, y *node) *node {
		z := times(x, y)
		return add(sum(k.softMax(k.bareReshape(z, 2, 6))), add(k.loss(z), sum(must(gorgonia.Square(k.reshape(z, 12))))))
	},
	"an input with another reader": func(k toolkit, x, y *node) *node { return add(k.loss(x), sum(times(x, y))) },
	"a scaled loss":                func(k toolkit, x, y *node) *node { return times(k.loss(times(x, y)), sum(y)) },
	"Log downstream":               func(k toolkit, x, y *node) *node { return sum(times(must(gorgonia.Log(k.softMax(x))), y)) },
	"Neg downstream":               func(k toolkit, x, y *node) *node { return sum(times(must(gorgonia.Neg(k.softMax(x))), y)) },
	"Add downstream":               func(k toolkit, x, y *node) *node { return sum(times(add(k.logSoftMax(x), y), y)) },
	"Reshape and Add downstream": func(k toolkit, x, y *node) *node {
		flat := k.reshape(y, 12)
		return sum(times(add(k.bareReshape(k.softMax(x), 12), flat), flat))
	},
	"one upstream gradient for two ops": func(k toolkit, x, y *node) *node {
		return sum(must(gorgonia.Square(add(k.softMax(x), k.logSoftMax(y)))))
	},
	"an upstream gradient that is also an input's": func(k toolkit, x, y *node) *node {
		return sum(must(gorgonia.Square(add(k.softMax(x), y))))
	},
	"a residual connection": func(k toolkit, x, y *node) *node {
		z := times(x, y)
		return k.loss(add(z, k.softMax(k.tanh(z))))
	},
}

func TestNoWriteInPlaceChangesAResult(t *testing.T) {
	onEach(t, machineBackends(), func(t *testing.T, b backend) {
		for name, build := range hazards {
			x, y := randomValue(seeded(1), tensor.Float64, 1, 3, 4), randomValue(seeded(2), tensor.Float64, 1, 3, 4)
			before := append(floats(x), floats(y)...)
			run := func(k toolkit, b backend) outcome {
				return trial{inputs: []gorgonia.Value{x, y}, wrt: 2, build: func(in []*node) []*node {
					return []*node{build(k, in[0], in[1])}
				}}.run(t, b)
			}
			t.Run(name, func(t *testing.T) {
				if b.lisp && name == "logits that also feed a Reshape" {
					t.Skip("on the Lisp machine Gorgonia's Reshape replaces its input's gradient instead of adding to it")
				}
				want, got := run(nativeKit, plainTape), run(fusedKit, b)
				requireClose(t, "cost", tensor.Float64, floats(got.outputs[0]), floats(want.outputs[0]))
				for i := range want.grads {
					requireClose(t, fmt.Sprint("gradient ", i), tensor.Float64, floats(got.grads[i]), floats(want.grads[i]))
				}
				requireSame(t, before, append(floats(x), floats(y)...))
			})
		}
	})
}

func TestInPlaceLossGivesUpAnInputButNoParameter(t *testing.T) {
	fresh := func() gorgonia.Value { return randomValue(seeded(1), tensor.Float64, 1, 3, 4) }
	want := defaultLoss(2, 0, 3).reference(floats(fresh()), 4, []float64{1}).dx
	start := func(b backend) (*node, gorgonia.Value, gorgonia.VM) {
		logits := fresh()
		x := leaf(gorgonia.NewGraph(), "x", logits)
		get(gorgonia.Grad(fusedKit.loss(x), x))
		return x, logits, b.start(t, x.Graph(), gorgonia.Nodes{x})
	}

	x, logits, vm := start(plainTape)
	require.NoError(t, vm.RunAll())
	require.Equal(t, value.Address(logits), value.Address(get(x.Grad())))
	requireClose(t, "the input", tensor.Float64, floats(logits), want)

	for _, b := range []backend{dualTape, allDual} {
		x, logits, vm = start(b)
		require.NoError(t, vm.RunAll())
		requireSame(t, floats(fresh()), floats(logits))
		requireClose(t, "the gradient", tensor.Float64, floats(get(x.Grad())), want)
	}
}

func TestEvaluatingPartOfAGraphKeepsTheLogits(t *testing.T) {
	logits := randomValue(seeded(1), tensor.Float64, 1, 3, 4)
	before, g := floats(logits), gorgonia.NewGraph()
	x := leaf(g, "x", logits)
	loss := fusedKit.loss(x)
	get(gorgonia.Grad(loss, x))
	require.NoError(t, gorgonia.NewTapeMachine(g.ExactSubgraphRoots(loss)).RunAll())
	requireSame(t, before, floats(logits))
	requireClose(t, "loss", tensor.Float64, floats(loss.Value()), defaultLoss(2, 0, 3).reference(before, 4, []float64{1}).loss)
}

func TestSoftMaxLeavesTheUsersUpstreamAlone(t *testing.T) {
	g, dy := gorgonia.NewGraph(), randomValue(seeded(2), tensor.Float32, 1, 3, 4)
	before, x := floats(dy), leaf(g, "x", randomValue(seeded(1), tensor.Float32, 1, 3, 4))
	get(gorgonia.Backpropagate(gorgonia.Nodes{must(ops.SoftMax(x))}, gorgonia.Nodes{leaf(g, "dy", dy)}, gorgonia.Nodes{x}))
	require.NoError(t, gorgonia.NewTapeMachine(g).RunAll())
	requireSame(t, before, floats(dy))
}

func allocatedBy(f func()) int {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return int(after.TotalAlloc - before.TotalAlloc)
}

func TestBuffersOfAStep(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2)) // each worker adds a little
	const rows, width, classes = 512, 4, 8192
	const logitBytes = rows * classes * 4
	for _, c := range []struct {
		name    string
		buffers int
		head    func(labels *node) nn.Layer
	}{
		{"a loss", 2, func(y *node) nn.Layer { return nn.CrossEntropyLoss{Labels: y} }},
		{"a loss in place", 1, func(y *node) nn.Layer {
			return nn.CrossEntropyLoss{Labels: y, Options: []ops.LossOption{ops.WithInPlaceBackward()}}
		}},
		// Its input, its output, and one gradient that serves for both.
		{"a softmax", 3, func(y *node) nn.Layer { return nn.Sequential{nn.SoftMax{}, nn.CrossEntropyLoss{Labels: y}} }},
	} {
		g, params := gorgonia.NewGraph(), nn.NewParams(tensor.Float32, 1)
		model := nn.Sequential{get(nn.NewLinear(params, "l", width, classes)), c.head(leaf(g, "y", labelsOf(make([]int, rows), rows)))}
		get(gorgonia.Grad(must(model.Forward(leaf(g, "x", randomValue(seeded(1), tensor.Float32, 1, rows, width)))), params.Nodes(g)...))
		vm, solver := gorgonia.NewTapeMachine(g), nn.NewAdamW(0.1)
		step := func() { train(t, vm, solver, params.Nodes(g), 1) }
		require.Equal(t, c.buffers, allocatedBy(step)/logitBytes, c.name)
		// The least of a few, since a worker may yet have to grow its scratch memory.
		require.Less(t, min(allocatedBy(step), allocatedBy(step), allocatedBy(step)), 64<<10, c.name)
	}
}

func TestAClonedGraphSharesNoBuffer(t *testing.T) {
	g := gorgonia.NewGraph()
	y := must(ops.SoftMax(leaf(g, "x", valueOf(tensor.Float64, []float64{0, 0}, 2))))
	other := g.Clone().(*gorgonia.ExprGraph)
	require.NoError(t, gorgonia.Let(other.ByName("x")[0], valueOf(tensor.Float64, []float64{0, -inf}, 2)))
	require.NoError(t, gorgonia.NewTapeMachine(g).RunAll())
	require.NoError(t, gorgonia.NewTapeMachine(other).RunAll())
	require.Equal(t, []float64{0.5, 0.5}, floats(y.Value()))
	require.Equal(t, []float64{1, 0}, floats(other.AllNodes()[1].Value()))
}
