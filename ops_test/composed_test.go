package ops_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/fuse"
	"github.com/fusegrad/fusegrad/ops/half"
)

// Each op's input and result have other readers, native and ours, which may work in place.
func TestExportedOpsAmongNativeOps(t *testing.T) {
	cases := append(unaryCases(4, 4),
		sliceCase([]int{4, 4}, 1, 1, 3), gatherCase([]int{4, 4}, 1, []int{3, 3, 0}, 3), embeddingCase(6), topKCase([]int{4, 4}, 0, 2),
		concatCase([]int{4, 4}, 1, 2, 3), linearCase([]int{3}, 4, 5, true))
	for _, o := range binaryOps {
		cases = append(cases, o.on([]int{4, 4}, []int{4}, nil), o.on([]int{4, 4}, []int{4, 4}, nil))
	}
	among := func(c opCase, in ...*node) (*node, error) {
		in = slices.Clone(in)
		in[0] = must(gorgonia.Sigmoid(in[0]))
		y := must(c.op(in...))
		z := must(gorgonia.Add(must(gorgonia.Sin(y)), must(ops.Mul(y, y))))
		return gorgonia.Add(must(gorgonia.Sum(must(gorgonia.Square(z)))), must(gorgonia.Sum(must(gorgonia.Cos(in[0])))))
	}
	for _, c := range cases {
		build := func(in ...*node) (*node, error) { return among(c, in...) }
		inputs := c.inputs(tensor.Float64)
		t.Run(c.name, func(t *testing.T) {
			checkGradient(t, plainTape, build, nil, allVaried(inputs)...)
			run := trial{inputs: inputs, wrt: len(c.shapes), build: func(in []*node) []*node { return []*node{must(build(in...))} }}
			want := run.run(t, plainTape)
			onEach(t, machineBackends()[1:], func(t *testing.T, b backend) {
				got := run.run(t, b)
				requireClose(t, "value", tensor.Float64, floats(got.outputs[0]), floats(want.outputs[0]))
				for i := range want.grads {
					requireClose(t, fmt.Sprint("gradient ", i), tensor.Float64, floats(got.grads[i]), floats(want.grads[i]))
				}
			})
		})
	}
}

// The model learns a target for each id, through every exported op.
func TestAModelOfExportedOpsTrains(t *testing.T) {
	const count, width = 6, 8
	onEach(t, trainingBackends(), func(t *testing.T, b backend) {
		for _, dt := range []tensor.Dtype{tensor.Float32, half.BFloat16} {
			g, r := gorgonia.NewGraph(), seeded(1)
			var weights gorgonia.Nodes
			weight := func(shape ...int) *node {
				weights = append(weights, leaf(g, fmt.Sprint("weight ", len(weights)), randomValue(r, tensor.Float32, 0.1, shape...)))
				return weights[len(weights)-1]
			}
			row := func() *node { return must(ops.Cast(weight(width), dt)) }
			features := nn.Concat{Axis: 1}
			for _, u := range unaryOps {
				if u.positive {
					u.layer = nn.Sequential{nn.Exp{}, u.layer}
				}
				features.Branches = append(features.Branches, u.layer)
			}
			features.Branches = append(features.Branches, nn.TopK{K: 3, Axis: 1}, nn.Slice{Axis: 1, End: 3}, nn.Detach{},
				nn.Gather{Axis: 1, Indices: leaf(g, "columns", labelsOf([]int{7, 7}, 2))})
			ids := leaf(g, "ids", labelsOf(rangeOf(0, count), count))
			h := must(nn.Sequential{
				nn.Cast{To: dt}, nn.Add{Term: row()}, nn.Mul{By: must(ops.Cos(row()))}, nn.Div{By: must(ops.Exp(row()))}, features,
			}.Forward(must(ops.Embedding(weight(count, width), ids))))
			y := must(ops.Cast(must(ops.Linear(h, weight(1, h.Shape()[1]), weight(1))), tensor.Float32))
			targets := leaf(g, "targets", valueOf(tensor.Float32, []float64{1, -1, 2, 0, -2, 1}, count, 1))
			cost := must(gorgonia.Mean(must(ops.Square(must(ops.Sub(y, targets))))))
			get(gorgonia.Grad(cost, weights...))

			var vm gorgonia.VM
			switch {
			case b.name == plainTape.name:
				vm = halfTape.start(t, g, weights)
			case b.accumulates:
				vm = b.start(t, g, weights)
			default:
				vm = b.startKeeping(t, g, weights...)
			}
			solver, costs := nn.NewAdamW(0.01), []float64(nil)
			for range 60 {
				vm.Reset()
				require.NoError(t, vm.RunAll())
				costs = append(costs, floats(cost.Value())[0])
				require.NoError(t, solver.Step(gorgonia.NodesToValueGrads(weights)))
			}
			require.Greater(t, costs[0], 1.0)
			require.Less(t, costs[len(costs)-1], 0.05, dt)
			require.NoError(t, vm.Close())
		}
	})
}

func TestBadArgumentsOfExportedOps(t *testing.T) {
	g := gorgonia.NewGraph()
	of := func(shape ...int) *node { return unbound(g, fmt.Sprint(shape), tensor.Float32, shape...) }
	x, ids, wide := of(2, 3), unbound(g, "ids", tensor.Int, 2), unbound(g, "wide", tensor.Float64, 2, 3)
	topK := func(x *node, k, axis int) error { return errorOf(nn.TopK{K: k, Axis: axis}.Forward(x)) }
	for _, c := range []struct {
		err     error
		message string
	}{
		{errorOf(ops.Mul(x, of(2))), "ops.Mul: a is float32 [2 3] and b is float32 [2]; want one type, and shapes that broadcast"},
		{errorOf(ops.Div(x, wide)), "ops.Div: a is float32 [2 3] and b is float64 [2 3]"},
		{errorOf(ops.Sub(nil, x)), "ops.Sub: a is nil"},
		{errorOf(ops.Add(x, ids)), "ops.Add: b has type int"},
		{errorOf(ops.Mul(of(1<<32, 1), of(1<<32))), "ops.Mul: the result's"},
		{errorOf(nn.Residual{nn.Slice{End: 1}}.Forward(x)), "ops.Add: a is float32 [1 3] and b is float32 [2 3]; want one type and shape"},
		{errorOf(ops.Scale(wide, nan)), "ops.Scale: factor is NaN; want a finite number"},
		{errorOf(ops.Scale(x, 1e39)), "ops.Scale: factor is 1e+39; want a number that is finite in float32"},
		{errorOf(ops.Linear(x, of(3, 2), nil)), "ops.Linear: x is float32 [2 3] and weight is float32 [3 2]; want [... in] and [out in], of one type, or float32 and a half type"},
		{errorOf(ops.Linear(x, wide, nil)), "weight is float64 [2 3]"},
		{errorOf(ops.Linear(x, x, of(3))), "ops.Linear: bias has shape [3]; want [2]"},
		{errorOf(ops.Linear(x, nil, nil)), "ops.Linear: weight is nil"},
		{errorOf(ops.Embedding(of(2), ids)), "ops.Embedding: table has shape [2]; want [count width]"},
		{errorOf(ops.Embedding(x, x)), "ops.Embedding: ids has type float32; want int, int32 or int64"},
		{errorOf(ops.Gather(x, 2, ids)), "ops.Gather: axis 2 is outside [-2, 2) for x of shape [2 3]"},
		{errorOf(ops.Gather(x, 0, nil)), "ops.Gather: indices is nil"},
		{topK(x, 3, 0), "ops.TopK: k is 3; for axis 0 of x of shape [2 3], want from 1 to 2"},
		{topK(x, 0, -1), "ops.TopK: k is 0"},
		{topK(nil, 1, 0), "ops.TopK: x is nil"},
		{topK(of(1<<16, 1<<15), 1, 1), "want at most 2147483647 elements"},
		{errorOf(ops.Slice(x, 1, 2, 2)), "ops.Slice: start is 2 and end is 2; for axis 1 of x of shape [2 3], want one place or more within [0, 3)"},
		{errorOf(ops.Slice(x, 1, -4, 2)), "ops.Slice: start is -4"},
		{errorOf(ops.Slice(x, 0, 0, 3)), "ops.Slice: start is 0 and end is 3"},
		{errorOf(ops.Concat(0)), "ops.Concat: there are no parts"},
		{errorOf(ops.Concat(0, x, nil)), "ops.Concat: part 1 is nil"},
		{errorOf(ops.Concat(1, x, of(3, 3))), "ops.Concat: part 0 is float32 [2 3] and part 1 is float32 [3 3]; want one type, and shapes that differ only along axis 1"},
		{errorOf(ops.Concat(1, x, of(2))), "part 1 is float32 [2]"},
		{errorOf(ops.Concat(1, x, wide)), "part 1 is float64 [2 3]"},
		{errorOf(nn.Concat{Branches: []nn.Layer{nil}}.Forward(x)), "nn.Concat: branch 0 is nil"},
		{errorOf(ops.Detach(nil)), "ops.Detach: x is nil"},
	} {
		require.ErrorContains(t, c.err, c.message)
	}
	for _, u := range unaryOps {
		require.ErrorContains(t, errorOf(u.layer.Forward(nil)), "."+u.name()+": x is nil")
		require.ErrorContains(t, errorOf(u.layer.Forward(ids)), "."+u.name()+": x has type int; want float32")
	}
}

// Rewriting finds the scores behind our Log of a native softmax, and makes our ops again on what it replaces.
func TestRewriteAmongExportedOps(t *testing.T) {
	x, dy := []float64{200, 0, 1, -200, 3, 2}, []float64{1, 2, 0, -1, 3, 0.5}
	logs, slopes := logOfScores(x, dy, 3)
	for name, log := range map[string]nn.Layer{
		"straight": nn.Log{},
		"selected": nn.Sequential{nn.Reshape{To: tensor.Shape{6}}, nn.Slice{End: 6}, nn.Log{}},
	} {
		onEach(t, []backend{plainTape, lisp, planned, onGPU}, func(t *testing.T, b backend) {
			g := gorgonia.NewGraph()
			scores := leaf(g, "x", valueOf(tensor.Float32, x, 2, 3))
			y := must(log.Forward(must(gorgonia.SoftMax(scores))))
			terms := must(ops.Mul(y, leaf(g, "dy", valueOf(tensor.Float32, dy, y.Shape()...))))
			all := must(nn.TopK{K: terms.Shape()[0]}.Forward(terms))
			cost := rewritten(t, must(gorgonia.Sum(all)), map[fuse.Rule]int{fuse.LogSoftMax: 1})
			if !b.lisp {
				get(gorgonia.Grad(cost, scores))
			}
			vm := b.start(t, fuse.Prune(g), nil)
			require.NoError(t, vm.RunAll())
			requireClose(t, name, tensor.Float32, floats(cost.Value()), []float64{dotOf(logs, dy)})
			requireClose(t, "gradient of "+name, tensor.Float32, floats(get(scores.Grad())), slopes)
			require.NoError(t, vm.Close())
		})
	}
}
