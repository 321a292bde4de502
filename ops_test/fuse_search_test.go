package ops_test

import (
	"flag"
	"fmt"
	"io"
	"log"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	internal "github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/ops/fuse"
)

var (
	searchDraws = flag.Int("graphs", 100, "how many random graphs of native ops and ours to try on each machine")
	searchFirst = flag.Int("first-graph", 0, "the seed of the first of those")
)

// isTwoFaced reports whether x is a native log-softmax, of which a second reader would be warned.
func isTwoFaced(x twin) bool {
	return internal.Kind(x.node) == "softmaxOp" && internal.Bool(x.node, "isLog")
}

// drawSketch grows a graph by some moves. It returns the cost, in which everything takes part.
func drawSketch(seed int, moves []sketchMove) (s *sketch, cost twin) {
	s = &sketch{Rand: seeded(seed), graph: gorgonia.NewGraph(), dt: floatTypes[min(seed%4, 1)]}
	pool := []twin{s.input(s.shape([]int{1, 2, 2, 2, 3, 4, 4, 5}[s.IntN(8)])...)}
	for steps := 1 + s.IntN(8); len(s.steps) < steps; {
		x, m := pool[max(s.IntN(len(pool)), s.IntN(len(pool)))], moves[s.IntN(len(moves))]
		if x.Dims() < m.least || x.Dims() > m.most {
			continue
		}
		s.steps = append(s.steps, fmt.Sprintf("%s of %d %v", m.name, x.ID(), []int(x.Shape())))
		y := m.apply(s, x)
		s.note("is", y.ID())
		if len(y.cells) <= 200 {
			pool = append(pool, y)
		}
		if s.IntN(3) == 0 {
			s.read(y)
			s.note("read")
		}
	}
	// Not internal.Readers, which would wipe out what Rewrite knows of merged nodes.
	isRead := map[*node]bool{}
	for _, n := range s.graph.AllNodes() {
		for _, child := range internal.Children(n) {
			isRead[child] = isRead[child] || n.Type() != nil && !internal.ReadsShapeOnly(n) && !adapter.IsMarker(n)
		}
	}
	ends := slices.DeleteFunc(slices.Concat(s.inputs, s.made), func(x twin) bool { return isRead[x.node] })
	cost = s.sumAll(s.fresh(s.input(2)))
	for _, y := range ends {
		cost = s.add(cost, s.sumAll(s.fresh(y)))
	}
	return s, cost
}

type searchMode struct{ rewrite, prune bool }

// trySketch runs a graph twice. It reports whether the numbers were tame enough to compare.
func trySketch(t *testing.T, b backend, mode searchMode, s *sketch, cost twin) bool {
	outputs, what := []twin{cost}, strings.Join(s.steps, "\n")+"\n"
	if mode.rewrite {
		if y := s.made[s.IntN(len(s.made))]; !isTwoFaced(y) && y.node != cost.node {
			outputs = append(outputs, y)
		}
		var nodes gorgonia.Nodes
		for _, y := range outputs {
			nodes = append(nodes, y.node)
		}
		nodes, report, err := fuse.Rewrite(nodes...)
		require.NoError(t, err, what)
		for i, n := range nodes {
			outputs[i].node = n
		}
		warns := slices.ContainsFunc(report, func(e fuse.Entry) bool { return e.Outcome == fuse.Warning })
		require.Equal(t, s.doubtful, warns, "%s%v", what, report)
	}
	var params gorgonia.Nodes
	for _, x := range s.inputs {
		params = append(params, x.node)
	}
	if !b.lisp {
		_, err := gorgonia.Grad(outputs[0].node, params...)
		require.NoError(t, err, what)
	}
	g := s.graph
	if mode.prune {
		g = fuse.Prune(g)
	}
	near := func(name string, got gorgonia.Value, want []float64) {
		t.Helper()
		require.NotNil(t, got, what+name)
		allowed := map[tensor.Dtype]float64{tensor.Float32: 1e-3, tensor.Float64: 1e-6}[s.dt] * math.Max(1, largest(want))
		requireWithin(t, what+name, floats(got), want, func(int) float64 { return allowed })
	}
	var vm gorgonia.VM
	gradients := map[*cell]float64{}
	for run := range 2 {
		if !s.evaluate(cost.cells[0]) {
			return run > 0
		}
		for _, x := range s.inputs {
			require.NoError(t, gorgonia.Let(x.node, valueOf(s.dt, x.values(), x.Shape()...)))
		}
		if vm == nil || b.lisp {
			vm = b.start(t, g, params)
			defer func(vm gorgonia.VM) { require.NoError(t, vm.Close()) }(vm)
		}
		require.NoError(t, vm.RunAll(), what)
		for _, x := range s.inputs {
			require.Equal(t, x.values(), floats(x.Value()), "%s%v has changed", what, x.Name())
		}
		for _, r := range s.reads {
			near(fmt.Sprint("run ", run, ": the Read of ", r.of.ID()), r.got, r.of.values())
		}
		for i, y := range outputs {
			near(fmt.Sprint("run ", run, ": output ", i), y.Value(), y.values())
		}
		for _, x := range s.inputs {
			var want []float64
			for _, c := range x.cells {
				if !b.accumulates {
					gradients[c] = 0
				}
				gradients[c] += c.adjoint
				want = append(want, gradients[c])
			}
			near(fmt.Sprint("run ", run, ": the gradient of ", x.ID()), get(x.Grad()), want)
		}
		vm.Reset()
	}
	return true
}

func searchGraphs(t *testing.T, b backend, mode searchMode, least soundness) {
	// A device logs each op that it leaves to the host, and Gorgonia's GroupNorm its gradient.
	defer log.SetOutput(log.Writer())
	log.SetOutput(io.Discard)
	// Replaced nodes run too unless they are pruned, and these can fail or panic.
	fragile := []string{"Sum", "Mean", "Max", "Slice", "ByIndices", "Sparsemax", "Tensordot", "a softmax from its parts", "cross-entropy", "a vector beside a column"}
	moves := slices.DeleteFunc(sketchMoves(), func(m sketchMove) bool {
		return m.sound < least || mode.rewrite && !mode.prune && slices.Contains(fragile, m.name)
	})
	tried, compared := 0, 0
	for seed := *searchFirst; seed < *searchFirst+*searchDraws; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			s, cost := drawSketch(seed, moves)
			// The Lisp machine overwrites the factors of a product with one element.
			if b.lisp && !mode.rewrite && slices.ContainsFunc(s.made, func(x twin) bool { return len(x.cells) == 1 && !x.IsScalar() }) {
				return
			}
			tried++
			if trySketch(t, b, mode, s, cost) {
				compared++
			}
		})
	}
	t.Log("compared", compared)
	require.GreaterOrEqual(t, compared, tried/2, "too few graphs had numbers that can be compared")
}

func TestMixedGraphsAreRightAfterARewrite(t *testing.T) {
	onEach(t, []backend{plainTape, dualTape, lisp, planned, simulated, onGPU}, func(t *testing.T, b backend) {
		searchGraphs(t, b, searchMode{rewrite: true, prune: true}, soundNowhere)
	})
}

func TestMixedGraphsAreRightWithoutPruning(t *testing.T) {
	onEach(t, []backend{plainTape, lisp, planned}, func(t *testing.T, b backend) {
		searchGraphs(t, b, searchMode{rewrite: true}, soundNowhere)
	})
}

func TestMixedGraphsOfSoundOpsNeedNoRewrite(t *testing.T) {
	onEach(t, []backend{plainTape, lisp, planned, simulated, onGPU}, func(t *testing.T, b backend) {
		least := soundIfPlanned
		if b.lisp {
			least = soundEverywhere
		} else if b.name == plainTape.name {
			least = soundButOnLisp
		}
		searchGraphs(t, b, searchMode{}, least)
	})
}
