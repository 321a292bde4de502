package ops_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops/half"
)

// steeredCase is a layer whose router follows the first element of a token, which the experts ignore.
// A large one chooses the first experts, and a large negative one the last.
type steeredCase struct {
	nn.GatedMoEConfig
	tokens int
}

// layers gives a layer of some type, and the same in float32.
func (c steeredCase) layers(dt tensor.Dtype) (narrow, wide *nn.GatedMoE, narrowParams, wideParams *nn.Params) {
	narrow, narrowParams = newGatedMoE(dt, c.GatedMoEConfig)
	wide, wideParams = newGatedMoE(tensor.Float32, c.GatedMoEConfig)
	setParam(narrow.GateUp, c.withFirst(floats(narrow.GateUp.Value()), 0))
	router := floats(narrow.Router.Weight.Value())
	for e := range c.Experts {
		router[e*c.Width] = float64(c.Experts/2-e) / float64(8*c.Experts)
	}
	setParam(narrow.Router.Weight, router)
	for i, p := range wideParams.All() {
		setParam(p, floats(narrowParams.All()[i].Value()))
	}
	return narrow, wide, narrowParams, wideParams
}

// withFirst replaces the first element of each row.
func (c steeredCase) withFirst(rows []float64, first float64) []float64 {
	for i := 0; i < len(rows); i += c.Width {
		rows[i] = first
	}
	return rows
}

func (c steeredCase) input(seed int) []float64 { return dyadic(seed, c.tokens*c.Width) }

// runSteered runs one machine on each input in turn, and gives the output and some gradients of each run.
// wanted chooses among x and the parameters.
func runSteered(t *testing.T, b backend, l *nn.GatedMoE, params *nn.Params, inputs [][]float64, wanted []int) (runs [][][]float64) {
	t.Helper()
	dt, width := l.Down.Value().Dtype(), l.Down.Value().Shape()[1]
	tokens, g := len(inputs[0])/width, gorgonia.NewGraph()
	x := leaf(g, "x", valueOf(dt, inputs[0], tokens, width))
	y := must(l.Forward(x))
	var output gorgonia.Value
	gorgonia.Read(y, &output)
	var wrt gorgonia.Nodes
	for _, i := range wanted {
		wrt = append(wrt, append(gorgonia.Nodes{x}, params.Nodes(g)...)[i])
	}
	// So small an upstream gradient keeps the sums over tokens near 1, where the tolerances are relative.
	upstream := mapped(dyadic(9, tokens*width), func(_ int, v float64) float64 { return v / 16 })
	get(gorgonia.Grad(trial{upstream: [][]float64{upstream}}.cost([]*node{y}), wrt...))
	vm := b.start(t, g, wrt)
	for _, input := range inputs {
		require.NoError(t, gorgonia.Let(x, valueOf(dt, input, tokens, width)))
		require.NoError(t, vm.RunAll())
		results := [][]float64{floats(output)}
		for _, n := range wrt {
			results = append(results, floats(get(n.Grad())))
		}
		runs = append(runs, results)
		vm.Reset()
	}
	require.NoError(t, vm.Close())
	return runs
}

// check follows routings that change from run to run, in two of which most experts get no token.
func (c steeredCase) check(t *testing.T, b backend, dt tensor.Dtype, wanted ...int) {
	t.Helper()
	narrow, wide, narrowParams, wideParams := c.layers(dt)
	steer := float64(min(16*c.Experts, 128))
	inputs := [][]float64{c.input(1), c.withFirst(c.input(2), steer), c.withFirst(c.input(3), -steer), c.input(1)}
	want := runSteered(t, planned, wide, wideParams, inputs[:3], wanted)
	got := runSteered(t, b, narrow, narrowParams, inputs, wanted)
	for run := range want {
		for i := range want[run] {
			if run > 0 { // there the gradients of the first weights are so large that they would set the tolerance
				got[run][i], want[run][i] = c.withFirst(got[run][i], 0), c.withFirst(want[run][i], 0)
			}
			requireClose(t, fmt.Sprintf("%v %+v, run %d, result %d", dt, c, run, i), dt, got[run][i], want[run][i])
		}
	}
	require.True(t, slices.EqualFunc(got[0], got[3], slices.Equal), "the same input gave other bits")
}

func TestGatedMoEAtTheEdgesOfTiles(t *testing.T) {
	onEachGeneration(t, []backend{onGPUUnpooled}, func(t *testing.T, b backend) {
		for i, c := range []steeredCase{
			{nn.GatedMoEConfig{Width: 8, Hidden: 8, Experts: 3, TopK: 2}, 2},
			{nn.GatedMoEConfig{Width: 72, Hidden: 136, Experts: 5, TopK: 2, Renormalize: true}, 193},
			{nn.GatedMoEConfig{Width: 264, Hidden: 328, Experts: 3, TopK: 1}, 129},
			{nn.GatedMoEConfig{Width: 384, Hidden: 256, Experts: 2, TopK: 2}, 256},
			{nn.GatedMoEConfig{Width: 67, Hidden: 72, Experts: 4, TopK: 3}, 70},
		} {
			c.check(t, b, halfTypes[i%2], 0, 1, 2, 3)
		}
	})
}

func TestGatedMoEWithMoreTilesThanBlocks(t *testing.T) {
	c := steeredCase{nn.GatedMoEConfig{Width: 136, Hidden: 264, Experts: 70, TopK: 9, Renormalize: true}, 1100}
	onEach(t, []backend{onGPU}, func(t *testing.T, b backend) { c.check(t, b, half.BFloat16, 0, 1, 2, 3) })
}

// A tile's epilogue is spread over the steps of the next. These have enough for all of it, and those of the test above too few.
func TestGatedMoEWithDeepProducts(t *testing.T) {
	c := steeredCase{nn.GatedMoEConfig{Width: 1928, Hidden: 264, Experts: 24, TopK: 6, Renormalize: true}, 1200}
	onEach(t, []backend{onGPU}, func(t *testing.T, b backend) { c.check(t, b, half.Float16, 0, 1, 2, 3) })
}

func TestGatedMoEGivesEachGradientAlone(t *testing.T) {
	c := steeredCase{nn.GatedMoEConfig{Width: 24, Hidden: 40, Experts: 4, TopK: 2}, 70}
	onEachGeneration(t, []backend{planned, onGPUUnpooled}, func(t *testing.T, b backend) {
		for i := range 4 {
			c.check(t, b, halfTypes[i%2], i)
		}
	})
}

// The router's sums are exact here, since cuBLAS would choose their order by the number of tokens.
func TestGatedExpertsKeepTokensApartInEveryType(t *testing.T) {
	c := steeredCase{nn.GatedMoEConfig{Width: 136, Hidden: 72, Experts: 6, TopK: 3, Renormalize: true}, 400}
	x := c.input(1)
	x[len(x)-1] = nan
	onEachGeneration(t, []backend{planned, onGPUUnpooled}, func(t *testing.T, b backend) {
		for _, dt := range allTypes {
			l, _ := newGatedMoE(dt, c.GatedMoEConfig)
			setParam(l.Router.Weight, mapped(dyadic(2, c.Experts*c.Width), func(_ int, v float64) float64 { return v / 4 }))
			want := runGated(t, b, l, valueOf(dt, x, c.tokens, c.Width), nil).y
			require.True(t, math.IsNaN(want[len(want)-c.Width]))
			for _, n := range []int{1, 7, 150} {
				from, to := n*c.Width, 2*n*c.Width
				got := runGated(t, b, l, valueOf(dt, x[from:to], n, c.Width), nil).y
				requireWithin(t, fmt.Sprint(dt, ", ", n, " tokens"), got, want[from:to], func(int) float64 { return 0 })
			}
		}
	})
}
