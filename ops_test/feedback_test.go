package ops_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// recurrence is y = step(h), with a gradient for h.
type recurrence struct {
	h, y *node
	read gorgonia.Value
	run  func()
}

func newRecurrence(t *testing.T, b backend, step nn.Layer, start []float64) *recurrence {
	t.Helper()
	g := gorgonia.NewGraph()
	r := &recurrence{h: leaf(g, "h", valueOf(tensor.Float64, start, 2, 4))}
	r.y = must(step.Forward(r.h))
	gorgonia.Read(r.y, &r.read)
	// A second branch reads h after y is written.
	cost := must(gorgonia.Sum(must(ops.SwiGLU(must(ops.Reshape(r.y, r.h.Shape())), r.h))))
	if b.lisp {
		r.run = func() { require.NoError(t, gorgonia.NewLispMachine(g, gorgonia.ExecuteFwdOnly()).RunAll()) }
		return r
	}
	get(gorgonia.Grad(cost, r.h))
	vm := b.start(t, g, nil)
	t.Cleanup(func() { require.NoError(t, vm.Close()) })
	r.run = func() {
		vm.Reset()
		require.NoError(t, vm.RunAll())
	}
	return r
}

func TestResultsFedBackAsInputs(t *testing.T) {
	params := nn.NewParams(tensor.Float64, 1)
	linear, norm := get(nn.NewLinear(params, "linear", 4, 4)), get(nn.NewLayerNorm(params, "norm", 4))
	sources := map[string]func(*recurrence) gorgonia.Value{
		"value":    func(r *recurrence) gorgonia.Value { return r.y.Value() },
		"read":     func(r *recurrence) gorgonia.Value { return r.read },
		"gradient": func(r *recurrence) gorgonia.Value { return get(r.h.Grad()) },
	}
	onEach(t, append(ownMachines(), plainTape, traced, lisp), func(t *testing.T, b backend) {
		for name, step := range map[string]nn.Layer{
			"Linear": linear, "Rotary": nn.Rotary{First: 1}, "SoftMax": nn.SoftMax{}, "LayerNorm": norm, "Residual": nn.Residual{linear, nn.GELU{}},
		} {
			for what, source := range sources {
				if what == "gradient" && b.name == traced.name { // it is a native Add's, which the trace itself overwrites
					continue
				}
				isOwn := b.name != plainTape.name && b.name != traced.name && !b.lisp
				if what == "gradient" && b.lisp || what == "value" && isOwn { // our machines keep no value that has a reader
					continue
				}
				start := normals(seeded(1), 8, 1)
				fed, copied := newRecurrence(t, b, step, start), newRecurrence(t, b, step, start)
				for range 4 {
					fed.run()
					copied.run()
					require.Equal(t, floats(copied.read), floats(fed.read), name, what)
					if !b.lisp {
						require.Equal(t, floats(get(copied.h.Grad())), floats(get(fed.h.Grad())), name, what)
					}
					require.NoError(t, gorgonia.Let(fed.h, source(fed)))
					require.NoError(t, gorgonia.Let(copied.h, clone(source(copied))))
				}
			}
		}
	})
}

// Each run gives next = Linear(last) + older, where last and older are the results of the two runs before.
func TestDelayLineOfResults(t *testing.T) {
	run := func(t *testing.T, start func(g *gorgonia.ExprGraph, next *node) gorgonia.VM) {
		t.Helper()
		swap := get(nn.NewLinear(nn.NewParams(tensor.Float32, 1), "swap", 2, 2))
		swap.Bias = nil
		copy(swap.Weight.Value().Float32s(), []float32{0, 1, 1, 0})
		g := gorgonia.NewGraph()
		last := leaf(g, "last", valueOf(tensor.Float32, []float64{1, 2}, 1, 2))
		older := leaf(g, "older", valueOf(tensor.Float32, []float64{0, 0}, 1, 2))
		next := must(ops.Add(must(swap.Forward(last)), older))
		vm := start(g, next)
		defer func() { require.NoError(t, vm.Close()) }()
		for _, want := range [][]float64{{2, 1}, {2, 4}, {6, 3}, {5, 10}, {16, 8}} {
			input := floats(last.Value())
			for range 2 { // a run changes no input, so it can be repeated
				vm.Reset()
				require.NoError(t, vm.RunAll())
				require.Equal(t, want, floats(next.Value()))
				require.Equal(t, input, floats(last.Value()))
			}
			require.NoError(t, gorgonia.Let(older, last.Value()))
			require.NoError(t, gorgonia.Let(last, next.Value()))
		}
	}
	onEach(t, append(ownMachines(), plainTape, traced, checkedTape), func(t *testing.T, b backend) {
		run(t, func(g *gorgonia.ExprGraph, _ *node) gorgonia.VM { return b.start(t, g, nil) })
	})
	onEachDevice(t, func(t *testing.T, d *machine.Device) {
		run(t, func(g *gorgonia.ExprGraph, next *node) gorgonia.VM {
			return newMachine(t, d, g, machine.Config{Keep: gorgonia.Nodes{next}})
		})
	})
}

func TestFeedbackBetweenMachinesOfOneGraph(t *testing.T) {
	g := gorgonia.NewGraph()
	h := leaf(g, "h", valueOf(tensor.Float32, []float64{1, 2, 3, 4}, 1, 2, 2))
	y := must(ops.Reshape(must(ops.SplitHeads(must(ops.Add(h, h)), 2)), h.Shape()))
	other := must(ops.GELU(leaf(g, "other", valueOf(tensor.Float32, []float64{1, 2}, 2))))
	z := must(ops.Add(y, h))
	machines := []gorgonia.VM{gorgonia.NewTapeMachine(g.SubgraphRoots(other)), gorgonia.NewTapeMachine(g.SubgraphRoots(z))}
	for i, want := range [][]float64{{3, 8, 7, 12}, {9, 22, 23, 36}, {27, 68, 67, 108}} {
		for j, vm := range machines {
			if i > 0 && j == 1 {
				require.NoError(t, gorgonia.Let(h, z.Value()))
			}
			vm.Reset()
			require.NoError(t, vm.RunAll())
		}
		require.Equal(t, want, floats(z.Value()))
	}
}
