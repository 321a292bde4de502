package ops_test

import (
	"cmp"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// selecting is the reference of an op whose result is these elements of its inputs, which are counted as one run.
func selecting(places func(all []float64) []int) func([][]float64, []float64) [][]float64 {
	return func(in [][]float64, dy []float64) [][]float64 {
		all := slices.Concat(in...)
		y, dx := make([]float64, len(dy)), make([]float64, len(all))
		for i, at := range places(all) {
			y[i] = all[at]
			dx[at] += dy[i]
		}
		results := [][]float64{y}
		for _, x := range in {
			results, dx = append(results, dx[:len(x)]), dx[len(x):]
		}
		return results
	}
}

// placesAlong lists, in the order of a result, the places that pick chooses from each line along an axis.
func placesAlong(shape []int, axis int, pick func(line []float64) []int) func([]float64) []int {
	lines := kernel.Along(shape, axis)
	return func(x []float64) (places []int) {
		for i := range lines.Count() {
			outer, inner := i/lines.Inner, i%lines.Inner
			line := make([]float64, lines.Length)
			for j := range line {
				line[j] = x[(outer*lines.Length+j)*lines.Inner+inner]
			}
			picked := pick(line)
			if places == nil {
				places = make([]int, lines.Count()*len(picked))
			}
			for j, at := range picked {
				places[(outer*len(picked)+j)*lines.Inner+inner] = (outer*lines.Length+at)*lines.Inner + inner
			}
		}
		return places
	}
}

func always(indices ...int) func([]float64) []int { return func([]float64) []int { return indices } }

func rangeOf(start, end int) (list []int) {
	for i := start; i < end; i++ {
		list = append(list, i)
	}
	return list
}

func largestOf(k int) func([]float64) []int {
	return func(line []float64) []int {
		line = mapped(line, func(_ int, v float64) float64 {
			if math.IsNaN(v) {
				return -inf
			}
			return v
		})
		order := rangeOf(0, len(line))
		slices.SortStableFunc(order, func(i, j int) int { return cmp.Compare(line[j], line[i]) })
		return order[:k]
	}
}

func resized(shape []int, axis int, sizes ...int) []int {
	return slices.Concat(shape[:axis], sizes, shape[axis+1:])
}

func sliceCase(shape []int, axis, start, end int) opCase {
	return opCase{
		name: "Slice", shapes: [][]int{shape}, shape: resized(shape, axis, end-start),
		op: ofFirst(nn.Slice{Axis: axis - len(shape), Start: start - shape[axis], End: end}.Forward),
		native: ofFirst(func(x *node) (*node, error) {
			return gorgonia.Slice(x, append(make([]tensor.Slice, axis), gorgonia.S(start, end))...)
		}),
		reference: selecting(placesAlong(shape, axis, always(rangeOf(start, end)...))),
	}
}

func gatherCase(shape []int, axis int, indices []int, arranged ...int) opCase {
	return opCase{
		name: "Gather", shapes: [][]int{shape}, shape: resized(shape, axis, arranged...), indices: labelsOf(indices, arranged...),
		op:        func(in ...*node) (*node, error) { return nn.Gather{Axis: axis, Indices: in[1]}.Forward(in[0]) },
		native:    func(in ...*node) (*node, error) { return gorgonia.ByIndices(in[0], in[1], axis) },
		reference: selecting(placesAlong(shape, axis, always(indices...))),
	}
}

func embeddingCase(arranged ...int) opCase {
	c := gatherCase([]int{5, 7}, 0, []int{4, 0, 4, 2, 4, 1}, arranged...)
	c.name, c.op = "Embedding", func(in ...*node) (*node, error) { return ops.Embedding(in[0], in[1]) }
	return c
}

func topKCase(shape []int, axis, k int) opCase {
	return opCase{
		name: "TopK", shapes: [][]int{shape}, shape: resized(shape, axis, k),
		op: ofFirst(nn.TopK{K: k, Axis: axis}.Forward), reference: selecting(placesAlong(shape, axis, largestOf(k))),
	}
}

func concatCase(shape []int, axis int, sizes ...int) opCase {
	c := opCase{
		name:   "Concat",
		op:     func(in ...*node) (*node, error) { return ops.Concat(axis-len(shape), in...) },
		native: func(in ...*node) (*node, error) { return gorgonia.Concat(axis, in...) },
	}
	lines, length := kernel.Along(shape, axis), 0
	runs := make([][]int, lines.Outer)
	for _, size := range sizes {
		for outer := range runs {
			start := (length*lines.Outer + outer*size) * lines.Inner
			runs[outer] = append(runs[outer], rangeOf(start, start+size*lines.Inner)...)
		}
		c.shapes = append(c.shapes, resized(shape, axis, size))
		length += size
	}
	c.shape, c.reference = resized(shape, axis, length), selecting(always(slices.Concat(runs...)...))
	return c
}

func linearCase(rows []int, inputs, outputs int, biased bool) opCase {
	c := opCase{
		name: "Linear", shapes: [][]int{append(slices.Clone(rows), inputs), {outputs, inputs}}, shape: append(slices.Clone(rows), outputs),
		op: func(in ...*node) (*node, error) { return ops.Linear(in[0], in[1], append(in, nil)[2]) },
		native: func(in ...*node) (*node, error) {
			return gorgonia.BroadcastAdd(must(gorgonia.Mul(in[0], must(gorgonia.Transpose(in[1])))), in[2], nil, []byte{0})
		},
		reference: func(in [][]float64, dy []float64) [][]float64 {
			y, dx, dw, dBias := make([]float64, len(dy)), make([]float64, len(in[0])), make([]float64, len(in[1])), make([]float64, outputs)
			for i, g := range dy {
				row, out := i/outputs*inputs, i%outputs
				x, w := in[0][row:][:inputs], in[1][out*inputs:][:inputs]
				y[i] = dotOf(x, w)
				if biased {
					y[i] += in[2][out]
				}
				addScaledTo(dx[row:][:inputs], w, g)
				addScaledTo(dw[out*inputs:][:inputs], x, g)
				dBias[out] += g
			}
			return [][]float64{y, dx, dw, dBias}
		},
	}
	if biased {
		c.shapes = append(c.shapes, []int{outputs})
	}
	return c
}

func TestSelectionsAgainstTheirReferences(t *testing.T) {
	cube := []int{3, 6, 4}
	testAgainstReferences(t, []opCase{
		sliceCase(cube, 0, 1, 3), sliceCase(cube, 1, 2, 3), sliceCase(cube, 2, 3, 4), sliceCase(cube, 1, 0, 6), sliceCase([]int{5}, 0, 4, 5),
		gatherCase(cube, 0, []int{2, 2}, 2), gatherCase(cube, 1, []int{5, 0, 5, 1}, 2, 2), gatherCase(cube, 2, []int{3, 1, 1, 0, 3}, 5),
		gatherCase([]int{5}, 0, []int{3}, 1), embeddingCase(2, 3),
		topKCase(cube, 0, 2), topKCase(cube, 1, 6), topKCase(cube, 2, 1), topKCase([]int{2, 300}, 1, 17), topKCase([]int{4}, 0, 1),
		concatCase(cube, 0, 1, 2), concatCase(cube, 1, 3, 1, 256, 3), concatCase(cube, 2, 1, 1), concatCase(cube, 1, 2),
	})
}

func TestLinearAgainstItsReference(t *testing.T) {
	testAgainstReferences(t, []opCase{linearCase([]int{2, 3}, 7, 5, true), linearCase(nil, 4, 1, true), linearCase([]int{24}, 16, 40, false)})
}

func TestSelectionsAndLinearAgainstTheNativeGraph(t *testing.T) {
	top := topKCase([]int{3, 4}, 1, 1)
	top.native = ofFirst(func(x *node) (*node, error) { return gorgonia.Max(x, 1) })
	testAgainstNativeGraphs(t, []opCase{
		sliceCase([]int{3, 6, 4}, 1, 2, 5), gatherCase([]int{4, 2, 3}, 0, []int{3, 1, 3}, 3), embeddingCase(6), top,
		concatCase([]int{3, 6, 4}, 1, 2, 3), linearCase([]int{3}, 4, 5, true),
	})
}

func TestLinearCastsFloat32ParametersForAHalfInput(t *testing.T) {
	onEach(t, []backend{plainTape, planned, onGPU}, func(t *testing.T, b backend) {
		for _, dt := range halfTypes {
			o := trial{
				inputs: []gorgonia.Value{valueOf(tensor.Float32, []float64{1, 2, 3, 4}, 2, 2), valueOf(tensor.Float32, []float64{10, 20}, 2), valueOf(dt, []float64{1, -2}, 2)},
				wrt:    2, upstream: [][]float64{{1, 3}},
				build: func(in []*node) []*node { return []*node{must(ops.Linear(in[2], in[0], in[1]))} },
			}.run(t, b)
			require.Equal(t, []tensor.Dtype{dt, tensor.Float32}, []tensor.Dtype{o.outputs[0].Dtype(), o.grads[0].Dtype()})
			require.Equal(t, [][]float64{{7, 15}, {1, -2, 3, -6}, {1, 3}}, [][]float64{floats(o.outputs[0]), floats(o.grads[0]), floats(o.grads[1])})
		}
	})
}

func TestTopKBreaksTiesByIndex(t *testing.T) {
	r, shape := seeded(4), []int{5, 40}
	x := make([]float64, 200)
	for i := range x {
		x[i] = []float64{nan, -inf, inf, 0, math.Copysign(0, -1), 1, 2, -1}[r.IntN(8)]
	}
	onEach(t, machineBackends(), func(t *testing.T, b backend) {
		for _, dt := range typesOn(b) {
			for _, c := range [][2]int{{0, 3}, {1, 1}, {1, 13}, {1, 40}} {
				axis, k := c[0], c[1]
				g := gorgonia.NewGraph()
				input := leaf(g, "x", valueOf(dt, x, shape...))
				_, indices, err := ops.TopK(input, k, axis)
				require.NoError(t, err)
				require.Equal(t, resized(shape, axis, k), []int(indices.Shape()))
				vm := b.start(t, g, gorgonia.Nodes{input})
				require.NoError(t, vm.RunAll())
				for i, place := range placesAlong(shape, axis, largestOf(k))(x) {
					require.EqualValues(t, []int{place / 40, place % 40}[axis], packed(indices.Value()).Index(i), "%v, axis %d, k %d, place %d", dt, axis, k, i)
				}
				require.NoError(t, vm.Close())
			}
		}
	})
}

// A GPU gives a row to a part of a warp, or to a block of up to 1,024 threads.
func TestTopKOfLongRows(t *testing.T) {
	for _, c := range [][2]int{{7, 7}, {33, 33}, {256, 70}, {257, 257}, {1100, 1100}, {40000, 50}} {
		shape, k, r := []int{3, c[0]}, c[1], seeded(c[0])
		x := mapped(make([]float64, 3*c[0]), func(int, float64) float64 { return float64(r.IntN(c[0] / 3)) })
		want := placesAlong(shape, 1, largestOf(k))(x)
		onEach(t, []backend{planned, onGPUUnpooled}, func(t *testing.T, b backend) {
			g := gorgonia.NewGraph()
			_, indices, err := ops.TopK(leaf(g, "x", valueOf(tensor.Float32, x, shape...)), k, 1)
			require.NoError(t, err)
			vm := b.start(t, g, nil)
			require.NoError(t, vm.RunAll())
			for i, place := range want {
				require.EqualValues(t, place%c[0], packed(indices.Value()).Index(i), "%d of %d, place %d", k, c[0], i)
			}
			require.NoError(t, vm.Close())
		})
	}
}

// The labels are shifted by one, as a language model's are.
func TestSliceConcatAndDetachTakeIntegers(t *testing.T) {
	onEach(t, []backend{plainTape, planned, simulated, onGPU}, func(t *testing.T, b backend) {
		g := gorgonia.NewGraph()
		ids := leaf(g, "ids", labelsOf([]int{1, 2, 3, 4, 5, 6}, 2, 3))
		shifted := must(nn.Sequential{nn.Concat{Axis: 1, Branches: []nn.Layer{nn.Slice{Axis: 1, Start: 1, End: 3}, nn.Slice{Axis: 1, End: -2}}}, nn.Detach{}}.Forward(ids))
		vm := b.start(t, g, nil)
		require.NoError(t, vm.RunAll())
		require.Equal(t, []int{2, 3, 1, 5, 6, 4}, shifted.Value().Data())
		require.NoError(t, vm.Close())
	})
}

// A straight-through estimator has the value of one function and the slope of another.
func TestDetachStopsTheGradient(t *testing.T) {
	onEach(t, append(allBackends(), halfTape), func(t *testing.T, b backend) {
		for _, dt := range typesOn(b) {
			o := trial{inputs: []gorgonia.Value{valueOf(dt, []float64{-2, 0.5, 3}, 3)}, upstream: [][]float64{{1, 2, 4}}, build: one(func(x *node) (*node, error) {
				return ops.Add(x, must(ops.Detach(must(ops.Sub(must(ops.Square(x)), x)))))
			})}.run(t, b)
			require.Equal(t, []float64{4, 0.25, 9}, floats(o.outputs[0]))
			require.Equal(t, []float64{1, 2, 4}, floats(o.grads[0]))
		}
	})
}

func TestAnIndexOutsideTheAxisFailsTheRun(t *testing.T) {
	onEach(t, []backend{plainTape, planned, simulated, onGPU}, func(t *testing.T, b backend) {
		for message, selection := range map[string]func(x, ids *node) (*node, error){
			"ops.Embedding: id 3 in row 1 is outside [0, 2)": ops.Embedding,
			"ops.Gather: id 3 in row 1 is outside [0, 3)":    func(x, ids *node) (*node, error) { return ops.Gather(x, -1, ids) },
		} {
			g := gorgonia.NewGraph()
			must(selection(leaf(g, "x", valueOf(tensor.Float32, nil, 2, 3)), leaf(g, "ids", labelsOf([]int32{1, 3}, 2))))
			vm := b.start(t, g, nil)
			require.ErrorContains(t, vm.RunAll(), message)
			require.NoError(t, vm.Close())
		}
	})
}

func TestAnInfiniteSlopeBehindDetachHasNoEffect(t *testing.T) {
	onEach(t, machineBackends(), func(t *testing.T, b backend) {
		o := trial{inputs: []gorgonia.Value{valueOf(tensor.Float32, []float64{0, 4}, 2)}, upstream: [][]float64{{1, 1}}, build: one(func(x *node) (*node, error) {
			return ops.Mul(x, must(nn.Sequential{nn.Sqrt{}, nn.Neg{}, nn.Detach{}}.Forward(x)))
		})}.run(t, b)
		require.Equal(t, []float64{0, -2}, floats(o.grads[0]))
	})
}
