package ops_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/dist"
)

func TestShardsGatherToTheWhole(t *testing.T) {
	onRanks(t, []int{4}, func(w *dist.World) {
		ints := labelsOf(seeded(1).Perm(5*7*6), 5, 7, 6)
		for _, m := range meshes(w) {
			for _, spec := range []dist.Spec{nil, {"dp"}, {"", "tp"}, {"tp", "", "dp"}} {
				for _, whole := range []gorgonia.Value{ints, randomValue(seeded(2), halfTypes[1], 1, 5, 7, 6)} {
					p := get(m.Partition(whole.Shape(), spec))
					shard := get(p.Shard(whole))
					require.Equal(t, get(whole.(*tensor.Dense).At(p.Start()...)), get(shard.At(0, 0, 0)))
					require.Equal(t, whole.Data(), get(p.Gather(shard)).Data())
				}
			}
		}
	})
}

// whole numbers add up exactly in every type.
func wholeNumbers(seed, n int) []float64 {
	values, r := make([]float64, n), seeded(seed)
	for i := range values {
		values[i] = float64(r.IntN(41) - 20)
	}
	return values
}

func TestCollectivesAndTheirGradients(t *testing.T) {
	const rows, columns = 3, 7
	onRanks(t, []int{4}, func(w *dist.World) {
		onEach(t, rankBackends(machineBackends()), func(t *testing.T, b backend) {
			for _, m := range meshes(w) {
				ranks, p := m.Size("tp"), get(m.Partition(tensor.Shape{rows, columns}, dist.Spec{"", "tp"}))
				// own differs from rank to rank, and adds up to sum along tp. same differs only along dp.
				own, same, sum := wholeNumbers(w.Rank(), rows*columns), wholeNumbers(100+m.Index("dp"), rows*columns), make([]float64, rows*columns)
				for other := range ranks {
					for i, v := range wholeNumbers(m.Index("dp")*ranks+other, len(sum)) {
						sum[i] += v
					}
				}
				part := func(whole []float64) []float64 {
					return floats(get(p.Shard(valueOf(tensor.Float64, whole, rows, columns))))
				}
				padded := rows * ((columns + ranks - 1) / ranks)
				for _, dt := range allTypes {
					if isHalf(dt) && b.lisp {
						continue
					}
					size, wide := int(dt.Size()), int(value.Compute(dt).Size())
					for _, c := range []struct {
						name         string
						op           func(*node) (*node, error)
						x, y, dy, dx []float64
						sent         dist.Traffic
					}{
						{"all-reduce", func(x *node) (*node, error) { return m.AllReduce(x, "tp") }, own, sum, same, same,
							dist.Traffic{AllReduce: once(ranks, wide*len(sum))}},
						{"fork", func(x *node) (*node, error) { return m.Fork(x, "tp") }, same, same, own, sum,
							dist.Traffic{AllReduce: once(ranks, wide*len(sum))}},
						{"all-gather", func(x *node) (*node, error) { return p.AllGather(x, "tp") }, part(same), same, sum, part(sum),
							dist.Traffic{AllGather: once(ranks, size*padded)}},
						{"reduce-scatter", func(x *node) (*node, error) { return p.ReduceScatter(x, "tp") }, own, part(sum), part(same), same,
							dist.Traffic{ReduceScatter: once(ranks, wide*padded*ranks), AllGather: once(ranks, size*padded)}},
					} {
						x := valueOf(dt, c.x, rows, len(c.x)/rows)
						var o outcome
						sent := traffic(w, func() {
							o = trial{inputs: []gorgonia.Value{x}, build: one(c.op), upstream: [][]float64{c.dy}, once: true}.run(t, b)
						})
						what := fmt.Sprint(c.name, " ", dt, " ", m)
						require.Equal(t, c.y, floats(o.outputs[0]), what)
						require.Equal(t, c.dx, floats(o.grads[0]), what)
						require.Equal(t, c.x, floats(x), what)
						require.Equal(t, c.sent, sent, what)
					}
				}
			}
		})
	})
}

func TestTheGlobalMeanCountsUnevenShards(t *testing.T) {
	onRanks(t, []int{4}, func(w *dist.World) {
		onEach(t, rankBackends(fastest()), func(t *testing.T, b backend) {
			for _, m := range meshes(w) {
				for _, dt := range allTypes {
					x, want := valueOf(dt, wholeNumbers(1, 5*1301), 5, 1301), 0.0
					for _, v := range floats(x) {
						want += v / (5 * 1301)
					}
					for _, spec := range []dist.Spec{{"dp", "tp"}, {"", "tp"}} {
						p := get(m.Partition(x.Shape(), spec))
						o := trial{inputs: []gorgonia.Value{get(p.Shard(x))}, build: one(p.Mean), upstream: [][]float64{{3 * 5 * 1301}}}.run(t, b)
						requireClose(t, "the mean", value.Compute(dt), floats(o.outputs[0]), []float64{want})
						requireClose(t, "its gradient", dt, floats(o.grads[0]), repeated(3, p.Shape().TotalSize()))
					}
				}
			}
		})
	})
}

// A column-parallel layer and a row-parallel one make a function of x that is the same on all ranks.
func TestATensorParallelBlockAgainstTheNativeGraph(t *testing.T) {
	onRanks(t, []int{3}, func(w *dist.World) {
		m, r := meshes(w)[0], seeded(4)
		x, up, down := randomValue(r, tensor.Float64, 1, 4, 5), randomValue(r, tensor.Float64, 1, 5, 7), randomValue(r, tensor.Float64, 1, 7, 6)
		block := func(x *node, up, down gorgonia.Value) *node {
			hidden := must(gorgonia.Tanh(must(gorgonia.Mul(x, leaf(x.Graph(), "up", up)))))
			return must(gorgonia.Mul(hidden, leaf(x.Graph(), "down", down)))
		}
		p := get(m.Partition(tensor.Shape{4, 6}, dist.Spec{"tp"}))
		for _, join := range []func(*node) (*node, error){
			func(y *node) (*node, error) { return m.AllReduce(y) },
			func(y *node) (*node, error) { return p.AllGather(must(p.ReduceScatter(y, "tp")), "tp") },
		} {
			onEach(t, rankBackends([]backend{plainTape, onGPU}), func(t *testing.T, b backend) {
				checkGradient(t, b,
					func(in ...*node) (*node, error) {
						return join(block(must(m.Fork(in[0])), cut(m, up, "", "tp"), cut(m, down, "tp")))
					},
					func(in ...*node) (*node, error) { return block(in[0], up, down), nil }, varied(x))
			})
		}
	})
}

// Each rank makes its other nodes in an order of its own, which changes Gorgonia's schedule.
func TestCollectivesKeepTheirOrderUnderAnySchedule(t *testing.T) {
	const branches = 6
	onRanks(t, []int{2}, func(w *dist.World) {
		m, ranks := meshes(w)[0], float64(w.Size())
		onEach(t, rankBackends(machineBackends()), func(t *testing.T, b backend) {
			var inputs []gorgonia.Value
			for i := range branches {
				inputs = append(inputs, valueOf(tensor.Float64, repeated(float64(i+1), 2), 2))
			}
			o := trial{inputs: inputs, wrt: branches, build: func(in []*node) []*node {
				order, terms := seeded(w.Rank()).Perm(branches), slices.Clone(in)
				for _, i := range order {
					terms[i] = must(gorgonia.Neg(terms[i]))
				}
				for i := range terms {
					terms[i] = must(m.AllReduce(must(m.Fork(terms[i]))))
				}
				cost := must(gorgonia.Sum(must(gorgonia.Square(terms[order[0]]))))
				for _, i := range order[1:] {
					cost = must(gorgonia.Add(must(gorgonia.Sum(must(gorgonia.Square(terms[i])))), cost))
				}
				return []*node{cost}
			}}.run(t, b)
			for i, g := range o.grads {
				require.Equal(t, repeated(2*ranks*ranks*float64(i+1), 2), floats(g))
			}
		})
	})
}

// trainClassifier takes some steps, on the whole batch if m is nil, and returns the weights.
func trainClassifier(t *testing.T, b backend, m *dist.Mesh, globalLoss bool, solver gorgonia.Solver) (weights []float64, step func()) {
	const rows, wide = 12, 1 << 16
	r, params := seeded(5), nn.NewParams(tensor.Float64, 1)
	x, labels := randomValue(r, tensor.Float64, 1, rows, 5), labelsOf([]int{0, 1, 2, 0, 1, 2, 2, 2, 1, 0, 0, 1}, rows)
	if globalLoss {
		copy(labels.Data().([]int), []int{-100, -100, -100, -100})
	}
	if m != nil {
		x, labels, solver = cut(m, x, "dp"), cut(m, labels, "dp"), get(m.DataParallel(solver, "dp"))
	}
	g := gorgonia.NewGraph()
	y, loss := leaf(g, "labels", labels), ops.CrossEntropy
	if m != nil && globalLoss {
		loss = get(m.Partition(tensor.Shape{rows, 3}, dist.Spec{"dp"})).CrossEntropy
	}
	cost := must(nn.Sequential{
		get(nn.NewLinear(params, "first", 5, wide)), nn.Tanh{}, get(nn.NewLinear(params, "second", wide, 3)),
		nn.Func(func(logits *node) (*node, error) { return loss(logits, y) }),
	}.Forward(leaf(g, "x", x)))
	if m != nil && !globalLoss {
		must(m.AllReduce(cost)) // for logging: it must not be taken for the cost
	}
	nodes := params.Nodes(g)
	get(gorgonia.Grad(cost, nodes...))
	vm := b.startKeeping(t, g, nodes...)
	step = func() { require.NoError(t, solver.Step(gorgonia.NodesToValueGrads(nodes))) }
	for range 3 {
		vm.Reset()
		require.NoError(t, vm.RunAll())
		step()
	}
	for _, n := range nodes {
		weights = append(weights, floats(n.Value())...)
	}
	t.Cleanup(func() { require.NoError(t, vm.Close()) })
	return weights, step
}

func TestDataParallelFollowsOneProcess(t *testing.T) {
	onRanks(t, []int{4}, func(w *dist.World) {
		m := get(w.Mesh(dist.Axis{Name: "dp", Size: -1}))
		backends := fastest()
		if forcesNCCL() { // only this one keeps the gradients on the GPU
			backends = []backend{onGPUUnpooled}
		}
		onEach(t, backends, func(t *testing.T, b backend) {
			// Adam would hide a wrong scale of the gradients, unless its epsilon is large.
			solver := func() gorgonia.Solver { return &nn.AdamW{LearningRate: 1e-3, Epsilon: 10} }
			if b.isa != nil {
				solver = func() gorgonia.Solver { return gorgonia.NewVanillaSolver(gorgonia.WithLearnRate(1e-4)) }
			}
			for _, globalLoss := range []bool{false, true} {
				want, _ := trainClassifier(t, b, nil, globalLoss, solver())
				got, step := trainClassifier(t, b, m, globalLoss, solver())
				requireWithin(t, "the weights", got, want, func(int) float64 { return 1e-14 })
				// The first layer's weights go alone, and the other three tensors in one bucket.
				require.Equal(t, dist.Traffic{AllReduce: plus(once(w.Size(), 8*len(want)), once(w.Size(), 0))}, traffic(w, step))
			}
		})
	})
}
