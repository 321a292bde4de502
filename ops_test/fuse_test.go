package ops_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad/native"
	internal "github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/fuse"
)

// randomGraph chains some patterns. It returns their results, and last a cost of them all.
func randomGraph(seed int, dt tensor.Dtype, chosen []pattern) (*algebra, []term) {
	a := &algebra{Rand: seeded(seed), graph: gorgonia.NewGraph(), dt: dt}
	pool, results, cost := []term{a.square()}, []term(nil), a.sumAll(a.square())
	// A new node each time, since Gorgonia merges a softmax with a log-softmax of the same one.
	fresh := func() term { return a.tanh(a.add(pool[a.IntN(len(pool))], a.square())) }
	for _, p := range chosen {
		operands := []term{fresh(), fresh(), fresh()}
		built := p.build(a, operands[0], operands[1], operands[2])
		unused := slices.DeleteFunc(operands, func(x term) bool { return len(internal.Readers(x.node)) > 0 })
		for _, y := range append(built, unused...) {
			results = append(results, y)
			if y.Dims() == 2 {
				pool = append(pool, y)
			}
			if !y.IsScalar() {
				y = a.sumAll(a.mul(a.leaf(y.Shape()...), y))
			}
			cost = a.add(cost, y)
		}
	}
	return a, append(results, cost)
}

// checkRewritten compares the values, and the gradients of all leaves, with plain float64 arithmetic.
func checkRewritten(t *testing.T, b backend, a *algebra, results []term, what string) fuse.Report {
	t.Helper()
	got := make([]gorgonia.Value, len(results))
	for i, y := range results {
		gorgonia.Read(y.node, &got[i])
	}
	cost := results[len(results)-1]
	outputs, report, err := fuse.Rewrite(cost.node)
	require.NoError(t, err, what)
	what = fmt.Sprint(what, "\n", report, "\n")
	nodes := len(a.graph.AllNodes())
	again, second, err := fuse.Rewrite(outputs...)
	require.NoError(t, err)
	require.True(t, outputs[0] == again[0] && nodes == len(a.graph.AllNodes()), "%srewriting twice changes something:\n%v", what, second)

	used := slices.DeleteFunc(slices.Clone(a.leaves), func(n *node) bool { return !slices.Contains(a.graph.ExactSubgraphRoots(outputs[0]).AllNodes(), n) })
	get(gorgonia.Grad(outputs[0], used...))
	vm := b.start(t, fuse.Prune(a.graph), used)
	require.NoError(t, vm.RunAll(), what)
	for i, y := range results {
		requireNear(t, fmt.Sprint(what, "result ", i), a.dt, floats(got[i]), y.eval(), 4)
	}
	for i, n := range a.leaves {
		require.Equal(t, a.values[i], floats(n.Value()), "%s%v has changed", what, n)
		gradient := repeated(0, len(a.values[i]))
		if slices.Contains(used, n) {
			gradient = floats(get(n.Grad()))
		}
		const h = 1e-6
		direction, saved := normals(a.Rand, len(gradient), 1), slices.Clone(a.values[i])
		moved := func(by float64) float64 {
			addScaledTo(a.values[i], direction, by)
			defer copy(a.values[i], saved)
			a.epoch++
			return cost.at(0)
		}
		want := (moved(h) - moved(-h)) / (2 * h)
		allowed := map[tensor.Dtype]float64{tensor.Float32: 1e-5, tensor.Float64: 1e-7}[a.dt] * (4 + math.Sqrt(dotOf(gradient, gradient)))
		require.InDelta(t, want, dotOf(gradient, direction), allowed, "%sthe gradient of %v", what, n)
	}
	require.NoError(t, vm.Close())
	return report
}

func TestEachPatternFusesAndEachLookAlikeDoesNot(t *testing.T) {
	for _, p := range patterns {
		t.Run(p.name, func(t *testing.T) {
			for seed := range 12 {
				a, results := randomGraph(seed, tensor.Float64, []pattern{p})
				report := checkRewritten(t, plainTape, a, results, fmt.Sprint("seed ", seed))
				require.Positive(t, report.Count(p.by), "seed %d:\n%v", seed, report)
				require.Zero(t, report.Count(p.notBy), "seed %d:\n%v", seed, report)
				require.Contains(t, report.String(), p.reportSays, "seed %d", seed)
			}
		})
	}
}

func TestRandomGraphsOfPatternsAndLookAlikes(t *testing.T) {
	onEach(t, []backend{plainTape, dualTape, planned, simulated, onGPU}, func(t *testing.T, b backend) {
		for seed := range 40 {
			r, chosen := seeded(seed), make([]pattern, 4)
			for i := range chosen {
				chosen[i] = patterns[r.IntN(len(patterns))]
			}
			a, results := randomGraph(seed, floatTypes[seed%2], chosen)
			checkRewritten(t, b, a, results, fmt.Sprint("seed ", seed))
		}
	})
}

func rewritten(t *testing.T, n *node, want map[fuse.Rule]int) *node {
	t.Helper()
	outputs, report, err := fuse.Rewrite(n)
	require.NoError(t, err)
	for rule, count := range want {
		require.Equal(t, count, report.Count(rule), "%s in:\n%v", rule, report)
	}
	return outputs[0]
}

func TestTheSoftMaxRuleDoesNotBreakUpAttention(t *testing.T) {
	r := seeded(1)
	draw := func(shape ...int) gorgonia.Value { return randomValue(r, tensor.Float64, 1, shape...) }
	plain := func(q, k, v, mask *node) *node {
		scores := must(gorgonia.Div(must(gorgonia.BatchedMatMul(q, must(gorgonia.Transpose(k, 0, 1, 3, 2)))), must(gorgonia.Sqrt(q.Graph().AddNode(gorgonia.NewConstant(32.0))))))
		return must(gorgonia.BatchedMatMul(must(gorgonia.SoftMax(must(gorgonia.BroadcastAdd(scores, mask, nil, []byte{0, 1})))), v))
	}
	reference := func(in ...*node) (*node, error) {
		full, _, err := gorgonia.Broadcast(must(native.Reshape(in[3], tensor.Shape{1, 256})), leaf(in[0].Graph(), "like", draw(8, 256)), gorgonia.NewBroadcastPattern([]byte{0}, nil))
		return native.Attention(in[0], in[1], in[2], 1/math.Sqrt(32), must(native.Reshape(must(full, err), tensor.Shape{4, 2, 16, 16})))
	}
	onEach(t, []backend{plainTape, onGPU}, func(t *testing.T, b backend) {
		pruned := b
		pruned.start = func(t *testing.T, g *gorgonia.ExprGraph, params gorgonia.Nodes) gorgonia.VM {
			return b.start(t, fuse.Prune(g), params)
		}
		for _, build := range []func(in []*node) *node{
			func(in []*node) *node { return plain(in[0], in[1], in[2], in[3]) },
			func(in []*node) *node { return must(reference(in...)) },
		} {
			checkGradient(t, pruned, func(in ...*node) (*node, error) {
				return rewritten(t, build(in), map[fuse.Rule]int{fuse.Attention: 1, fuse.SoftMax: 0, fuse.ScaledSoftMax: 0, fuse.Product: 0}), nil
			}, reference, allVaried([]gorgonia.Value{draw(4, 2, 16, 32), draw(4, 2, 16, 32), draw(4, 2, 16, 32), draw(1, 1, 16, 16)})...)
		}
	})
}

func TestEveryKindOfNativeProductIsRewritten(t *testing.T) {
	r := seeded(2)
	batched := func(transposes ...bool) func(a, b *node) (*node, error) {
		return func(a, b *node) (*node, error) { return gorgonia.BatchedMatMul(a, b, transposes...) }
	}
	for _, c := range []struct {
		op   func(a, b *node) (*node, error)
		a, b []int
	}{
		{gorgonia.Mul, []int{3, 5}, []int{5}}, {gorgonia.Mul, []int{5}, []int{5}},
		{gorgonia.Mul, []int{1, 3}, []int{3, 5}}, {batched(), []int{2, 3, 4}, []int{2, 4, 5}}, {batched(true, true), []int{2, 2, 4, 3}, []int{2, 2, 5, 4}},
	} {
		checkGradient(t, plainTape,
			func(in ...*node) (*node, error) {
				return rewritten(t, must(c.op(in[0], in[1])), map[fuse.Rule]int{fuse.Product: 1}), nil
			},
			func(in ...*node) (*node, error) { return c.op(in[0], in[1]) },
			varied(randomValue(r, tensor.Float64, 1, c.a...)), varied(randomValue(r, tensor.Float64, 1, c.b...)))
	}
	// The native gradients of these fail to run, so the references take the vectors as matrices.
	for _, c := range []struct {
		op                   func(a, b *node) (*node, error)
		b, left, right, both []int
	}{
		{gorgonia.Mul, []int{3, 5}, []int{1, 3}, []int{3, 5}, []int{5}},
		{gorgonia.OuterProd, []int{5}, []int{3, 1}, []int{1, 5}, []int{3, 5}},
	} {
		checkGradient(t, plainTape,
			func(in ...*node) (*node, error) {
				return rewritten(t, must(c.op(in[0], in[1])), map[fuse.Rule]int{fuse.Product: 1}), nil
			},
			func(in ...*node) (*node, error) {
				return ops.Reshape(must(gorgonia.Mul(must(ops.Reshape(in[0], c.left)), must(ops.Reshape(in[1], c.right)))), c.both)
			},
			varied(randomValue(r, tensor.Float64, 1, 3)), varied(randomValue(r, tensor.Float64, 1, c.b...)))
	}
}

// Gorgonia turns log(p·y) into log p + log y, and leaves the product in the graph.
func TestTheProductThatGorgoniaLeavesBehindIsPruned(t *testing.T) {
	g, r := gorgonia.NewGraph(), seeded(1)
	x, y := leaf(g, "x", randomValue(r, tensor.Float64, 1, 3, 4)), leaf(g, "y", valueOf(tensor.Float64, repeated(0.5, 12), 3, 4))
	product := must(gorgonia.HadamardProd(must(gorgonia.SoftMax(must(gorgonia.Tanh(x)))), y))
	_, report, err := fuse.Rewrite(must(gorgonia.Mean(must(gorgonia.Log(product)))))
	require.NoError(t, err)
	require.NotContains(t, report.String(), fuse.Warning)
	require.False(t, fuse.Prune(g).AllNodes().Contains(product))
}

func TestARewriteCorrectsTheNativeOps(t *testing.T) {
	run := func(y *node, rule fuse.Rule) []float64 {
		y = rewritten(t, y, map[fuse.Rule]int{rule: 1})
		require.NoError(t, fuse.NewTapeMachine(y.Graph()).RunAll())
		return floats(y.Value())
	}
	of := func(values []float64, shape ...int) *node {
		return leaf(gorgonia.NewGraph(), "x", valueOf(tensor.Float32, values, shape...))
	}
	require.Equal(t, []float64{1, 0, 0.5, 0.5}, run(must(gorgonia.SoftMax(of([]float64{200, 0, 0, 0}, 2, 2))), fuse.SoftMax))
	require.InDeltaSlice(t, []float64{3 + math.Ln2}, run(must(gorgonia.LogSumExp(of([]float64{3, 3}, 2), 0)), fuse.LogSumExp), 1e-6)

	x := of(repeated(1, 4000), 4000)
	y := rewritten(t, must(gorgonia.Dropout(x, 0.2)), map[fuse.Rule]int{fuse.Dropout: 1})
	var kept gorgonia.Value
	gorgonia.Read(y, &kept)
	get(gorgonia.Grad(must(gorgonia.Sum(y)), x))
	var masks [][]float64
	for _, opts := range [][]gorgonia.VMOpt{nil, nil, {gorgonia.EvalMode()}} {
		require.NoError(t, fuse.NewTapeMachine(x.Graph(), opts...).RunAll())
		require.Equal(t, floats(kept), floats(get(x.Grad())))
		require.InDelta(t, 4000, total(floats(kept)), 200)
		masks = append(masks, floats(kept))
	}
	require.Equal(t, []float64{0, 1.25}, slices.Compact(slices.Sorted(slices.Values(masks[0]))))
	require.NotEqual(t, masks[0], masks[1])
	require.Equal(t, repeated(1, 4000), masks[2])
}

// classifier is a small network as Gorgonia's users write it, with one of our ops among theirs.
func classifier() (cost, logits *node, weights gorgonia.Nodes) {
	g, r := gorgonia.NewGraph(), seeded(3)
	input := func(name string, shape ...int) *node {
		return leaf(g, name, randomValue(r, tensor.Float64, 1, shape...))
	}
	weights = gorgonia.Nodes{input("first", 5, 6), input("second", 6, 3)}
	logits = must(gorgonia.Mul(must(ops.GELU(must(gorgonia.Mul(input("x", 4, 5), weights[0])))), weights[1]))
	picked := must(gorgonia.HadamardProd(input("y", 4, 3), must(gorgonia.Log(must(gorgonia.SoftMax(logits))))))
	return must(gorgonia.Neg(must(gorgonia.Mean(picked)))), logits, weights
}

func TestForgettingToPruneOnlyCostsTime(t *testing.T) {
	gradients := func(b backend, rewrite, prune bool) []float64 {
		cost, _, weights := classifier()
		g := cost.Graph()
		if rewrite {
			cost = rewritten(t, cost, map[fuse.Rule]int{fuse.LinearCrossEntropy: 1, fuse.Product: 1})
		}
		if !b.lisp {
			get(gorgonia.Grad(cost, weights...))
		}
		if prune {
			g = fuse.Prune(g)
			require.False(t, slices.ContainsFunc(g.AllNodes(), func(n *node) bool { return internal.Kind(n) != "" && !n.IsScalar() }), "a native op is left")
		}
		require.NoError(t, b.start(t, g, weights).RunAll())
		return slices.Concat(floats(cost.Value()), floats(get(weights[0].Grad())), floats(get(weights[1].Grad())))
	}
	onEach(t, machineBackends(), func(t *testing.T, b backend) {
		for _, prune := range []bool{false, true} {
			require.InDeltaSlice(t, gradients(plainTape, false, false), gradients(b, true, prune), 1e-12)
		}
	})
}

func TestWhatWasNotRewrittenStillRuns(t *testing.T) {
	cost, logits, weights := classifier()
	other := must(gorgonia.Sum(must(gorgonia.Reshape(logits, tensor.Shape{12}))))
	require.NoError(t, runGraph(cost))
	want := floats(other.Value())
	outputs, report, err := fuse.Rewrite(cost)
	require.NoError(t, err)
	require.Contains(t, report.String(), "it was not rewritten, so the native nodes that it reads still run")
	get(gorgonia.Grad(outputs[0], weights...))
	cost.Graph().UnbindAllNonInputs()
	require.NoError(t, fuse.NewTapeMachine(cost.Graph()).RunAll())
	require.Equal(t, want, floats(other.Value()))
}

func TestARewrittenLossOverwritesOnlyWhatIsItsOwn(t *testing.T) {
	for _, c := range []struct{ leaf, wanted, overwrites bool }{{overwrites: true}, {wanted: true}, {leaf: true}} {
		x := zeros(2, 3)
		logits := x
		if !c.leaf {
			logits = must(gorgonia.Neg(must(gorgonia.Reshape(x, x.Shape()))))
		}
		targets := leaf(x.Graph(), "y", valueOf(tensor.Float32, []float64{1, 0, 0, 0, 1, 0}, 2, 3))
		wanted := gorgonia.Nodes{must(gorgonia.Mean(must(gorgonia.HadamardProd(targets, must(gorgonia.LogSoftMax(logits))))))}
		if c.wanted {
			wanted = append(wanted, logits)
		}
		outputs, _, err := fuse.Rewrite(wanted...)
		require.NoError(t, err)
		get(gorgonia.Grad(outputs[0], x))
		require.NoError(t, fuse.NewTapeMachine(x.Graph()).RunAll())
		logits = internal.Children(internal.Children(outputs[0])[0])[0]
		require.Equal(t, c.overwrites, value.Address(logits.Value()) == value.Address(logits.Deriv().Value()), "%+v", c)
		require.Equal(t, repeated(0, 6), floats(x.Value()))
	}
}

func TestOpsWithStateAreNotSharedWithDeadNodes(t *testing.T) {
	image := func() *node {
		x := leaf(gorgonia.NewGraph(), "x", randomValue(seeded(1), tensor.Float64, 1, 2*3*4*4))
		return must(gorgonia.Reshape(x, tensor.Shape{2, 3, 4, 4}))
	}
	pooled := must(gorgonia.MaxPool2D(image(), tensor.Shape{2, 2}, []int{0, 0}, []int{2, 2}))
	again := rewritten(t, pooled, map[fuse.Rule]int{fuse.Reshape: 1})
	require.NotSame(t, pooled.Op(), again.Op())
	require.NoError(t, runGraph(again))
	require.Equal(t, floats(pooled.Value()), floats(again.Value()))

	normalised, _, _, _, err := gorgonia.BatchNorm(image(), nil, nil, 0.9, 1e-5)
	require.NoError(t, err)
	outputs, report, err := fuse.Rewrite(normalised)
	require.NoError(t, err)
	require.Same(t, normalised, outputs[0])
	require.Contains(t, report.String(), "it may keep state")
	require.Contains(t, report.String(), "this native op is left, and it shares its input's memory")
}

func TestRulesCanBeSwitchedOff(t *testing.T) {
	var without []fuse.Rule
	for _, rule := range []fuse.Rule{fuse.LinearCrossEntropy, fuse.CrossEntropy, fuse.LogSoftMax, ""} {
		cost, _, _ := classifier()
		_, report, err := fuse.Rewriter{Without: without}.Rewrite(cost)
		require.NoError(t, err)
		without = append(without, rule)
		if rule != "" {
			require.Equal(t, 1, report.Count(rule))
		} else {
			require.Contains(t, report.String(), "this native op is left, and it gives NaN")
		}
	}
}

func TestRewriteRefusesBadArguments(t *testing.T) {
	cost, _, weights := classifier()
	get(gorgonia.Grad(cost, weights...))
	for message, outputs := range map[string]gorgonia.Nodes{
		"there are no outputs": nil, "output 0 is nil": {nil}, "output 1 (x) is in no graph, or in another": {zeros(1), zeros(1)}, "rewrite before gorgonia.Grad": {cost},
	} {
		_, _, err := fuse.Rewrite(outputs...)
		require.ErrorContains(t, err, message)
	}
	_, _, err := fuse.Rewriter{Without: []fuse.Rule{"Other"}}.Rewrite(zeros(1))
	require.EqualError(t, err, `fuse.Rewrite: there is no rule "Other"`)
}
