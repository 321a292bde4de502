package ops_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

func get[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// layerRun applies a layer to x, and returns its output and the gradients of x (if it has one) and of params.
func layerRun(t *testing.T, b backend, layer nn.Layer, params *nn.Params, x gorgonia.Value, upstream []float64) (y []float64, grads [][]float64) {
	t.Helper()
	g := gorgonia.NewGraph()
	in := leaf(g, "x", x)
	out := must(layer.Forward(in))
	cost := trial{upstream: [][]float64{upstream}}.cost([]*node{out})
	var output gorgonia.Value
	gorgonia.Read(out, &output)
	wrt := params.Nodes(g)
	if packed(x).Type.IsFloat() {
		wrt = append(gorgonia.Nodes{in}, wrt...)
	}
	if !b.lisp {
		get(gorgonia.Grad(cost, wrt...))
	}
	vm := b.start(t, g, wrt)
	require.NoError(t, vm.RunAll())
	for _, n := range wrt {
		grads = append(grads, floats(get(n.Grad())))
	}
	require.NoError(t, vm.Close())
	return floats(output), grads
}

// product is a·b, where each matrix is given by the strides of its rows and columns.
func product(m, n, k int, a []float64, aRow, aCol int, b []float64, bRow, bCol int) []float64 {
	c := make([]float64, m*n)
	for i := range m {
		for j := range n {
			for p := range k {
				c[i*n+j] += a[i*aRow+p*aCol] * b[p*bRow+j*bCol]
			}
		}
	}
	return c
}

// dyadic draws multiples of 1/8, whose products and sums every order of addition gets exactly.
func dyadic(seed, n int) []float64 {
	r := seeded(seed)
	return mapped(make([]float64, n), func(int, float64) float64 { return float64(r.IntN(17)-8) / 8 })
}

func setParam(p *nn.Param, values []float64) {
	for i, v := range values {
		packed(p.Value()).SetFloat(i, v)
	}
}

func TestLinearRoundsOnceOnEveryBlocking(t *testing.T) {
	sizes := [][3]int{{1, 1, 1}, {1, 7, 300}, {5, 3, 2}, {6, 16, 64}, {13, 65, 17}, {97, 259, 131}, {300, 33, 700}, {820, 1030, 9}, {3, 600, 1100}, {300, 64, 136}}
	for _, size := range sizes {
		rows, in, out := size[0], size[1], size[2]
		x, w, bias, dy := dyadic(1, rows*in), dyadic(2, out*in), dyadic(3, out), dyadic(4, rows*out)
		want := [][]float64{
			mapped(product(rows, out, in, x, in, 1, w, 1, in), func(i int, v float64) float64 { return v + bias[i%out] }),
			product(rows, in, out, dy, out, 1, w, in, 1),
			product(out, in, rows, dy, 1, out, x, in, 1),
			product(1, out, rows, []float64{1}, 0, 0, dy, out, 1),
		}
		onEach(t, kernelBackends(), func(t *testing.T, b backend) {
			for _, dt := range allTypes {
				params := nn.NewParams(dt, 1)
				layer := get(nn.NewLinear(params, "l", in, out))
				setParam(layer.Weight, w)
				setParam(layer.Bias, bias)
				y, grads := layerRun(t, b, layer, params, valueOf(dt, x, rows, in), dy)
				for i, got := range append([][]float64{y}, grads...) {
					requireSame(t, rounded(dt, want[i]), got)
				}
			}
		})
	}
}

func TestLinearWithoutBiasOnAnyRank(t *testing.T) {
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for _, shape := range [][]int{{5}, {2, 3, 5}, {1, 2, 1, 5}} {
			params := nn.NewParams(tensor.Float64, 1)
			layer := get(nn.NewLinear(params, "l", 5, 4))
			layer.Bias = nil
			checkGradient(t, b,
				func(in ...*node) (*node, error) { return layer.Forward(in[0]) },
				func(in ...*node) (*node, error) {
					return native.Linear(in[0], must(layer.Weight.Node(in[0].Graph())), nil)
				},
				varied(randomValue(seeded(1), tensor.Float64, 1, shape...)))
		}
	})
}

func TestEmbeddingAddsRepeatedIDsAndClearsUnusedRows(t *testing.T) {
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		for i, size := range [][3]int{{6, 5, 1}, {6, 5, 3}, {4000, 900, 70}, {4000, 3, 5}, {900, 9000, 70}} {
			dt := []tensor.Dtype{tensor.Float32, tensor.Float64, tensor.Float32, half.BFloat16, half.Float16}[i]
			count, choices, width, r := size[0], size[1], size[2], seeded(1)
			params := nn.NewParams(dt, 1)
			layer := get(nn.NewEmbedding(params, "e", choices, width))
			table, dy := floats(layer.Weight.Value()), dyadic(2, count*width)
			ids, want, wantGrad := make([]int32, count), []float64(nil), make([]float64, len(table))
			for row := range ids {
				id := r.IntN(choices - 1)
				ids[row], want = int32(id), append(want, table[id*width:][:width]...)
				for j := range width {
					wantGrad[id*width+j] += dy[row*width+j]
				}
			}
			y, grads := layerRun(t, b, layer, params, labelsOf(ids, 2, count/2), dy)
			requireSame(t, want, y)
			requireSame(t, rounded(dt, wantGrad), grads[0])
		}
	})
}

func TestEmbeddingNamesABadID(t *testing.T) {
	onEach(t, []backend{plainTape, simulated, onGPUUnpooled}, func(t *testing.T, b backend) {
		for _, bad := range []int{5, -1, 1 << 40} {
			g, params := gorgonia.NewGraph(), nn.NewParams(tensor.Float32, 1)
			y := must(get(nn.NewEmbedding(params, "e", 5, 3)).Forward(leaf(g, "ids", labelsOf([]int{0, 4, bad}, 3))))
			get(gorgonia.Grad(must(gorgonia.Sum(y)), params.Nodes(g)...))
			vm := b.start(t, g, nil)
			require.ErrorContains(t, vm.RunAll(), fmt.Sprintf("nn.Embedding: id %d in row 2 is outside [0, 5)", bad))
			require.NoError(t, vm.Close())
		}
	})
}

func TestTanh(t *testing.T) {
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for _, dt := range allTypes {
			x := valueOf(dt, append(normals(seeded(1), 40000, 2), 0, 1e-20, -1e-5, 100, -inf, inf, nan), 40007)
			dy := floats(randomValue(seeded(2), dt, 1, 40007))
			y, grads := layerRun(t, b, nn.Tanh{}, nn.NewParams(dt, 1), x, dy)
			want := mapped(floats(x), func(_ int, v float64) float64 { return math.Tanh(v) })
			requireClose(t, "tanh", dt, y, want)
			require.InDelta(t, floats(x)[40001], y[40001], 1e-26, "small values keep their digits")
			requireClose(t, "gradient", dt, grads[0], mapped(want, func(i int, v float64) float64 { return dy[i] * (1 - v*v) }))
			checkGradient(t, b, func(in ...*node) (*node, error) { return nn.Tanh{}.Forward(in[0]) },
				func(in ...*node) (*node, error) { return gorgonia.Tanh(in[0]) }, varied(randomValue(seeded(1), dt, 1, 3, 9)))
		}
	})
}

// Each of these graphs is wrong with Gorgonia's Reshape.
func TestReshapeIsSafeAmongNativeOps(t *testing.T) {
	type reshaper func(*node, tensor.Shape) (*node, error)
	graphs := []func(reshape reshaper, x, y *node) *node{
		func(reshape reshaper, x, y *node) *node {
			return must(gorgonia.HadamardProd(must(reshape(must(gorgonia.Tanh(x)), y.Shape())), y))
		},
		func(reshape reshaper, x, y *node) *node {
			return must(gorgonia.Add(must(reshape(must(gorgonia.Tanh(x)), y.Shape())), y))
		},
		func(reshape reshaper, x, y *node) *node { return must(gorgonia.Add(must(reshape(x, y.Shape())), y)) },
		func(reshape reshaper, x, y *node) *node {
			sum := must(gorgonia.Add(must(reshape(x, y.Shape())), y))
			return must(gorgonia.HadamardProd(must(reshape(sum, x.Shape())), must(reshape(must(gorgonia.Exp(sum)), x.Shape()))))
		},
	}
	onEach(t, []backend{plainTape, simulated, onGPU}, func(t *testing.T, b backend) {
		for _, build := range graphs {
			checkGradient(t, b,
				func(in ...*node) (*node, error) { return build(ops.Reshape, in[0], in[1]), nil },
				func(in ...*node) (*node, error) { return build(native.Reshape, in[0], in[1]), nil },
				varied(randomValue(seeded(1), tensor.Float64, 1, 2, 6)), varied(randomValue(seeded(2), tensor.Float64, 1, 3, 4)))
		}
	})
}

// languageModel has every layer.
type languageModel struct {
	params         *nn.Params
	embed          *nn.Embedding
	hidden, output *nn.Linear
}

const (
	modelWords   = 11
	modelContext = 2
)

func newLanguageModel(dt tensor.Dtype) languageModel {
	p := nn.NewParams(dt, 5)
	return languageModel{p, get(nn.NewEmbedding(p, "embed", modelWords, 3)),
		get(nn.NewLinear(p, "hidden", modelContext*3, 7)), get(nn.NewLinear(p, "output", 7, modelWords))}
}

func batchOf(rows int) (ids, labels []int) {
	r := seeded(rows)
	for range rows {
		ids, labels = append(ids, r.IntN(modelWords), r.IntN(modelWords)), append(labels, r.IntN(modelWords))
	}
	return ids, labels
}

func (m languageModel) loss(rows int) *node {
	g := gorgonia.NewGraph()
	ids, labels := batchOf(rows)
	return must(nn.Sequential{
		m.embed, nn.Reshape{To: tensor.Shape{rows, -1}}, m.hidden, nn.Tanh{}, m.output,
		nn.CrossEntropyLoss{Labels: leaf(g, "labels", labelsOf(labels, rows)), Options: []ops.LossOption{ops.WithInPlaceBackward()}},
	}.Forward(leaf(g, "ids", labelsOf(ids, rows, modelContext))))
}

func (m languageModel) nativeLoss(rows int) *node {
	g := gorgonia.NewGraph()
	ids, labels := batchOf(rows)
	linear := func(l *nn.Linear, x *node) *node {
		return must(native.Linear(x, must(l.Weight.Node(g)), must(l.Bias.Node(g))))
	}
	x := must(native.Embedding(must(m.embed.Weight.Node(g)), leaf(g, "ids", labelsOf(ids, len(ids)))))
	logits := linear(m.output, must(gorgonia.Tanh(linear(m.hidden, must(native.Reshape(x, tensor.Shape{rows, modelContext * 3}))))))
	oneHot := mapped(make([]float64, rows*modelWords), func(i int, _ float64) float64 { return truth(labels[i/modelWords] == i%modelWords) })
	return must(native.CrossEntropy(logits, leaf(g, "targets", valueOf(logits.Dtype(), oneHot, rows, modelWords)), native.Loss{OneHot: true}))
}

func (m languageModel) weights() (all []float64) {
	for _, p := range m.params.All() {
		all = append(all, floats(p.Value())...)
	}
	return all
}

// evaluate runs a loss once, and returns it with the gradients of all weights.
func (m languageModel) evaluate(t *testing.T, b backend, loss *node) (float64, []float64) {
	t.Helper()
	weights := m.params.Nodes(loss.Graph())
	var v gorgonia.Value
	gorgonia.Read(loss, &v)
	if !b.lisp {
		get(gorgonia.Grad(loss, weights...))
	}
	vm := b.start(t, loss.Graph(), weights)
	require.NoError(t, vm.RunAll())
	var grads []float64
	for _, w := range weights {
		grads = append(grads, floats(get(w.Grad()))...)
	}
	require.NoError(t, vm.Close())
	return floats(v)[0], grads
}

func TestWholeModelAgainstNativeGraphAndFiniteDifferences(t *testing.T) {
	m := newLanguageModel(tensor.Float64)
	wantLoss, want := m.evaluate(t, plainTape, m.nativeLoss(9))
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		loss, grads := m.evaluate(t, b, m.loss(9))
		requireClose(t, "loss and gradients", tensor.Float64, append(grads, loss), append(slices.Clone(want), wantLoss))
	})
	rest := want
	for _, p := range m.params.All() {
		const step = 1e-6
		base, direction := floats(p.Value()), normals(seeded(1), p.Value().Size(), 1)
		at := func(distance float64) float64 {
			setParam(p, mapped(base, func(i int, v float64) float64 { return v + distance*direction[i] }))
			loss, _ := m.evaluate(t, plainTape, m.loss(9))
			return loss
		}
		slope := (at(step) - at(-step)) / (2 * step)
		setParam(p, base)
		require.InEpsilon(t, slope, total(mapped(direction, func(i int, d float64) float64 { return d * rest[i] })), 1e-6, p.Name())
		rest = rest[len(base):]
	}
}

func TestParamsAreSeededByName(t *testing.T) {
	weights := func(seed uint64, names ...string) []float64 {
		params := nn.NewParams(tensor.Float32, seed)
		var last *nn.Linear
		for _, name := range names {
			last = get(nn.NewLinear(params, name, 16, 40))
		}
		return floats(last.Weight.Value())
	}
	require.Equal(t, weights(1, "a"), weights(1, "b", "a"))
	require.NotEqual(t, weights(1, "a"), weights(2, "a"))
	require.NotEqual(t, weights(1, "a"), weights(1, "b"))
	require.InDelta(t, 0.245, slices.Max(weights(1, "a")), 0.005, "uniform within ±1/√16")
	require.InDelta(t, -0.245, slices.Min(weights(1, "a")), 0.005)
}
