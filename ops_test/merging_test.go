package ops_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/fuse"
	"github.com/fusegrad/fusegrad/ops/half"
)

var prunedTape = backend{name: "pruned-tape", start: func(_ *testing.T, g *gorgonia.ExprGraph, _ gorgonia.Nodes) gorgonia.VM {
	return fuse.NewTapeMachine(g)
}}

var checkedTape = backend{name: "half.NewTapeMachine", start: func(_ *testing.T, g *gorgonia.ExprGraph, _ gorgonia.Nodes) gorgonia.VM {
	return get(half.NewTapeMachine(g))
}}

// requireAllTrain takes two steps of Gorgonia's solver on Σ y, and wants every leaf of the graph moved by its gradient.
func requireAllTrain(t *testing.T, b backend, build func(term func(shape ...int) *node) *node) {
	t.Helper()
	g := gorgonia.NewGraph()
	var terms gorgonia.Nodes
	y := build(func(shape ...int) *node {
		terms = append(terms, leaf(g, fmt.Sprint("term ", len(terms)), valueOf(tensor.Float64, nil, shape...)))
		return terms[len(terms)-1]
	})
	size := y.Shape().TotalSize()
	if !y.IsScalar() {
		y = must(gorgonia.Sum(y))
	}
	get(gorgonia.Grad(y, terms...))
	vm := b.start(t, g, terms)
	for range 2 {
		vm.Reset()
		require.NoError(t, vm.RunAll())
		require.NoError(t, gorgonia.NewVanillaSolver(gorgonia.WithLearnRate(1)).Step(gorgonia.NodesToValueGrads(terms)))
	}
	require.NoError(t, vm.Close())
	for _, term := range terms {
		got := floats(term.Value())
		require.Equal(t, repeated(-2*float64(max(size, 1)/len(got)), len(got)), got, term.Name())
	}
}

func TestEveryTermOfASumTrains(t *testing.T) {
	type terms = func(shape ...int) *node
	add := func(a, b *node) *node { return must(ops.Add(a, b)) }
	onEach(t, append(ownMachines(), plainTape, dualTape, traced, prunedTape), func(t *testing.T, b backend) {
		for name, build := range map[string]func(terms) *node{
			"chain":   func(term terms) *node { return add(add(add(term(2), term(2)), term(2)), term(2)) },
			"scalars": func(term terms) *node { return add(add(term(), term()), term()) },
			"reshapes": func(term terms) *node {
				return add(must(ops.Reshape(term(2, 2), tensor.Shape{4})), must(ops.Reshape(term(2, 2), tensor.Shape{4})))
			},
			"native branches": func(term terms) *node {
				return add(must(gorgonia.Transpose(term(2, 2))), must(gorgonia.Transpose(term(2, 2))))
			},
		} {
			t.Run(name, func(t *testing.T) { requireAllTrain(t, b, build) })
		}
	})
	onEach(t, append(ownMachines(), checkedTape, prunedTape), func(t *testing.T, b backend) {
		requireAllTrain(t, b, func(term terms) *node { return must(gorgonia.Add(must(gorgonia.Add(term(2), term(2))), term(2))) })
		requireAllTrain(t, b, func(term terms) *node { return must(gorgonia.Add(term(), term())) })
		requireAllTrain(t, b, func(term terms) *node {
			return must(gorgonia.BroadcastAdd(must(gorgonia.BroadcastAdd(term(3, 2), term(1, 2), nil, []byte{0})), term(1, 2), nil, []byte{0}))
		})
	})
}

func TestParallelLayersHaveTheirOwnGradients(t *testing.T) {
	onEach(t, append(ownMachines(), plainTape), func(t *testing.T, b backend) {
		params, g := nn.NewParams(tensor.Float64, 1), gorgonia.NewGraph()
		x := leaf(g, "x", valueOf(tensor.Float64, []float64{1, 1}, 1, 2))
		branch := func(name string) *node { return must(get(nn.NewLinear(params, name, 2, 2)).Forward(x)) }
		get(gorgonia.Grad(must(gorgonia.Sum(must(gorgonia.Add(branch("a"), branch("b"))))), params.Nodes(g)...))
		vm := b.start(t, g, nil)
		defer func() { require.NoError(t, vm.Close()) }()
		require.NoError(t, vm.RunAll())
		for _, n := range params.Nodes(g) {
			gradient := get(n.Grad())
			require.Equal(t, repeated(1, gradient.Size()), floats(gradient), n.Name())
			gradient.(*tensor.Dense).Zero()
		}
	})
}

func TestConstantsThatPrintAlike(t *testing.T) {
	const size = 200
	spike := func(at int, opts ...gorgonia.NodeConsOpt) *node {
		values := make([]float64, size)
		values[at] = 1
		return gorgonia.NewConstant(valueOf(tensor.Float32, values, size), opts...)
	}
	onEach(t, append(ownMachines(), plainTape, lisp), func(t *testing.T, b backend) {
		g := gorgonia.NewGraph()
		x := leaf(g, "x", valueOf(tensor.Float32, nil, size))
		constants := []*node{
			spike(100), spike(101), spike(102, gorgonia.WithName("a")), spike(103, gorgonia.WithName("b")),
			spike(104, gorgonia.WithName("b")), spike(105, gorgonia.In(g)),
		}
		sums, hidden := make([]gorgonia.Value, len(constants)+1), make([]gorgonia.Value, len(constants))
		keep := func(y *node, into *gorgonia.Value) {
			gorgonia.Read(y, into)
			must(gorgonia.Sum(y))
		}
		for i, c := range constants {
			keep(must(ops.Add(x, c)), &sums[i])
			keep(must(ops.ScaledSoftMax(x, 1, ops.WithMask(c))), &hidden[i])
		}
		keep(must(gorgonia.Add(x, spike(106))), &sums[len(constants)])
		require.Same(t, must(ops.Add(x, spike(100))), must(ops.Add(x, constants[0])))
		vm := b.start(t, g, nil)
		defer func() { require.NoError(t, vm.Close()) }()
		require.NoError(t, vm.RunAll())
		for i, sum := range sums {
			require.Equal(t, floats(spike(100+i).Value()), floats(sum))
		}
		for i, p := range hidden {
			require.Zero(t, floats(p)[100+i])
		}
	})
}

func TestConstantSeedIsNotTheOneOfGrad(t *testing.T) {
	g := gorgonia.NewGraph()
	x := leaf(g, "x", valueOf(tensor.Float32, repeated(1, 64), 64))
	y := must(ops.Dropout(x, 0.5, gorgonia.NewConstant(1)))
	var dropped gorgonia.Value
	gorgonia.Read(y, &dropped)
	get(gorgonia.Grad(must(gorgonia.Sum(y)), x))
	require.NoError(t, gorgonia.NewTapeMachine(g).RunAll())
	require.Equal(t, floats(dropped), floats(get(x.Grad())))
}

// namesThatCollide finds two names of leaves, by the birthday paradox, on which two ops have one hash.
func namesThatCollide(t *testing.T, first, second func(*node) (*node, error)) (a, b string) {
	t.Helper()
	g := gorgonia.NewGraph()
	x := leaf(g, "x", valueOf(tensor.Float32, nil, 2))
	bare := func(opts ...gorgonia.NodeConsOpt) *node {
		n := new(node)
		for _, set := range append(opts, gorgonia.WithType(x.Type()), gorgonia.WithShape(2)) {
			set(n)
		}
		return n
	}
	seen, operations := [2]map[uint32]string{{}, {}}, [2]gorgonia.Op{must(first(x)).Op(), must(second(x)).Op()}
	for i := range uint64(1 << 21) {
		name, side := fmt.Sprintf("%x", i*0x9e3779b97f4a7c15), i%2
		hash := bare(gorgonia.WithOp(operations[side]), gorgonia.WithChildren(gorgonia.Nodes{bare(gorgonia.WithName(name))})).Hashcode()
		if other, found := seen[1-side][hash]; found && side == 1 {
			return other, name
		} else if found {
			return name, other
		}
		seen[side][hash] = name
	}
	require.Fail(t, "no collision")
	return "", ""
}

func TestNodesThatShareAHash(t *testing.T) {
	type op = func(*node) (*node, error)
	tanh, gelu := nn.Tanh{}.Forward, ops.GELU
	for name, c := range map[string]struct {
		first, second op
		late          bool // no op of ours is made after the collision
	}{
		"one op of ours": {tanh, tanh, false}, "ours after native": {gorgonia.Neg, gelu, false},
		"native after ours": {gelu, gorgonia.Neg, true},
	} {
		a, b := namesThatCollide(t, c.first, c.second)
		build := func(a, b string) (g *gorgonia.ExprGraph, outputs [2]*node) {
			g = gorgonia.NewGraph()
			outputs[0] = must(c.first(leaf(g, a, valueOf(tensor.Float32, []float64{1, 2}, 2))))
			outputs[1] = must(c.second(leaf(g, b, valueOf(tensor.Float32, []float64{-1, 0.5}, 2))))
			return g, outputs
		}
		g, want := build("a", "b")
		require.NoError(t, gorgonia.NewTapeMachine(g).RunAll())
		t.Run(name, func(t *testing.T) {
			onEach(t, append(ownMachines(), plainTape, checkedTape, prunedTape), func(t *testing.T, on backend) {
				g, got := build(a, b)
				require.Equal(t, c.late, grad.CheckHashes(g) != nil)
				if c.late && on.name == plainTape.name {
					require.ErrorContains(t, on.start(t, g, nil).RunAll(), got[0].Name()+" and "+got[1].Name()+" have the same hash")
					must(gelu(got[1])) // which mends it
				}
				var values [2]gorgonia.Value
				for i, y := range got {
					gorgonia.Read(y, &values[i])
				}
				vm := on.start(t, g, nil)
				defer func() { require.NoError(t, vm.Close()) }()
				require.NoError(t, vm.RunAll())
				for i, v := range values {
					requireClose(t, "value", tensor.Float32, floats(v), floats(want[i].Value()))
				}
			})
		})
	}
}
