package ops_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// divergenceCase is a divergence with all its options.
type divergenceCase struct {
	dt               tensor.Dtype
	shape            []int
	student, teacher []float64
	beta, scale      float64
	reduction        ops.Reduction
	labels           []int // or nil
	ignore           int
	upstream         []float64 // nil makes the loss the cost itself
}

// randomDivergence leaves the logits to the caller.
func randomDivergence(r *rand.Rand, dt tensor.Dtype, shape ...int) divergenceCase {
	d := dice{r, dt}
	c := divergenceCase{dt: dt, shape: shape, beta: oneOf(d, 0, 0, 1, 0.5, 0.1, 0.9), scale: oneOf(d, 1, 0.5), reduction: ops.Reduction(r.IntN(3)), ignore: oneOf(d, -100, 0)}
	if r.IntN(2) == 0 {
		c.labels = mappedInts(c.rows(), func(int) int { return oneOf(d, c.ignore, r.IntN(c.classes()), c.classes()-1) })
	}
	if c.reduction == ops.ReduceNone {
		c.upstream = rounded(value.Compute(dt), normals(r, c.rows(), 1))
	} else if r.IntN(2) == 0 {
		c.upstream = []float64{-1.5}
	}
	return c
}

func (c divergenceCase) String() string {
	return fmt.Sprintf("%v %v beta=%v scale=%v reduction=%v labels=%v direct=%v", c.dt, c.shape, c.beta, c.scale, c.reduction, c.labels != nil, c.upstream == nil)
}

func (c divergenceCase) rowShape() []int      { return c.shape[:len(c.shape)-1] }
func (c divergenceCase) rows() int            { return kernel.Product(c.rowShape()) }
func (c divergenceCase) classes() int         { return c.shape[len(c.shape)-1] }
func (c divergenceCase) ignores(row int) bool { return c.labels != nil && c.labels[row] == c.ignore }

func (c divergenceCase) options(g *gorgonia.ExprGraph) []ops.LossOption {
	opts := []ops.LossOption{ops.WithLogitScale(c.scale), ops.WithReduction(c.reduction)}
	if c.labels != nil {
		opts = append(opts, ops.WithLabels(leaf(g, "labels", labelsOf(c.labels, c.rowShape()...))), ops.WithIgnoreIndex(c.ignore))
	}
	return opts
}

func (c divergenceCase) trialOf(inputs []gorgonia.Value, build func(in []*node) (*node, error)) trial {
	run := trial{inputs: inputs, wrt: len(inputs), build: func(in []*node) []*node { return []*node{must(build(in))} }}
	if c.upstream != nil {
		run.upstream = [][]float64{c.upstream}
	}
	return run
}

func (c divergenceCase) trial(more ...ops.LossOption) trial {
	return c.trialOf([]gorgonia.Value{valueOf(c.dt, c.student, c.shape...), valueOf(c.dt, c.teacher, c.shape...)}, func(in []*node) (*node, error) {
		return nn.JSDivergenceLoss{Teacher: in[1], Beta: c.beta, Options: append(c.options(in[0].Graph()), more...)}.Forward(in[0])
	})
}

// byRows gives the loss and both gradients from f, which gives those of a kept row under an upstream gradient.
func (c divergenceCase) byRows(f func(student, teacher []float64, upstream float64) [3][]inexact, a arithmetic) (all [3][]inexact) {
	norm, n := 1.0, c.classes()
	if c.reduction == ops.ReduceMean {
		norm /= max(total(mapped(make([]float64, c.rows()), func(row int, _ float64) float64 { return truth(!c.ignores(row)) })), 1)
	}
	for row := range c.rows() {
		results, upstream := [3][]inexact{{{}}, make([]inexact, n), make([]inexact, n)}, norm
		if c.upstream != nil {
			upstream *= c.upstream[row%len(c.upstream)]
		}
		if !c.ignores(row) {
			results = f(c.student[row*n:][:n], c.teacher[row*n:][:n], upstream)
		}
		for i := range all {
			all[i] = append(all[i], results[i]...)
		}
	}
	if c.reduction != ops.ReduceNone {
		losses := all[0]
		all[0] = []inexact{a.scaled(a.sum(len(losses), func(row int) inexact { return losses[row] }), norm)}
	}
	return all
}

// want is the loss and both gradients.
func (c divergenceCase) want() (want [][]float64) {
	for _, result := range c.byRows(func(student, teacher []float64, upstream float64) [3][]inexact {
		loss, dStudent, dTeacher := mixedDivergenceReference(student, teacher, []float64{upstream}, c.scale, c.beta)
		return [3][]inexact{allExactly(loss), allExactly(dStudent), allExactly(dTeacher)}
	}, inFloat64) {
		want = append(want, mapped(make([]float64, len(result)), func(i int, _ float64) float64 { return result[i].v }))
	}
	return want
}

// mixedDivergenceBounds is the loss and both gradients, with their errors.
func (a arithmetic) mixedDivergenceBounds(c divergenceCase) [3][]inexact {
	return c.byRows(func(student, teacher []float64, upstream float64) [3][]inexact {
		n := len(student)
		softMax := func(logits []float64) softened {
			return a.softMax(inexacts(n, func(j int) inexact { return scaledLogit(logits[j], c.scale) }))
		}
		q, p := softMax(student), softMax(teacher)
		// The norm, the scale and the upstream gradient are each rounded, and applied to each side before it subtracts.
		outer := func(x inexact, share float64) inexact { return a.round(a.scaled(x, share*upstream*c.scale), 2) }
		from := func(p softened, logRatio func(j int) inexact, share float64) (inexact, []inexact) {
			loss := a.sum(n, func(j int) inexact { return a.mul(p.p[j], logRatio(j)) })
			return a.scaled(loss, share), inexacts(n, func(j int) inexact {
				return a.sub(outer(a.mul(p.p[j], logRatio(j)), share), outer(a.mul(p.p[j], loss), share))
			})
		}
		kl := func(p, q softened) (loss, dP, dQ []inexact) {
			sum, dP := from(p, func(j int) inexact { return a.sub(p.logP[j], q.logP[j]) }, 1)
			sum.err = max(sum.err, a.sub(a.dot(p.p, p.logP), a.dot(p.p, q.logP)).err)
			return []inexact{sum}, dP, inexacts(n, func(j int) inexact { return a.sub(outer(q.p[j], 1), outer(p.p[j], 1)) })
		}
		switch c.beta {
		case 0:
			loss, dP, dQ := kl(p, q)
			return [3][]inexact{loss, dQ, dP}
		case 1:
			loss, dQ, dP := kl(q, p)
			return [3][]inexact{loss, dQ, dP}
		}
		overMixture := func(own softened) func(int) inexact {
			return func(j int) inexact {
				return a.log(a.over(own.p[j], a.add(a.scaled(p.p[j], c.beta), a.scaled(q.p[j], 1-c.beta))))
			}
		}
		ofP, dP := from(p, overMixture(p), c.beta)
		ofQ, dQ := from(q, overMixture(q), 1-c.beta)
		return [3][]inexact{{a.add(ofP, ofQ)}, dQ, dP}
	}, a)
}

func divergenceProperty(t *testing.T, b backend, d dice) []bounded {
	c := randomDivergence(d.Rand, d.dt, d.shape(2)...)
	c.student = floats(d.spoil(randomValue(d.Rand, d.dt, 2, c.shape...), 20, -20))
	c.teacher = floats(d.spoil(randomValue(d.Rand, d.dt, 2, c.shape...), nan, 20, -20))
	t.Log(c)
	bounds := arithmeticOf(d.dt, b).mixedDivergenceBounds(c)
	return withBounds(c.trial().run(t, b).results(), c.want(), [][]float64{errorsOf(bounds[0]), errorsOf(bounds[1]), errorsOf(bounds[2])})
}

func TestDivergenceWithRandomOptions(t *testing.T) {
	shapes := [][]int{{300, 3}, {2, 3, 77}, {3, 4099}, {1, 70001}}
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		for seed := range seeds(b, 20) {
			r := seeded(seed)
			c := randomDivergence(r, allTypes[seed/4%4], shapes[seed%4]...)
			if isSlower(b) && c.classes() > 5000 {
				continue
			}
			c.student, c.teacher = floats(randomValue(r, c.dt, 2, c.shape...)), floats(randomValue(r, c.dt, 2, c.shape...))
			// A whole block of classes is ruled out in both, and an ignored row may hold anything.
			for i := range c.student {
				if class := i % c.classes(); class >= 2048 && class < 4096 {
					c.student[i], c.teacher[i] = -inf, -inf
				} else if c.ignores(i / c.classes()) {
					c.student[i] = nan
				}
			}
			run := c.trial()
			if seed%3 == 0 {
				run = c.trial(ops.WithInPlaceBackward())
			}
			got := run.run(t, b).results()
			for i, want := range c.want() {
				requireClose(t, fmt.Sprint("result ", i, " of ", c), got[i].Dtype(), floats(got[i]), want)
			}
		}
	})
}

// A GPU keeps such rows in shared memory: each of its blocks takes several, or several blocks share the longest.
func TestDivergenceOfManyLongRows(t *testing.T) {
	onEach(t, []backend{onGPUUnpooled}, func(t *testing.T, b backend) {
		for i, c := range []divergenceCase{
			{shape: []int{140, 29440}}, {shape: []int{140, 29440}, beta: 0.3},
			{shape: []int{280, 50304}, beta: 1},
			{shape: []int{140, 58008}}, {shape: []int{134, 115208}, beta: 0.5}, {shape: []int{140, 40001}},
		} {
			if i > 1 {
				heavy(t)
			}
			c.dt, c.scale, c.reduction, c.ignore = half.BFloat16, 1, ops.ReduceSum, -100
			c.labels = mappedInts(c.rows(), func(row int) int { return c.ignore * int(truth(row%5 > 1)) })
			r := seeded(i)
			c.student, c.teacher = floats(randomValue(r, c.dt, 2, c.shape...)), floats(randomValue(r, c.dt, 2, c.shape...))
			run, want := c.trial(), c.want()
			for _, run.wrt = range []int{1, 2} { // a pass that gathers writes a gradient only if no other is wanted
				for i, got := range run.run(t, b).results() {
					requireClose(t, fmt.Sprint("result ", i, " of ", c), got.Dtype(), floats(got), want[i])
				}
			}
		}
	})
}

func TestJSDivergenceAgainstTheNativeGraph(t *testing.T) {
	onEach(t, []backend{plainTape, planned}, func(t *testing.T, b backend) {
		r := seeded(2)
		checkGradient(t, b,
			func(in ...*node) (*node, error) {
				return ops.JSDivergence(in[0], in[1], 0.3, ops.WithLogitScale(0.5), ops.WithReduction(ops.ReduceNone))
			},
			func(in ...*node) (*node, error) { return native.JSDivergence(in[0], in[1], 0.3, 0.5) },
			varied(randomValue(r, tensor.Float64, 2, 2, 3, 7)), varied(randomValue(r, tensor.Float64, 2, 2, 3, 7)))
	})
}

func TestJSDivergenceOfSpecialRows(t *testing.T) {
	c := divergenceCase{dt: tensor.Float32, shape: []int{5, 2}, beta: 0.5, scale: 1, reduction: ops.ReduceNone, upstream: repeated(1, 5)}
	c.student = []float64{0, -inf, 0, nan, 0, 0, 1e30, 0, -3e38, 0}
	c.teacher = []float64{-inf, 0, 0, 0, -inf, -inf, 1e30, 0, 200, 0}
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for _, c.dt = range []tensor.Dtype{tensor.Float32, half.BFloat16} {
			o := c.trial().run(t, b)
			requireClose(t, "losses", tensor.Float32, floats(o.outputs[0]), []float64{math.Ln2, nan, nan, 0, math.Ln2})
			for _, gradient := range o.grads {
				requireClose(t, "gradient", tensor.Float32, floats(gradient), []float64{0, 0, nan, nan, nan, nan, 0, 0, 0, 0})
			}
		}
	})
}

func TestDivergenceChecksItsLabelsAndBeta(t *testing.T) {
	g := gorgonia.NewGraph()
	x, labels := leaf(g, "x", randomValue(seeded(1), tensor.Float32, 1, 2, 3)), leaf(g, "labels", labelsOf([]int{0, -1}, 2))
	for want, err := range map[string]error{
		"ops.JSDivergence: beta is 1.5; want a number in [0, 1]":                     errorOf(ops.JSDivergence(x, x, 1.5)),
		"ops.JSDivergence: beta is NaN; want a number in [0, 1]":                     errorOf(ops.JSDivergence(x, x, nan)),
		"ops.KLDivergence: WithIgnoreIndex needs WithLabels":                         errorOf(ops.KLDivergence(x, x, ops.WithIgnoreIndex(0))),
		"ops.KLDivergence: the labels are nil":                                       errorOf(ops.KLDivergence(x, x, ops.WithLabels(nil))),
		"ops.KLDivergence: labels has type float32; want int, int32 or int64":        errorOf(ops.KLDivergence(x, x, ops.WithLabels(x))),
		"ops.KLDivergence: labels has shape [3]; want [2]":                           errorOf(ops.KLDivergence(x, x, ops.WithLabels(leaf(g, "three", labelsOf([]int{0, 0, 0}, 3))))),
		"ops.CrossEntropy: WithLabels and WithTeacherBias apply only to divergences": errorOf(ops.CrossEntropy(x, labels, ops.WithLabels(labels))),
	} {
		require.EqualError(t, err, want)
	}
	must(ops.KLDivergence(x, x, ops.WithLabels(labels)))
	require.ErrorContains(t, gorgonia.NewTapeMachine(g).RunAll(), "ops.KLDivergence: label -1 in row 1 is outside [0, 3)")
}
