package ops_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// residualStack is three pre-norm blocks and a last norm, with the gradients of all their weights.
func residualStack(t *testing.T, dt tensor.Dtype, rows, width int) (g *gorgonia.ExprGraph, weights gorgonia.Nodes) {
	master := tensor.Float32
	if dt == tensor.Float64 {
		master = dt
	}
	params := nn.NewParams(master, 1)
	var layers nn.Sequential
	for i := range 3 {
		name := func(part string) string { return fmt.Sprint(part, i) }
		layers = append(layers, nn.Residual{
			get(nn.NewLayerNorm(params, name("norm"), width)),
			get(nn.NewLinear(params, name("up"), width, 520)), nn.GELU{}, get(nn.NewLinear(params, name("down"), 520, width)),
		})
	}
	layers = append(layers, get(nn.NewRMSNorm(params, "last", width)))
	g = gorgonia.NewGraph()
	y := must(layers.Forward(leaf(g, "x", randomValue(seeded(1), dt, 1, rows, width))))
	loss := must(ops.CrossEntropy(y, leaf(g, "labels", labelsOf(make([]int, rows), rows))))
	weights = params.Nodes(g)
	_, err := gorgonia.Grad(loss, weights...)
	require.NoError(t, err)
	return g, weights
}

func TestNormsTakeInTheAddsAndSumsAroundThem(t *testing.T) {
	passes := []string{"add and norm", "norm gradient and add", "norm gradient and sum", "map and sum"}
	noEpilogues := []string{"epilogues"} // they would take the forward adds, and round otherwise
	onEachDevice(t, func(t *testing.T, d *machine.Device) {
		for _, dt := range []tensor.Dtype{tensor.Float32, half.BFloat16} {
			for _, width := range []int{37, 768} {
				gradients := func(skip []string) (all [][]float64) {
					g, weights := residualStack(t, dt, 70, width)
					vm := newMachine(t, d, g, machine.Config{Skip: slices.Concat(skip, noEpilogues)})
					defer func() { require.NoError(t, vm.Close()) }()
					require.NoError(t, vm.RunAll())
					for _, w := range weights {
						all = append(all, floats(get(w.Grad())))
					}
					return all
				}
				want := gradients(passes)
				for i, got := range gradients(passes[2:]) {
					require.True(t, slices.Equal(want[i], got), "the bits of gradient %d, in %v and %d wide", i, dt, width)
				}
				for i, got := range gradients(nil) {
					requireWithin(t, fmt.Sprint("gradient ", i), got, want[i], func(int) float64 { return 2 * ulp(dt, largest(want[i])) * sumRoundings(dt) })
				}
			}
		}
	})

	g, _ := residualStack(t, half.BFloat16, 4, 8)
	vm := newMachine(t, machine.NewHost(), g, machine.Config{Skip: noEpilogues})
	defer func() { require.NoError(t, vm.Close()) }()
	var forward, added, summed int
	for _, timing := range get(vm.Profile()) {
		forward += strings.Count(timing.Op, "add+ops.")
		added += strings.Count(timing.Op, "+add")
		summed += strings.Count(timing.Op, "+sum")
	}
	require.Equal(t, []int{3, 2, 3}, []int{forward, added, summed})
}

// sumRoundings is how many roundings show in a sum of some dozens of terms. A half type's is added in float32.
func sumRoundings(dt tensor.Dtype) float64 {
	if isHalf(dt) {
		return 1
	}
	return 8
}
