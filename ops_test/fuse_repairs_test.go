package ops_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	internal "github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/fuse"
)

// repairCase is a graph of one input, x, with the right results after a rewrite.
type repairCase struct {
	x        []float64
	shape    []int
	build    func(x *node) *node // what is summed
	value    float64             // of the sum
	gradient []float64
	warning  string // or none
}

func repairInput(dt tensor.Dtype, values []float64, shape ...int) *node {
	return leaf(gorgonia.NewGraph(), "x", valueOf(dt, values, shape...))
}

func repairBeside(x *node, name string, values ...float64) *node {
	return leaf(x.Graph(), name, valueOf(x.Dtype(), values, x.Shape()...))
}

func requireRepairWarning(t *testing.T, report fuse.Report, want string) {
	t.Helper()
	warnings := slices.DeleteFunc(slices.Clone(report), func(e fuse.Entry) bool { return e.Outcome != fuse.Warning })
	if want == "" {
		require.Empty(t, warnings, report.String())
	} else {
		require.Contains(t, warnings.String(), want)
	}
}

func (c repairCase) check(t *testing.T) {
	onEach(t, []backend{plainTape, dualTape, traced, lisp, planned, simulated, onGPU}, func(t *testing.T, b backend) {
		x := repairInput(tensor.Float32, c.x, c.shape...)
		outputs, report, err := fuse.Rewrite(must(gorgonia.Sum(c.build(x))))
		require.NoError(t, err)
		requireRepairWarning(t, report, c.warning)
		if !b.lisp {
			get(gorgonia.Grad(outputs[0], x))
		}
		vm := b.start(t, fuse.Prune(x.Graph()), gorgonia.Nodes{x})
		require.NoError(t, vm.RunAll())
		requireWithin(t, "the value", floats(outputs[0].Value()), []float64{c.value}, func(int) float64 { return 1e-6 * (1 + math.Abs(c.value)) })
		requireWithin(t, "the gradient", floats(get(x.Grad())), c.gradient, func(int) float64 { return 1e-6 })
		require.Equal(t, c.x, floats(x.Value()))
		require.NoError(t, vm.Close())
	})
}

func TestARewriteRepairsNativeValuesAndGradients(t *testing.T) {
	times := func(a, b *node) *node { return must(gorgonia.HadamardProd(a, b)) }
	number := func(v float32) *node { return gorgonia.NewConstant(v) }
	const guess = "taken for p·log p"
	for name, c := range map[string]repairCase{
		"Log2": {[]float64{4, 8}, []int{2}, func(x *node) *node { return must(gorgonia.Log2(x)) }, 5, []float64{0.25 / math.Ln2, 0.125 / math.Ln2}, ""},
		"AveragePool2D": {[]float64{1, 2, 3, 4}, []int{1, 1, 2, 2}, func(x *node) *node {
			return must(gorgonia.AveragePool2D(x, tensor.Shape{2, 2}, []int{0, 0}, []int{2, 2}))
		}, 2.5, repeated(0.25, 4), ""},
		"tied maxima":           {[]float64{3, 1, 3, 3}, []int{2, 2}, func(x *node) *node { return must(gorgonia.Max(x)) }, 3, []float64{1. / 3, 0, 1. / 3, 1. / 3}, ""},
		"a maximum beside −Inf": {[]float64{-inf, 1, 3, -inf}, []int{2, 2}, func(x *node) *node { return must(gorgonia.Max(x, 1)) }, 4, []float64{0, 1, 1, 0}, ""},
		"an infinite maximum":   {[]float64{inf, 1, 3, 2}, []int{2, 2}, func(x *node) *node { return must(gorgonia.Max(x, 1)) }, inf, []float64{1, 0, 1, 0}, ""},
		"Pow of 1 − x": {[]float64{3, 4}, []int{2}, func(x *node) *node {
			return must(gorgonia.Pow(must(gorgonia.Sub(number(1), x)), number(2)))
		}, 13, []float64{4, 6}, ""},
		"Concat of parts 256 wide": {repeated(1, 256), []int{256}, func(x *node) *node {
			both := must(gorgonia.Concat(0, must(gorgonia.Neg(x)), x))
			return times(both, repairBeside(both, "weights", append(repeated(1, 256), repeated(3, 256)...)...))
		}, 512, repeated(2, 256), ""},
		"the softmax of a column": {[]float64{0, 0}, []int{2, 1}, func(x *node) *node {
			return times(must(gorgonia.SoftMax(x)), repairBeside(x, "weights", 1, 0))
		}, 0.5, []float64{0.25, -0.25}, ""},
		"entropy": {[]float64{0, 0}, []int{2}, func(x *node) *node {
			p := must(gorgonia.SoftMax(x))
			return must(gorgonia.Neg(times(p, must(gorgonia.Log(p)))))
		}, math.Ln2, []float64{0, 0}, guess},
		"entropy with the sign on p": {[]float64{0, 0}, []int{2}, func(x *node) *node {
			p := must(gorgonia.SoftMax(x))
			return times(must(gorgonia.Neg(p)), must(gorgonia.Log(p)))
		}, math.Ln2, []float64{0, 0}, guess},
		"entropy as a dot product": {[]float64{0, 0}, []int{2}, func(x *node) *node {
			p := must(gorgonia.SoftMax(x))
			return must(gorgonia.Mul(p, must(gorgonia.Log(p))))
		}, -math.Ln2, []float64{0, 0}, guess},
		"SoftMax times LogSoftMax": {[]float64{0, 0}, []int{2}, func(x *node) *node {
			return times(must(gorgonia.SoftMax(x)), must(gorgonia.LogSoftMax(x)))
		}, -math.Ln2, []float64{0, 0}, guess},
		"entropy from LogSoftMax and Exp": {[]float64{0, 0}, []int{2}, func(x *node) *node {
			logs := must(gorgonia.LogSoftMax(x))
			return times(must(gorgonia.Exp(logs)), logs)
		}, -math.Ln2, []float64{0, 0}, ""},
	} {
		t.Run(name, c.check)
	}
}

func TestARewriteTakesTheLogOfOurSoftMaxFromItsScores(t *testing.T) {
	same := tensor.Shape{2, 2}
	softMax := func(x *node) *node { return must(ops.SoftMax(x)) }
	for name, probabilities := range map[string]func(x *node) *node{
		"SoftMax":       softMax,
		"SoftMin":       func(x *node) *node { return must(ops.SoftMin(must(gorgonia.Neg(x)))) },
		"ScaledSoftMax": func(x *node) *node { return must(ops.ScaledSoftMax(x, 1)) },
		"reshaped": func(x *node) *node {
			return must(gorgonia.Reshape(must(ops.Reshape(softMax(x), tensor.Shape{4})), same))
		},
		"transposed": func(x *node) *node {
			return must(gorgonia.Transpose(must(ops.SoftMax(must(gorgonia.Transpose(x)), 0))))
		},
		"times ones": func(x *node) *node {
			return must(gorgonia.HadamardProd(softMax(x), repairBeside(x, "ones", 1, 1, 1, 1)))
		},
	} {
		for target, c := range []repairCase{{value: 0, gradient: repeated(0, 4)}, {value: -220, gradient: []float64{-1, 1, -1, 1}}} {
			c.x, c.shape = []float64{110, 0, 110, 0}, same
			c.build = func(x *node) *node {
				oneHot := repairBeside(x, "targets", []float64{1, 0, 1, 0, 1}[target:target+4]...)
				return must(gorgonia.HadamardProd(must(gorgonia.Log(probabilities(x))), oneHot))
			}
			t.Run(fmt.Sprint(name, " for class ", target), c.check)
		}
	}
	t.Run("Log2", repairCase{[]float64{110, 0}, []int{2}, func(x *node) *node { return must(gorgonia.Log2(softMax(x))) },
		-110 / math.Ln2, []float64{-1 / math.Ln2, 1 / math.Ln2}, ""}.check)
}

func TestAReadOfASoftMaxSurvivesItsLog(t *testing.T) {
	onEach(t, machineBackends(), func(t *testing.T, b backend) {
		x := repairInput(tensor.Float64, []float64{0, 0}, 2)
		p := must(gorgonia.SoftMax(x))
		var read gorgonia.Value
		gorgonia.Read(p, &read)
		outputs, report, err := fuse.Rewrite(must(gorgonia.Sum(must(gorgonia.Log(p)))))
		require.NoError(t, err)
		requireRepairWarning(t, report, "")
		require.NoError(t, b.start(t, fuse.Prune(x.Graph()), nil).RunAll())
		require.InDeltaSlice(t, []float64{0.5, 0.5}, floats(read), 1e-15)
		require.InDeltaSlice(t, []float64{-2 * math.Ln2}, floats(outputs[0].Value()), 1e-15)
	})
}

func TestARewriteWarnsOfWhatItCannotTell(t *testing.T) {
	sum := func(a, b *node) *node { return must(gorgonia.Add(must(gorgonia.Tanh(a)), b)) }
	slice := func(x *node, bounds ...int) *node {
		return must(gorgonia.Slice(x, gorgonia.S(bounds[0], bounds[1:]...)))
	}
	for _, c := range []struct {
		warning string
		build   func(x *node) *node
	}{
		{"get the logarithms", func(x *node) *node {
			p := must(gorgonia.SoftMax(x))
			logs := must(gorgonia.Log(p))
			gorgonia.Read(p, new(gorgonia.Value))
			return logs
		}},
		{"get the logarithms", func(x *node) *node { return sum(must(gorgonia.LogSoftMax(x)), must(gorgonia.SoftMax(x))) }},
		{"get the probabilities", func(x *node) *node { return sum(must(gorgonia.SoftMax(x)), must(gorgonia.LogSoftMax(x))) }},
		{"a second Dropout", func(x *node) *node { return sum(must(gorgonia.Dropout(x, 0.1)), must(gorgonia.Dropout(x, 0.5))) }},
		{"256 places further on", func(x *node) *node { return sum(slice(x, 0, 256), slice(x, 256, 512)) }},
		{"leaves out the last place", func(x *node) *node { return slice(x, 0, 5, 2) }},
		{"", func(x *node) *node { return sum(slice(x, 0, 300), slice(x, 0, 300)) }},
		{"", func(x *node) *node { p := must(gorgonia.SoftMax(x)); return sum(p, p) }},
		{"", func(x *node) *node { // Gorgonia leaves the Sigmoid behind
			return must(gorgonia.Log(must(gorgonia.Sigmoid(must(gorgonia.Reshape(must(gorgonia.Tanh(x)), tensor.Shape{2, 256}))))))
		}},
	} {
		_, report, err := fuse.Rewrite(c.build(repairInput(tensor.Float64, nil, 512)))
		require.NoError(t, err)
		requireRepairWarning(t, report, c.warning)
	}
}

func TestARepairThatIsSwitchedOffIsWarnedOf(t *testing.T) {
	image := func() *node { return repairInput(tensor.Float64, nil, 2, 2, 4, 4) }
	for rule, y := range map[fuse.Rule]*node{
		fuse.Log2:         must(gorgonia.Log2(image())),
		fuse.Sum:          must(gorgonia.Sum(image(), 2)),
		fuse.Max:          must(gorgonia.Max(image(), 3)),
		fuse.AveragePool:  must(gorgonia.AveragePool2D(image(), tensor.Shape{2, 2}, []int{0, 0}, []int{2, 2})),
		fuse.Sparsemax:    must(gorgonia.Sparsemax(image())),
		fuse.LispGradient: must(gorgonia.Upsample2D(image(), 2)),
		fuse.LogSoftMax:   must(gorgonia.Log(must(ops.SoftMax(image())))),
	} {
		_, report, err := fuse.Rewriter{Without: []fuse.Rule{rule}}.Rewrite(y)
		require.NoError(t, err)
		requireRepairWarning(t, report, "this native op is left")
	}
}

func TestHarmlessReshapesUnderAnOpWithStateAreNotWarnedOf(t *testing.T) {
	x := repairInput(tensor.Float64, nil, 2, 2, 3, 3)
	filter := leaf(x.Graph(), "filter", valueOf(tensor.Float64, nil, 3, 2, 2, 2))
	y, _, _, _, err := gorgonia.BatchNorm(must(gorgonia.Conv2d(x, filter, tensor.Shape{2, 2}, nil, []int{1, 1}, nil)), nil, nil, 0.9, 1e-5)
	_, report, err := fuse.Rewrite(must(y, err))
	require.NoError(t, err)
	requireRepairWarning(t, report, "")
	require.Contains(t, report.String(), "it may keep state")
}

func TestARewrittenDropoutFollowsTheNativeOpsMode(t *testing.T) {
	onEach(t, []backend{plainTape, planned, simulated, onGPU}, func(t *testing.T, b backend) {
		x := repairInput(tensor.Float32, repeated(1, 500), 500)
		dropped := must(gorgonia.Dropout(x, 0.5))
		y := rewritten(t, dropped, map[fuse.Rule]int{fuse.Dropout: 1})
		var read gorgonia.Value
		gorgonia.Read(y, &read)
		get(gorgonia.Grad(must(gorgonia.Sum(y)), x))
		vm := b.start(t, fuse.Prune(x.Graph()), nil)
		for _, training := range []bool{true, false, true} {
			require.NoError(t, dropped.Op().(gorgonia.TrainModeOp).SetTraining(training))
			require.NoError(t, vm.RunAll())
			vm.Reset()
			require.Equal(t, map[bool][]float64{true: {0, 2}, false: {1}}[training], slices.Compact(slices.Sorted(slices.Values(floats(read)))))
			require.Equal(t, floats(read), floats(get(x.Grad())))
		}
	})
}

func TestUnusedResultsOfAReplacedOpArePruned(t *testing.T) {
	for name, part := range map[string]func(h *node) *node{
		"CrossEntropyParts": func(h *node) *node {
			return get(ops.CrossEntropyParts(h, leaf(h.Graph(), "labels", labelsOf([]int{0, 2}, 2)))).Loss
		},
		"SoftMaxStats": func(h *node) *node {
			_, sum, err := ops.SoftMaxStats(h, 1)
			return must(sum, err)
		},
		"the output of MoE":       func(h *node) *node { return repairExperts(h).Output },
		"the balance loss of MoE": func(h *node) *node { return repairExperts(h).BalanceLoss },
	} {
		t.Run(name, func(t *testing.T) {
			values := []float64{1, 2, 3, 4, 5, 6}
			x := repairInput(tensor.Float32, values, 6)
			y := part(must(gorgonia.Tanh(must(gorgonia.Reshape(x, tensor.Shape{2, 3})))))
			_, report, err := fuse.Rewrite(y)
			require.NoError(t, err)
			require.Equal(t, "fused: Reshape at Reshape(2, 3)(%0) [2 3]", report.String())
			require.False(t, slices.ContainsFunc(fuse.Prune(x.Graph()).AllNodes(), internal.IsReshape))
			require.NoError(t, fuse.NewTapeMachine(x.Graph()).RunAll())
			require.Equal(t, values, floats(x.Value()))
		})
	}
}

func repairExperts(h *node) nn.MoEParts {
	return get(get(nn.NewMoE(nn.NewParams(tensor.Float32, 1), "experts", 3, 4, 3, 2)).ForwardParts(h))
}

func TestANodeThatWasNotRewrittenCannotCorruptAnInput(t *testing.T) {
	x := repairInput(tensor.Float64, []float64{1, 2, 3, 4}, 4)
	other := must(gorgonia.Neg(must(gorgonia.Reshape(x, tensor.Shape{2, 2}))))
	outputs, report, err := fuse.Rewrite(must(gorgonia.Sum(x)))
	require.NoError(t, err)
	requireRepairWarning(t, report, "")
	require.NoError(t, fuse.NewTapeMachine(x.Graph()).RunAll())
	require.Equal(t, []float64{1, 2, 3, 4, 10, -1, -2, -3, -4}, slices.Concat(floats(x.Value()), floats(outputs[0].Value()), floats(other.Value())))
}

func TestARewrittenByIndicesChecksItsIndices(t *testing.T) {
	x := repairInput(tensor.Float64, nil, 2, 3)
	rewritten(t, must(gorgonia.ByIndices(x, leaf(x.Graph(), "ids", labelsOf([]int{0, 2}, 2)), 0)), map[fuse.Rule]int{fuse.ByIndices: 1})
	require.ErrorContains(t, fuse.NewTapeMachine(x.Graph()).RunAll(), "id 2 in row 1 is outside [0, 2)")
}

func TestEveryMachineTakesANativeSoftMaxDownAColumn(t *testing.T) {
	onEach(t, []backend{plainTape, planned, simulated, onGPU}, func(t *testing.T, b backend) {
		p := must(gorgonia.SoftMax(repairInput(tensor.Float64, []float64{1, 1}, 2, 1)))
		require.NoError(t, b.start(t, p.Graph(), nil).RunAll())
		require.InDeltaSlice(t, []float64{0.5, 0.5}, floats(p.Value()), 1e-15)
	})
}

func TestARewrittenSliceCanStillBeMoved(t *testing.T) {
	x := repairInput(tensor.Float64, []float64{1, 2, 3}, 1, 3)
	column := must(gorgonia.Slice(x, nil, gorgonia.S(0)))
	y := rewritten(t, must(gorgonia.Neg(column)), map[fuse.Rule]int{fuse.Slice: 1})
	require.NoError(t, gorgonia.UnsafeLet(column, gorgonia.S(2)))
	require.NoError(t, fuse.NewTapeMachine(x.Graph()).RunAll())
	require.Equal(t, []float64{-3}, floats(y.Value()))
}
