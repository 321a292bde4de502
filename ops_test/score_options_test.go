package ops_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/ops"
)

// scoreOptions is a choice among all the options, for scores of shape [batch, heads, queries, keys].
type scoreOptions struct {
	dt                             tensor.Dtype
	batch, heads, queries, keys    int
	scale, limit, rate             float64
	causal                         int
	window                         []int // left and right
	ids                            []int
	hideShape, addShape, biasShape []int
	hide, add, bias, sinks         []float64
	wide                           bool // the bias and the sinks have the type that dt is computed in
}

func (o scoreOptions) String() string {
	return fmt.Sprintf("%v %v scale=%v cap=%v rate=%v causal=%d window=%v documents=%v mask=%v additive=%v bias=%v sinks=%v",
		o.dt, o.shape(), o.scale, o.limit, o.rate, o.causal, o.window, o.ids != nil, o.hideShape, o.addShape, o.biasShape, o.sinks != nil)
}

func (o scoreOptions) shape() []int { return []int{o.batch, o.heads, o.queries, o.keys} }

func pickFrom[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

// packedIDs numbers documents of about some length, in no order.
func packedIDs(r *rand.Rand, n, length int) []int {
	ids, unused := make([]int, n), r.Perm(n+1)
	for i := range ids {
		if r.IntN(length) == 0 {
			unused = unused[1:]
		}
		ids[i] = unused[0] - 3
	}
	return ids
}

// drawOptions takes each option with a chance of 2 in 5.
func drawOptions(r *rand.Rand, dt tensor.Dtype, lengths ...int) scoreOptions {
	o := scoreOptions{
		dt: dt, batch: pickFrom(r, 1, 2, 3), heads: pickFrom(r, 1, 2, 4), queries: pickFrom(r, lengths...), keys: pickFrom(r, lengths...),
		scale: pickFrom(r, 0.25, 0.25, 0.5, -0.25), causal: r.IntN(3), wide: r.IntN(2) == 0,
	}
	takes := func() bool { return r.IntN(5) < 2 }
	if takes() {
		o.keys = o.queries
		o.ids = packedIDs(r, pickFrom(r, 1, o.batch, o.batch)*o.keys, pickFrom(r, 2, 1+o.keys/3))
	}
	if takes() {
		o.window = []int{pickFrom(r, -1, 0, 3, o.keys/2), pickFrom(r, -1, 0, 2, o.keys/3)}
	}
	if takes() {
		o.limit = pickFrom(r, 0.5, 2, 50)
	}
	if takes() {
		o.rate = pickFrom(r, 0.25, 0.5)
	}
	if takes() {
		o.sinks = rounded(dt, normals(r, o.heads, 2))
	}
	mask := func() (shape []int, values []float64) {
		if !takes() {
			return nil, nil
		}
		shape = []int{pickFrom(r, 1, o.batch), pickFrom(r, 1, o.heads), pickFrom(r, 1, o.queries), pickFrom(r, 1, o.keys, o.keys, o.keys)}
		return shape, rounded(dt, normals(r, kernel.Product(shape), 1))
	}
	o.hideShape, o.hide = mask()
	o.addShape, o.add = mask()
	o.biasShape, o.bias = mask()
	return o
}

// parameters are the bias and the sinks, if there are any.
func (o scoreOptions) parameters() (values []gorgonia.Value) {
	dt := o.dt
	if o.wide {
		dt = value.Compute(dt)
	}
	if o.bias != nil {
		values = append(values, valueOf(dt, o.bias, o.biasShape...))
	}
	if o.sinks != nil {
		values = append(values, valueOf(dt, o.sinks, o.heads))
	}
	return values
}

// options takes the nodes of the parameters.
func (o scoreOptions) options(g *gorgonia.ExprGraph, parameters []*node) []ops.MaskOption {
	opts := []ops.MaskOption{ops.WithScoreCap(o.limit), ops.WithDropout(o.rate, dropoutSeed(g))}
	if o.causal != 0 {
		opts = append(opts, []ops.MaskOption{topLeft: ops.WithCausal(), bottomRight: ops.WithCausalBottomRight()}[o.causal])
	}
	if o.window != nil {
		opts = append(opts, ops.WithWindow(o.window[0], o.window[1]))
	}
	if o.ids != nil {
		opts = append(opts, ops.WithDocuments(leaf(g, "ids", labelsOf(o.ids, len(o.ids)/o.keys, o.keys))))
	}
	if o.hide != nil {
		opts = append(opts, ops.WithMask(leaf(g, "hide", valueOf(tensor.Float32, o.hide, o.hideShape...))))
	}
	if o.add != nil {
		opts = append(opts, ops.WithAdditiveMask(leaf(g, "add", valueOf(o.dt, o.add, o.addShape...))))
	}
	if o.bias != nil {
		opts = append(opts, ops.WithScoreBias(parameters[0]))
	}
	if o.sinks != nil {
		opts = append(opts, ops.WithSinks(parameters[len(parameters)-1]))
	}
	return opts
}

func dropoutSeed(g *gorgonia.ExprGraph) *node {
	return gorgonia.NewConstant(labelsOf([]int{11}, 1), gorgonia.In(g))
}

// dropoutFactors is what ops.Dropout multiplies the probabilities by.
func (o scoreOptions) dropoutFactors() []float64 {
	ones, g := repeated(1, kernel.Product(o.shape())), gorgonia.NewGraph()
	if o.rate == 0 {
		return ones
	}
	y := must(ops.Dropout(leaf(g, "ones", valueOf(tensor.Float64, ones, len(ones))), o.rate, dropoutSeed(g)))
	vm := get(ops.NewMachine(g))
	defer func() { _ = vm.Close() }()
	if err := vm.RunAll(); err != nil {
		panic(err)
	}
	return floats(y.Value())
}

func (o scoreOptions) place(row int) (b, h, i int) {
	return row / o.queries / o.heads, row / o.queries % o.heads, row % o.queries
}

func (o scoreOptions) sees(row, j int) bool {
	b, h, i := o.place(row)
	at := i
	if o.causal == bottomRight {
		at += o.keys - o.queries
	}
	switch {
	case o.causal != 0 && j > at:
	case o.window != nil && o.window[0] >= 0 && j < at-o.window[0]:
	case o.window != nil && o.window[1] >= 0 && j > at+o.window[1]:
	case o.ids != nil && o.ids[(b*o.keys+i)%len(o.ids)] != o.ids[(b*o.keys+j)%len(o.ids)]:
	case o.hide != nil && o.hide[broadcastAt(o.hideShape, b, h, i, j)] > 0:
	default:
		return true
	}
	return false
}

// scoreRow is the softmax of one row in float64, over the keys that it sees.
type scoreRow struct {
	keys      []int
	p, slopes []float64 // a slope is that of the score in the unscaled one
	lse       float64
	sinkShare float64
}

func (o scoreOptions) softMax(row int, unscaled func(j int) float64) (s scoreRow) {
	b, h, i := o.place(row)
	sink := -inf
	if o.sinks != nil {
		sink = o.sinks[h]
	}
	top := sink
	for j := range o.keys {
		if !o.sees(row, j) {
			continue
		}
		score, slope := o.scale*unscaled(j), o.scale
		if o.limit != 0 {
			tanh := math.Tanh(score / o.limit)
			score, slope = o.limit*tanh, slope*(1-tanh*tanh)
		}
		if o.add != nil {
			score += o.add[broadcastAt(o.addShape, b, h, i, j)]
		}
		if o.bias != nil {
			score += o.bias[broadcastAt(o.biasShape, b, h, i, j)]
		}
		s.keys, s.p, s.slopes, top = append(s.keys, j), append(s.p, score), append(s.slopes, slope), max(top, score)
	}
	if top == -inf {
		return scoreRow{lse: -inf}
	}
	sum := math.Exp(sink - top)
	for _, score := range s.p {
		sum += math.Exp(score - top)
	}
	for n, score := range s.p {
		s.p[n] = math.Exp(score-top) / sum
	}
	s.lse, s.sinkShare = top+math.Log(sum), math.Exp(sink-top)/sum
	return s
}

// expected is a result by the reference.
type expected struct {
	name   string
	values []float64
	// terms is, for each value, the sum of the squares of what was summed to it, if they may cancel.
	terms []float64
}

func newExpected(name string, n int) expected {
	return expected{name, make([]float64, n), make([]float64, n)}
}

func (e expected) add(i int, plus, minus float64) {
	e.values[i] += plus - minus
	e.terms[i] += plus*plus + minus*minus
}

func (e expected) require(t *testing.T, of fmt.Stringer, dt tensor.Dtype, got gorgonia.Value) {
	t.Helper()
	requireNear(t, fmt.Sprint(e.name, " of ", of), dt, floats(got), e.values, math.Sqrt(largest(e.terms)))
}

// parameterGrads collects the gradients of the bias and the sinks.
type parameterGrads struct {
	scoreOptions
	dBias, dSinks expected
}

func (o scoreOptions) newParameterGrads() parameterGrads {
	return parameterGrads{o, newExpected("dbias", len(o.bias)), newExpected("dsinks", len(o.sinks))}
}

// backward takes the gradients of a row's probabilities and log-sum-exp. It gives that of each unscaled score, as a difference.
func (g parameterGrads) backward(row int, s scoreRow, dp []float64, dLSE float64, give func(n int, plus, minus float64)) {
	b, h, i := g.place(row)
	delta := dotOf(s.p, dp) - dLSE
	for n, j := range s.keys {
		give(n, s.slopes[n]*s.p[n]*dp[n], s.slopes[n]*s.p[n]*delta)
		if g.bias != nil {
			g.dBias.add(broadcastAt(g.biasShape, b, h, i, j), s.p[n]*dp[n], s.p[n]*delta)
		}
		if g.sinks != nil {
			g.dSinks.add(h, 0, s.sinkShare*s.p[n]*dp[n])
		}
	}
	if g.sinks != nil {
		g.dSinks.add(h, s.sinkShare*dLSE, 0)
	}
}

func (g parameterGrads) list() []expected {
	return slices.DeleteFunc([]expected{g.dBias, g.dSinks}, func(e expected) bool { return len(e.values) == 0 })
}

// checkSoftMax compares ScaledSoftMax, or its logarithm, with the reference. Hidden places of x and of the upstream gradient are NaN.
func (o scoreOptions) checkSoftMax(t *testing.T, b backend, r *rand.Rand, log bool) {
	t.Helper()
	size := kernel.Product(o.shape())
	x, upstream, factors := rounded(o.dt, normals(r, size, 4)), rounded(o.dt, normals(r, size, 1)), o.dropoutFactors()
	y, dx, grads := newExpected("y", size), newExpected("dx", size), o.newParameterGrads()
	for row := range size / o.keys {
		at := row * o.keys
		for j := range o.keys {
			if !o.sees(row, j) {
				x[at+j], upstream[at+j], y.values[at+j] = nan, nan, math.Log(truth(!log))
			}
		}
		s := o.softMax(row, func(j int) float64 { return x[at+j] })
		dp := make([]float64, len(s.keys))
		for n, j := range s.keys {
			y.values[at+j], dp[n] = s.p[n]*factors[at+j], upstream[at+j]*factors[at+j]
			if log {
				y.values[at+j], y.terms[at+j], dp[n] = math.Log(s.p[n]), 1, dp[n]/s.p[n]
			}
		}
		grads.backward(row, s, dp, 0, func(n int, plus, minus float64) { dx.add(at+s.keys[n], plus, minus) })
	}
	inputs := append([]gorgonia.Value{valueOf(o.dt, x, o.shape()...)}, o.parameters()...)
	got := trial{inputs: inputs, wrt: len(inputs), upstream: [][]float64{upstream}, build: func(in []*node) []*node {
		p := must(ops.ScaledSoftMax(in[0], o.scale, o.options(in[0].Graph(), in[1:])...))
		if log {
			p = must(ops.Log(p))
		}
		return []*node{p}
	}}.run(t, b)
	for i, want := range append([]expected{y, dx}, grads.list()...) {
		want.require(t, o, o.dt, slices.Concat(got.outputs, got.grads)[i])
	}
}

func TestScaledSoftMaxTakesEveryOption(t *testing.T) {
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		for seed := range seeds(b, 48) {
			r := seeded(seed)
			o := drawOptions(r, allTypes[seed%4], 1, 2, 7, 16, 37)
			log := seed%3 == 0
			if log {
				o.rate = 0
			}
			if !isHalf(o.dt) || !b.lisp {
				o.checkSoftMax(t, b, r, log)
			}
		}
	})
}

func TestScaledSoftMaxSkipsBothEndsOfLongRows(t *testing.T) {
	heavy(t)
	onEach(t, fastest(), func(t *testing.T, b backend) {
		r := seeded(1)
		for _, o := range []scoreOptions{
			{queries: 1030, keys: 1030, ids: packedIDs(r, 1030, 200), causal: topLeft, dt: tensor.Float32},
			{queries: 5, keys: 2500, window: []int{700, 0}, causal: bottomRight, limit: 2, dt: halfTypes[0]},
			{queries: 3, keys: 70000, window: []int{40000, 0}, causal: bottomRight, sinks: []float64{8}, dt: tensor.Float32},
			{queries: 1200, keys: 1100, window: []int{20, 50}, biasShape: []int{1, 1, 1, 1100}, bias: normals(r, 1100, 1), dt: tensor.Float64},
		} {
			o.batch, o.heads, o.scale = 1, 1, 0.5
			o.checkSoftMax(t, b, r, false)
		}
	})
}

func TestScoreOptionsNameBadInput(t *testing.T) {
	g := gorgonia.NewGraph()
	floatsOf := func(shape ...int) *node {
		return leaf(g, fmt.Sprint("floats", shape), valueOf(tensor.Float32, nil, shape...))
	}
	ints := func(shape ...int) *node {
		return leaf(g, fmt.Sprint("ints", shape), labelsOf(make([]int, kernel.Product(shape)), shape...))
	}
	x := floatsOf(2, 3, 4, 4)
	for want, opt := range map[string]ops.MaskOption{
		"the window is (-2, 0)":                        ops.WithWindow(-2, 0),
		"the window is (0, -7)":                        ops.WithWindow(0, -7),
		"the score cap is -1":                          ops.WithScoreCap(-1),
		"the score cap is NaN":                         ops.WithScoreCap(nan),
		"the score cap 1e-50 is too small":             ops.WithScoreCap(1e-50),
		"sinks has shape [4]; want [3]":                ops.WithSinks(floatsOf(4)),
		"sinks has type int":                           ops.WithSinks(ints(3)),
		"sinks is nil":                                 ops.WithSinks(nil),
		"the score bias has shape [3 5], which":        ops.WithScoreBias(floatsOf(3, 5)),
		"ids has type float32":                         ops.WithDocuments(floatsOf(2, 4)),
		"ids is int [2 1 4]":                           ops.WithDocuments(ints(2, 1, 4)),
		"the ids of the documents have shape [3 4]":    ops.WithDocuments(ints(3, 4)),
		"the ids of the documents have shape [2 5]":    ops.WithDocuments(ints(2, 5)),
		"the dropout's rate is 1":                      ops.WithDropout(1, ints(1)),
		"the dropout's seed is nil":                    ops.WithDropout(0.1, nil),
		"seed is int [2]; want one int, int32 or int6": ops.WithDropout(0.1, ints(2)),
	} {
		_, err := ops.Attention(x, x, x, opt)
		require.ErrorContains(t, err, "ops.Attention: ")
		require.ErrorContains(t, err, want)
		_, err = ops.ScaledSoftMax(x, 1, opt)
		require.ErrorContains(t, err, "ops.ScaledSoftMax: ")
		require.ErrorContains(t, err, want)
	}
	_, err := ops.Attention(floatsOf(2, 3, 5, 4), x, x, ops.WithDocuments(ints(2, 4)))
	require.ErrorContains(t, err, "as many queries as keys")
	_, err = ops.ScaledSoftMax(floatsOf(4, 4), 1, ops.WithSinks(floatsOf(1)))
	require.ErrorContains(t, err, "sinks need scores of shape")
	_, err = ops.Attention(x, floatsOf(1, 3, 4, 4), x)
	require.ErrorContains(t, err, "a batch of 1 for both k and v")
	_, err = ops.Attention(x, x, floatsOf(2, 3, 4, 257))
	require.ErrorContains(t, err, "v has heads of size 257")
}

func TestWindowsIntersect(t *testing.T) {
	x := zeros(1, 1, 9, 9)
	same := must(ops.ScaledSoftMax(x, 1, ops.WithWindow(2, 1)))
	require.Same(t, same, must(ops.ScaledSoftMax(x, 1, ops.WithWindow(2, math.MaxInt), ops.WithWindow(3, 1), ops.WithWindow(-1, 2))))
}
