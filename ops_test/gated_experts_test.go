package ops_test

import (
	"cmp"
	"math"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// gatedResults are the parts of a GatedMoE, and each token's experts.
type gatedResults struct {
	y          []float64
	balance, z float64
	load       []int32
	chosen     [][]int
}

// applied is a matrix [out, in], which begins at w, times a vector.
func applied(w, x []float64, out int) []float64 {
	return product(1, out, len(x), x, 0, 1, w, 1, len(x))
}

func swiGLUExpert(gate, up, down, x []float64, hidden int) []float64 {
	ups := applied(up, x, hidden)
	return applied(down, mapped(applied(gate, x, hidden), func(j int, g float64) float64 { return g / (1 + math.Exp(-g)) * ups[j] }), len(x))
}

func sharedReference(s *nn.SharedExpert, x []float64) []float64 {
	if s == nil {
		return make([]float64, len(x))
	}
	weights, factor := func(l *nn.Linear) []float64 { return floats(l.Weight.Value()) }, 1.0
	if s.Weight != nil {
		factor = 1 / (1 + math.Exp(-applied(weights(s.Weight), x, 1)[0]))
	}
	y := swiGLUExpert(weights(s.Gate), weights(s.Up), weights(s.Down), x, s.Up.Weight.Value().Shape()[0])
	return mapped(y, func(_ int, v float64) float64 { return factor * v })
}

// gatedReference works token by token. padded may be nil.
func gatedReference(l *nn.GatedMoE, x []float64, padded []bool) (r gatedResults) {
	router, gateUp, down, shape := floats(l.Router.Weight.Value()), floats(l.GateUp.Value()), floats(l.Down.Value()), l.Down.Value().Shape()
	experts, width, hidden := shape[0], shape[1], shape[2]
	r.load = make([]int32, experts)
	kept, probability := 0.0, make([]float64, experts)
	for token := range len(x) / width {
		row := x[token*width:][:width]
		logits := applied(router, row, experts)
		p, order := statsOf(logits).p, mappedInts(experts, func(e int) int { return e })
		slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(logits[b], logits[a]) })
		order, divisor := order[:l.TopK], 1.0
		if l.Renormalize {
			divisor = total(mapped(make([]float64, l.TopK), func(i int, _ float64) float64 { return p[order[i]] }))
		}
		y := sharedReference(l.Shared, row)
		for _, e := range order {
			out := swiGLUExpert(gateUp[2*e*hidden*width:], gateUp[(2*e+1)*hidden*width:], down[e*width*hidden:], row, hidden)
			y = mapped(y, func(j int, v float64) float64 { return v + p[e]/divisor*out[j] })
		}
		r.y, r.chosen = append(r.y, y...), append(r.chosen, order)
		if padded != nil && padded[token] {
			continue
		}
		kept++
		probability = mapped(probability, func(e int, v float64) float64 { return v + p[e] })
		r.z += math.Pow(logits[order[0]]-math.Log(p[order[0]]), 2)
		for _, e := range order {
			r.load[e]++
		}
	}
	kept = max(kept, 1)
	r.z /= kept
	for e, n := range r.load {
		r.balance += float64(experts) * float64(n) / kept / float64(l.TopK) * probability[e] / kept
	}
	return r
}

func paddingNode(g *gorgonia.ExprGraph, padded []bool) *node {
	if padded == nil {
		return nil
	}
	return leaf(g, "padding", tensor.New(tensor.WithShape(len(padded)), tensor.WithBacking(padded)))
}

// withRouterLosses adds both losses to every output, so that one gradient covers all three.
func withRouterLosses(l *nn.GatedMoE, padded []bool) nn.Layer {
	return nn.Func(func(x *node) (*node, error) {
		parts := get(l.ForwardParts(x, paddingNode(x.Graph(), padded)))
		return gorgonia.Add(must(ops.Cast(parts.Output, parts.ZLoss.Dtype())), add(parts.BalanceLoss, parts.ZLoss))
	})
}

// nativeGatedMoE is withRouterLosses in native ops, for float64 and no shared expert. It runs every expert on every token.
func nativeGatedMoE(l *nn.GatedMoE, r gatedResults, padded []bool) nn.Layer {
	return nn.Func(func(x *node) (*node, error) {
		g, shape, tokens := x.Graph(), l.Down.Value().Shape(), len(r.chosen)
		experts, width, hidden := shape[0], shape[1], shape[2]
		constant := func(name string, at func(i int) float64, shape ...int) *node {
			return leaf(g, name, valueOf(tensor.Float64, mapped(make([]float64, kernel.Product(shape)), func(i int, _ float64) float64 { return at(i) }), shape...))
		}
		linear := func(x, weight *node) *node { return must(gorgonia.Mul(x, must(gorgonia.Transpose(weight)))) }
		matrix := func(stack *nn.Param, i, out, in int) *node {
			return nativeKit.reshape(must(gorgonia.Slice(nativeKit.reshape(must(stack.Node(g)), stack.Value().Size()/(out*in), out*in), gorgonia.S(i))), out, in)
		}
		pairs := total(mapped(make([]float64, experts), func(e int, _ float64) float64 { return float64(r.load[e]) }))
		mean := constant("mean", func(i int) float64 { return truth(padded == nil || !padded[i]) * float64(l.TopK) / pairs }, tokens)
		share := constant("share", func(e int) float64 { return float64(experts) * float64(r.load[e]) / pairs }, experts)
		rows := nativeKit.reshape(x, tokens, width)
		logits := linear(rows, must(l.Router.Weight.Node(g)))
		p, lse := must(native.SoftMax(logits, 1)), nativeKit.reshape(must(native.LogSumExp(logits, 1)), tokens)
		y := sum(times(mean, add(must(gorgonia.Mul(p, share)), must(gorgonia.Square(lse)))))
		weights := times(p, constant("chosen", func(i int) float64 { return truth(slices.Contains(r.chosen[i/experts], i%experts)) }, tokens, experts))
		if l.Renormalize {
			weights = must(gorgonia.BroadcastHadamardDiv(weights, nativeKit.reshape(must(gorgonia.Sum(weights, 1)), tokens, 1), nil, []byte{1}))
		}
		for e := range experts {
			gate, up := linear(rows, matrix(l.GateUp, 2*e, hidden, width)), linear(rows, matrix(l.GateUp, 2*e+1, hidden, width))
			out := linear(times(times(gate, must(gorgonia.Sigmoid(gate))), up), matrix(l.Down, e, width, hidden))
			weight := nativeKit.reshape(must(gorgonia.Slice(weights, nil, gorgonia.S(e))), tokens, 1)
			y = add(must(gorgonia.BroadcastHadamardProd(out, weight, nil, []byte{1})), y)
		}
		return native.Reshape(y, x.Shape())
	})
}

func newGatedMoE(dt tensor.Dtype, c nn.GatedMoEConfig) (*nn.GatedMoE, *nn.Params) {
	params := nn.NewParams(dt, 1)
	return get(nn.NewGatedMoE(params, "moe", c)), params
}

func everyThird(n int) (padded []bool) {
	for i := range n {
		padded = append(padded, i%3 == 1)
	}
	return padded
}

func TestGatedMoEAgainstReferenceAndNativeGraph(t *testing.T) {
	for _, c := range []struct {
		nn.GatedMoEConfig
		tokens int
		padded []bool
	}{
		{nn.GatedMoEConfig{Width: 8, Hidden: 6, Experts: 5, TopK: 1}, 14, nil},
		{nn.GatedMoEConfig{Width: 8, Hidden: 6, Experts: 9, TopK: 2, Renormalize: true}, 4, everyThird(4)}, // some experts get no token
		{nn.GatedMoEConfig{Width: 131, Hidden: 70, Experts: 3, TopK: 2}, 160, everyThird(160)},
		{nn.GatedMoEConfig{Width: 3, Hidden: 2100, Experts: 2, TopK: 2, Renormalize: true}, 6, nil},
	} {
		l, params := newGatedMoE(tensor.Float64, c.GatedMoEConfig)
		x, dy := randomValue(seeded(1), tensor.Float64, 1, 2, c.tokens/2, c.Width), normals(seeded(2), c.tokens*c.Width, 1)
		r := gatedReference(l, floats(x), c.padded)
		_, want := layerRun(t, plainTape, nativeGatedMoE(l, r, c.padded), params, x, dy)
		onEach(t, allBackends(), func(t *testing.T, b backend) {
			got, grads := layerRun(t, b, withRouterLosses(l, c.padded), params, x, dy)
			requireClose(t, "output", tensor.Float64, got, mapped(r.y, func(_ int, v float64) float64 { return v + r.balance + r.z }))
			for i := range want {
				require.Positive(t, largest(want[i]))
				requireClose(t, "gradient", tensor.Float64, grads[i], want[i])
			}
		})
	}
}

func TestGatedMoEWithASharedExpertAgainstFiniteDifferences(t *testing.T) {
	for _, gated := range []bool{false, true} {
		l, params := newGatedMoE(tensor.Float64, nn.GatedMoEConfig{Width: 6, Hidden: 5, Experts: 4, TopK: 2, Renormalize: gated, SharedHidden: 7, GateShared: gated})
		x := randomValue(seeded(1), tensor.Float64, 1, 9, 6)
		onEach(t, []backend{plainTape, planned, onGPU}, func(t *testing.T, b backend) {
			got, _ := layerRun(t, b, l, params, x, normals(seeded(2), 9*6, 1))
			requireClose(t, "output", tensor.Float64, got, gatedReference(l, floats(x), nil).y)
			checkGradient(t, b, func(in ...*node) (*node, error) { return withRouterLosses(l, everyThird(9)).Forward(in[0]) }, nil, varied(x))
		})
	}
}

// runGated runs the layer forward alone.
func runGated(t *testing.T, b backend, l *nn.GatedMoE, x gorgonia.Value, padded []bool) gatedResults {
	t.Helper()
	g := gorgonia.NewGraph()
	parts := get(l.ForwardParts(leaf(g, "x", x), paddingNode(g, padded)))
	var load gorgonia.Value
	gorgonia.Read(parts.Load, &load)
	vm := b.start(t, g, nil)
	defer func() { require.NoError(t, vm.Close()) }()
	require.NoError(t, vm.RunAll())
	return gatedResults{
		y: floats(parts.Output.Value()), balance: floats(parts.BalanceLoss.Value())[0], z: floats(parts.ZLoss.Value())[0],
		load: slices.Clone(kernel.Elements[int32](packed(load))),
	}
}

func TestGatedMoELeavesPaddingOut(t *testing.T) {
	const tokens = 30
	l, _ := newGatedMoE(tensor.Float32, nn.GatedMoEConfig{Width: 8, Hidden: 6, Experts: 5, TopK: 2})
	x := randomValue(seeded(1), tensor.Float32, 1, tokens, 8)
	onEach(t, []backend{planned, onGPU}, func(t *testing.T, b backend) {
		for _, padded := range [][]bool{nil, everyThird(tokens), slices.Repeat([]bool{true}, tokens)} {
			got, want := runGated(t, b, l, x, padded), gatedReference(l, floats(x), padded)
			require.Equal(t, want.load, got.load)
			requireClose(t, "parts", tensor.Float32, append(got.y, got.balance, got.z), append(want.y, want.balance, want.z))
		}
	})
}

func TestGatedMoERoutesInFloat32(t *testing.T) {
	l, _ := newGatedMoE(half.BFloat16, nn.GatedMoEConfig{Width: 2, Hidden: 3, Experts: 3, TopK: 1})
	setParam(l.Router.Weight, []float64{4, 0, 4, 1.0 / 128, 4, 1.0 / 128}) // 4.0078 is 4 in bfloat16
	onEach(t, []backend{planned, onGPU}, func(t *testing.T, b backend) {
		require.Equal(t, []int32{0, 5, 0}, runGated(t, b, l, valueOf(half.BFloat16, repeated(1, 10), 5, 2), nil).load)
	})
}

func TestGatedMoEInHalfTypes(t *testing.T) {
	const tokens, width = 50, 70
	c := nn.GatedMoEConfig{Width: width, Hidden: 83, Experts: 4, TopK: 2, Renormalize: true}
	x, dy := valueOf(tensor.Float32, dyadic(1, tokens*width), tokens, width), dyadic(2, tokens*width)
	onEach(t, append(hostBackends(), onGPU), func(t *testing.T, b backend) {
		if b.isa != nil {
			b = halfTape // Gorgonia cannot add two half gradients
		}
		for _, dt := range halfTypes {
			narrow, narrowParams := newGatedMoE(dt, c)
			wide, wideParams := newGatedMoE(tensor.Float32, c)
			for i, p := range wideParams.All() {
				setParam(p, floats(narrowParams.All()[i].Value()))
			}
			want, wantGrads := layerRun(t, b, wide, wideParams, x, dy)
			got, grads := layerRun(t, b, narrow, narrowParams, x, dy)
			require.Equal(t, want, got)
			require.Equal(t, wantGrads[0], grads[0])
			require.Equal(t, rounded(dt, slices.Concat(wantGrads[1:]...)), slices.Concat(grads[1:]...))

			got, grads = layerRun(t, b, nn.Sequential{nn.Cast{To: dt}, wide}, wideParams, x, dy)
			requireClose(t, "output", dt, got, want)
			requireClose(t, "gradients", dt, slices.Concat(grads...), slices.Concat(wantGrads...))
		}
	})
}

func TestGatedMoEKeepsTokensApart(t *testing.T) {
	const tokens, width = 230, 150
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	l, _ := newGatedMoE(tensor.Float32, nn.GatedMoEConfig{Width: width, Hidden: 90, Experts: 6, TopK: 3, Renormalize: true, SharedHidden: 20, GateShared: true})
	x := normals(seeded(1), tokens*width, 1)
	x[len(x)-1] = nan
	want := runGated(t, planned, l, valueOf(tensor.Float32, x, tokens, width), nil).y
	require.True(t, math.IsNaN(want[len(want)-width]))
	for i, n := range []int{1, 7, 64, tokens - 1} {
		runtime.GOMAXPROCS(1 + 2*i)
		require.Equal(t, want[:n*width], runGated(t, planned, l, valueOf(tensor.Float32, x[:n*width], n, width), nil).y, "%d tokens", n)
	}
}

func TestGatedMoELearnsWithFrozenExpertsOrWithout(t *testing.T) {
	const tokens, width = 64, 8
	c := nn.GatedMoEConfig{Width: width, Hidden: 16, Experts: 4, TopK: 2, Renormalize: true}
	x := randomValue(seeded(1), tensor.Float32, 1, tokens, width)
	onEach(t, []backend{planned, onGPU}, func(t *testing.T, b backend) {
		for _, trained := range []int{1, 3} {
			l, params := newGatedMoE(tensor.Float32, c)
			target := valueOf(tensor.Float32, gatedReference(l, floats(x), nil).y, tokens, width)
			for i, p := range params.All()[:trained] {
				setParam(p, normals(seeded(i+2), p.Value().Size(), 0.1))
			}
			g := gorgonia.NewGraph()
			cost := must(gorgonia.Mean(must(ops.Square(must(ops.Sub(must(l.Forward(leaf(g, "x", x))), leaf(g, "target", target)))))))
			var loss gorgonia.Value
			gorgonia.Read(cost, &loss)
			wrt := params.Nodes(g)[:trained]
			get(gorgonia.Grad(cost, wrt...))
			vm, solver := b.start(t, g, wrt), gorgonia.NewAdamSolver(gorgonia.WithLearnRate(0.03))
			var losses []float64
			for range 100 {
				require.NoError(t, vm.RunAll())
				require.NoError(t, solver.Step(gorgonia.NodesToValueGrads(wrt)))
				losses = append(losses, floats(loss)[0])
				vm.Reset()
			}
			require.NoError(t, vm.Close())
			require.Less(t, losses[len(losses)-1], losses[0]*0.75, "%d parameters", trained)
		}
	})
}

func TestGatedMoEErrors(t *testing.T) {
	for want, c := range map[string]nn.GatedMoEConfig{
		"its Width, Hidden and Experts are 4, 0 and 2": {Width: 4, Experts: 2, TopK: 1},
		"top-k is 3":         {Width: 4, Hidden: 4, Experts: 2, TopK: 3},
		"SharedHidden is -1": {Width: 4, Hidden: 4, Experts: 2, TopK: 1, SharedHidden: -1},
		"GateShared is set":  {Width: 4, Hidden: 4, Experts: 2, TopK: 1, GateShared: true},
	} {
		_, err := nn.NewGatedMoE(nn.NewParams(tensor.Float32, 1), "moe", c)
		require.ErrorContains(t, err, "nn.NewGatedMoE: "+want)
	}
	l, _ := newGatedMoE(tensor.Float32, nn.GatedMoEConfig{Width: 4, Hidden: 3, Experts: 2, TopK: 1})
	g := gorgonia.NewGraph()
	x, swapped := leaf(g, "x", randomValue(seeded(1), tensor.Float32, 1, 5, 4)), *l
	swapped.Down = l.GateUp
	for want, err := range map[string]error{
		"want a layer from NewGatedMoE":            errorOf(new(nn.GatedMoE).Forward(x)),
		"x is nil":                                 errorOf(l.Forward(nil)),
		"moe.gate.weight wants float32 [... 4]":    errorOf(l.Forward(nativeKit.reshape(x, 4, 5))),
		"[experts width hidden]":                   errorOf(swapped.Forward(x)),
		"a bool or a uint8 for each of 5 tokens":   errorOf(l.ForwardParts(x, paddingNode(g, everyThird(4)))),
		"padding is float32 [5 4]; want a bool or": errorOf(l.ForwardParts(x, x)),
	} {
		require.ErrorContains(t, err, "nn.GatedMoE: ")
		require.ErrorContains(t, err, want)
	}
}
