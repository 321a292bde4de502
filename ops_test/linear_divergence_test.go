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

	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/cuda"
	"github.com/fusegrad/fusegrad/ops/dist"
	"github.com/fusegrad/fusegrad/ops/half"
)

// headCase makes logits x·wᵀ + bias that every type holds exactly.
type headCase struct {
	rows, classes, hidden int
	x, w, bias            []float64 // bias may be nil
	weights               tensor.Dtype
}

// randomHead gives float32 states weights of any type that they go with.
func randomHead(r *rand.Rand, dt tensor.Dtype, rows, classes, hidden int) headCase {
	coarse := func(n int, step float64) []float64 {
		return mapped(make([]float64, n), func(int, float64) float64 { return step * float64(r.IntN(5)-2) })
	}
	h := headCase{rows: rows, classes: classes, hidden: hidden, x: coarse(rows*hidden, 0.5), w: coarse(classes*hidden, 0.25), weights: dt}
	if r.IntN(2) == 0 {
		h.bias = coarse(classes, 0.125)
	}
	if dt == tensor.Float32 {
		h.weights = oneOf(dice{Rand: r}, dt, half.BFloat16, half.Float16)
	}
	return h
}

func (h headCase) logits() []float64 {
	logits := product(h.rows, h.classes, h.hidden, h.x, h.hidden, 1, h.w, 1, h.hidden)
	for i := 0; i < len(logits) && h.bias != nil; i++ {
		logits[i] += h.bias[i%h.classes]
	}
	return logits
}

func (h headCase) inputs(dt tensor.Dtype, rowShape []int) []gorgonia.Value {
	in := []gorgonia.Value{valueOf(dt, h.x, append(slices.Clone(rowShape), h.hidden)...), valueOf(h.weights, h.w, h.classes, h.hidden)}
	if h.bias != nil {
		in = append(in, valueOf(h.weights, h.bias, h.classes))
	}
	return in
}

// gradients are those of the inputs, from that of the logits.
func (h headCase) gradients(dz []float64) [][]float64 {
	grads := [][]float64{product(h.rows, h.hidden, h.classes, dz, h.classes, 1, h.w, h.hidden, 1), product(h.classes, h.hidden, h.rows, dz, 1, h.classes, h.x, h.hidden, 1)}
	if h.bias != nil {
		grads = append(grads, product(1, h.classes, h.rows, []float64{1}, 0, 0, dz, h.classes, 1))
	}
	return grads
}

// headBounds is for the gradients of the inputs. That of the logits is stored.
func (a arithmetic) headBounds(h headCase, dz []inexact) [][]float64 {
	for i := range dz {
		dz[i] = a.stored(dz[i])
	}
	n, width := h.classes, h.hidden
	dx := inexacts(h.rows*width, func(i int) inexact {
		return a.sum(n, func(j int) inexact { return a.mul(dz[i/width*n+j], exactly(h.w[j*width+i%width])) })
	})
	dw := inexacts(n*width, func(i int) inexact {
		return a.sum(h.rows, func(row int) inexact { return a.mul(dz[row*n+i/width], exactly(h.x[row*width+i%width])) })
	})
	bounds := [][]float64{errorsOf(a.accumulated(dx)), errorsOf(a.accumulated(dw))}
	if h.bias != nil {
		dBias := inexacts(n, func(j int) inexact { return a.sum(h.rows, func(row int) inexact { return dz[row*n+j] }) })
		bounds = append(bounds, errorsOf(a.accumulated(dBias)))
	}
	return bounds
}

// linearDivergenceCase is a divergenceCase whose logits come from two heads.
type linearDivergenceCase struct {
	divergenceCase
	heads [2]headCase
	limit int
}

func randomLinearDivergence(r *rand.Rand, dt tensor.Dtype, studentHidden, teacherHidden int, shape ...int) linearDivergenceCase {
	c := linearDivergenceCase{divergenceCase: randomDivergence(r, dt, shape...), limit: 32 << 20}
	c.heads = [2]headCase{randomHead(r, dt, c.rows(), c.classes(), studentHidden), randomHead(r, dt, c.rows(), c.classes(), teacherHidden)}
	c.student, c.teacher = c.heads[0].logits(), c.heads[1].logits()
	return c
}

func (c linearDivergenceCase) inputs() []gorgonia.Value {
	return slices.Concat(c.heads[0].inputs(c.dt, c.rowShape()), c.heads[1].inputs(c.dt, c.rowShape()))
}

type linearDivergenceOp func(student, studentWeight, teacher, teacherWeight *node, beta float64, opts ...ops.LossOption) (*node, error)

func (c linearDivergenceCase) apply(op linearDivergenceOp, in []*node) (*node, error) {
	opts, teacher := append(c.options(in[0].Graph()), ops.WithScratchLimit(c.limit)), in[2:]
	if c.heads[0].bias != nil {
		opts, teacher = append(opts, ops.WithBias(in[2])), in[3:]
	}
	if c.heads[1].bias != nil {
		opts = append(opts, ops.WithTeacherBias(teacher[2]))
	}
	return op(in[0], in[1], teacher[0], teacher[1], c.beta, opts...)
}

func (c linearDivergenceCase) trial() trial {
	return c.trialOf(c.inputs(), func(in []*node) (*node, error) { return c.apply(ops.LinearJSDivergence, in) })
}

func (c linearDivergenceCase) want() [][]float64 {
	want := c.divergenceCase.want()
	return slices.Concat(want[:1], c.heads[0].gradients(want[1]), c.heads[1].gradients(want[2]))
}

// results asks for the gradients of the first so many inputs.
func (c linearDivergenceCase) results(t *testing.T, b backend, wrt int) []bounded {
	t.Helper()
	run, a := c.trial(), arithmeticOf(c.dt, b)
	run.wrt = min(wrt, run.wrt)
	bounds := a.mixedDivergenceBounds(c.divergenceCase)
	return withBounds(run.run(t, b).results(), c.want(),
		slices.Concat([][]float64{errorsOf(bounds[0])}, a.headBounds(c.heads[0], bounds[1]), a.headBounds(c.heads[1], bounds[2])))
}

// verify holds float16 to its error bounds, since the gradient of its logits is subnormal.
func (c linearDivergenceCase) verify(t *testing.T, b backend, wrt int) {
	t.Helper()
	for i, r := range c.results(t, b, wrt) {
		what := fmt.Sprint("result ", i, " of ", c.divergenceCase, " limit=", c.limit)
		_, share := r.worst()
		require.LessOrEqual(t, share, 1.0, what)
		if c.dt != half.Float16 {
			requireClose(t, what, r.got.Dtype(), floats(r.got), r.want)
		}
	}
}

func linearDivergenceProperty(t *testing.T, b backend, d dice) []bounded {
	c := randomLinearDivergence(d.Rand, d.dt, d.size(20), d.size(20), d.shape(2)...)
	c.limit = oneOf(d, 16<<10, c.limit)
	t.Log(c.divergenceCase, "limit", c.limit)
	return c.results(t, b, 6)
}

func TestLinearDivergenceWithRandomOptions(t *testing.T) {
	shapes := [][]int{{1, 3}, {6, 10}, {2, 3, 37}, {3, 2100}}
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		for seed := range seeds(b, 32) {
			randomLinearDivergence(seeded(seed), allTypes[seed%4], 2+seed%7, 3+seed%11, shapes[seed/4%len(shapes)]...).verify(t, b, 1+seed%7)
		}
	})
}

// These limits lead to tiles by rows, by classes, and by both.
func TestLinearDivergenceUnderEveryLimit(t *testing.T) {
	onEach(t, []backend{simulated, onGPUUnpooled}, func(t *testing.T, b backend) {
		for seed := range 8 {
			c := randomLinearDivergence(seeded(seed), allTypes[seed%4], 6, 4, 70, 260)
			for _, c.limit = range []int{12 << 10, 50 << 10} {
				c.verify(t, b, []int{2, 6}[seed/4])
			}
		}
	})
}

// The weights' gradients of both heads, or of one, hold that of some classes' logits between two traversals.
func TestLinearDivergenceWithAStash(t *testing.T) {
	onEach(t, []backend{simulated, onGPUUnpooled}, func(t *testing.T, b backend) {
		for seed, wrt := range []int{2, 4, 6} {
			c := randomLinearDivergence(seeded(seed), half.BFloat16, 24, 17, 40, 260)
			c.limit, c.upstream, c.reduction = 24<<10, nil, ops.ReduceSum
			c.verify(t, b, wrt)
		}
	})
}

// With tiles of so many rows, a GPU keeps half of the float32 sums in the half gradient itself.
func TestSumsThatLieInTheirGradient(t *testing.T) {
	onEach(t, []backend{onGPUUnpooled}, func(t *testing.T, b backend) {
		c := randomLinearDivergence(seeded(3), half.BFloat16, 7, 8, 1100, 261)
		c.limit, c.labels = 720<<10, nil
		c.verify(t, b, 6)
	})
}

func TestLinearDivergenceAgainstNativeGraphAndFiniteDifferences(t *testing.T) {
	onEach(t, []backend{plainTape, planned}, func(t *testing.T, b backend) {
		for _, beta := range []float64{0, 0.3} {
			r := seeded(1)
			inputs := allVaried([]gorgonia.Value{
				randomValue(r, tensor.Float64, 1, 2, 3, 4), randomValue(r, tensor.Float64, 1, 11, 4),
				randomValue(r, tensor.Float64, 1, 2, 3, 5), randomValue(r, tensor.Float64, 1, 11, 5),
			})
			opts := []ops.LossOption{ops.WithLogitScale(0.5), ops.WithReduction(ops.ReduceNone)}
			checkGradient(t, b, func(in ...*node) (*node, error) {
				if beta == 0 {
					return ops.LinearKLDivergence(in[0], in[1], in[2], in[3], opts...)
				}
				return ops.LinearJSDivergence(in[0], in[1], in[2], in[3], beta, opts...)
			}, func(in ...*node) (*node, error) {
				student, teacher := must(native.Linear(in[0], in[1], nil)), must(native.Linear(in[2], in[3], nil))
				if beta == 0 {
					return native.KLDivergence(student, teacher, 0.5)
				}
				return native.JSDivergence(student, teacher, beta, 0.5)
			}, inputs...)
		}
	})
}

func TestAFrozenModelAndAnIgnoredRowCostNoProduct(t *testing.T) {
	const rows, kept, classes, studentHidden, teacherHidden = 100, 75, 333, 8, 20
	c := randomLinearDivergence(seeded(1), tensor.Float32, studentHidden, teacherHidden, rows, classes)
	c.heads[0].bias, c.heads[1].bias, c.heads[0].weights, c.limit = nil, nil, tensor.Float32, 60<<10
	c.labels, c.ignore = mappedInts(rows, func(i int) int { return -100 * int(truth(i%4 == 0)) }), -100
	c.reduction, c.upstream = ops.ReduceMean, nil
	weighted := map[string]func(loss *node) *node{
		"alone":  func(loss *node) *node { return loss },
		"scaled": func(loss *node) *node { return must(ops.Add(must(ops.Scale(loss, 4)), loss)) },
		"native": func(loss *node) *node {
			return must(gorgonia.Neg(must(gorgonia.Mul(loss, gorgonia.NewConstant(float32(-5))))))
		},
	}
	c.student, c.teacher = c.heads[0].logits(), c.heads[1].logits()
	for name, weigh := range weighted {
		for wrt := 1; wrt <= 2; wrt++ {
			run := c.trialOf(c.inputs(), func(in []*node) (*node, error) { return weigh(must(c.apply(ops.LinearJSDivergence, in))), nil })
			run.wrt = wrt
			device := counted(t, run)
			require.Equal(t, kept*classes*((1+wrt)*studentHidden+teacherHidden), device.products, name)
			require.LessOrEqual(t, device.scratch, c.limit)
			want := mapped(c.want()[1], func(_ int, v float64) float64 { return v * (5 - 4*truth(name == "alone")) })
			onEach(t, []backend{plainTape, planned}, func(t *testing.T, b backend) {
				requireClose(t, name, c.dt, floats(run.run(t, b).grads[0]), want)
			})
		}
	}
}

func TestLinearDivergenceOfNoKeptRow(t *testing.T) {
	c := randomLinearDivergence(seeded(1), tensor.Float32, 2, 3, 2, 5)
	c.labels, c.heads[0].x = []int{c.ignore, c.ignore}, repeated(nan, 4)
	onEach(t, []backend{plainTape, simulated, onGPU}, func(t *testing.T, b backend) {
		for _, v := range c.trial().run(t, b).results() {
			require.Equal(t, make([]float64, len(floats(v))), floats(v))
		}
	})
}

func TestLinearDivergenceRefusesBadArguments(t *testing.T) {
	g := gorgonia.NewGraph()
	of := func(shape ...int) *node { return leaf(g, fmt.Sprint(shape), valueOf(tensor.Float32, nil, shape...)) }
	x, w := of(2, 3), of(5, 3)
	for want, err := range map[string]error{
		"teacher is float32 [2 4] and teacherWeight is float32 [5 3]; want [... H] and [V H]": errorOf(ops.LinearKLDivergence(x, w, of(2, 4), w)),
		"the student's logits would be float32 [2 5] and the teacher's float32 [2 6]":         errorOf(ops.LinearKLDivergence(x, w, x, of(6, 3))),
		"studentWeight is nil":                       errorOf(ops.LinearKLDivergence(x, nil, x, w)),
		"the teacher's bias has shape [4]; want [5]": errorOf(ops.LinearKLDivergence(x, w, x, w, ops.WithTeacherBias(of(4)))),
		"WithInPlaceBackward does not apply":         errorOf(ops.LinearKLDivergence(x, w, x, w, ops.WithInPlaceBackward())),
		"the scratch limit is 100 bytes":             errorOf(ops.LinearKLDivergence(x, w, x, w, ops.WithScratchLimit(100))),
	} {
		require.ErrorContains(t, err, "ops.LinearKLDivergence: "+want)
	}
}

// A square weight would hide from any check of shapes that it is stored the other way round.
func TestLinearLossLayersTakeTheirLayersAsTheyAre(t *testing.T) {
	params, r := nn.NewParams(tensor.Float64, 1), seeded(1)
	student, teacher := get(nn.NewLinear(params, "student", 6, 6)), get(nn.NewLinear(params, "teacher", 4, 6))
	student.Transposed = true
	inputs := []gorgonia.Value{randomValue(r, tensor.Float64, 1, 3, 6), randomValue(r, tensor.Float64, 1, 3, 4), labelsOf([]int{0, 5, 2}, 3)}
	for _, beta := range []float64{0, 0.5} {
		o := trial{inputs: inputs, build: func(in []*node) []*node {
			logits := must(student.Forward(in[0]))
			return []*node{
				must(nn.LinearDivergenceLoss{Output: student, TeacherOutput: teacher, Teacher: in[1], Beta: beta}.Forward(in[0])),
				must(ops.JSDivergence(logits, must(teacher.Forward(in[1])), beta)),
				must(nn.LinearCrossEntropyLoss{Output: student, Labels: in[2]}.Forward(in[0])),
				must(ops.CrossEntropy(logits, in[2])),
			}
		}, upstream: [][]float64{{1}, {-1}, {1}, {-1}}}.run(t, planned)
		require.InDelta(t, floats(o.outputs[1])[0], floats(o.outputs[0])[0], 1e-12)
		require.InDelta(t, floats(o.outputs[3])[0], floats(o.outputs[2])[0], 1e-12)
		require.Less(t, largest(floats(o.grads[0])), 1e-12)
	}
}

// Ranks keep different numbers of rows, and so take different numbers of tiles under the smaller limit.
func TestVocabularyParallelDivergence(t *testing.T) {
	onRanks(t, []int{4}, func(w *dist.World) {
		all := meshes(w)
		for seed := range 12 {
			c := randomLinearDivergence(seeded(seed), allTypes[seed%2], 4, 6, 9, 83)
			c.beta, c.limit = []float64{0, 0.3, 1}[seed%3], []int{1 << 20, 4 << 10}[seed/2%2]
			if seed >= 6 { // the first shards are ruled out
				for i := range c.heads {
					c.heads[i].bias = append(repeated(-inf, 42), make([]float64, 41)...)
				}
				c.student, c.teacher = c.heads[0].logits(), c.heads[1].logits()
			}
			for _, m := range all {
				c.verifyOn(t, []backend{plainTape, planned}[seed/4%2], m)
				if cuda.Count() > 0 {
					c.verifyOn(t, onGPU, m)
				}
			}
		}
	})
}

// Two shards take the stages of a sharded divergence on one device, and the host does their exchanges. That needs no MPI.
func TestTheStagesOfAShardedDivergence(t *testing.T) {
	const rows, classes, ignored = 5, 2 * 41, 3
	onEachDevice(t, func(t *testing.T, d *machine.Device) {
		for i, beta := range []float64{0, 0.3, 1, 0, 0.3, 1} {
			r := seeded(i)
			c := divergenceCase{dt: tensor.Float32, shape: []int{rows, classes}, beta: beta, scale: 0.5, reduction: ops.ReduceNone, upstream: repeated(1, rows), ignore: 1}
			c.labels = mappedInts(rows, func(row int) int { return int(truth(row == ignored)) })
			c.student, c.teacher = floats(randomValue(r, c.dt, 3, c.shape...)), floats(randomValue(r, c.dt, 3, c.shape...))
			for at := range c.student {
				if i >= 3 && at%classes < classes/2 { // the first shard is ruled out
					c.student[at], c.teacher[at] = -inf, -inf
				}
			}
			require.NoError(t, d.Use(func() error {
				c.verifyInTwoShards(t, d)
				return nil
			}))
		}
	})
}

func (c divergenceCase) verifyInTwoShards(t *testing.T, d kernel.Device) {
	t.Helper()
	rows, width := c.rows(), c.classes()/2
	var buffers []kernel.Buffer
	put := func(b kernel.Buffer, values []float64) {
		host := kernel.NewHost(kernel.Float32, b.Len)
		for i, v := range values {
			host.SetFloat(i, v)
		}
		require.NoError(t, d.Upload(b, host))
	}
	fetch := func(b kernel.Buffer) []float64 {
		host := kernel.NewHost(kernel.Float32, b.Len)
		require.NoError(t, d.Download(host, b))
		return mapped(make([]float64, b.Len), func(i int, _ float64) float64 { return host.Float(i) })
	}
	alloc := func(values []float64) kernel.Buffer {
		buffers = append(buffers, get(d.Alloc(kernel.Float32, len(values))))
		put(buffers[len(buffers)-1], values)
		return buffers[len(buffers)-1]
	}
	shardOf := func(whole []float64, shard int) []float64 {
		return mapped(make([]float64, rows*width), func(i int, _ float64) float64 { return whole[(i/width*2+shard)*width+i%width] })
	}
	// The bits of the float32 0 and 2^-149 are the labels 0 and 1.
	labels := alloc(mapped(make([]float64, rows), func(row int, _ float64) float64 { return float64(c.labels[row]) * math.SmallestNonzeroFloat32 })).As(kernel.Int32)
	var calls [2]kernel.Divergence
	var merges [2]kernel.DivergenceShards
	for shard := range calls {
		room := alloc(make([]float64, kernel.DivergenceStatsLen(rows)))
		merges[shard] = kernel.DivergenceShards{Scale: c.scale, Beta: c.beta, Room: room, Labels: labels, Ignore: 1}
		calls[shard] = kernel.Divergence{
			Lines: kernel.Lines{Outer: rows, Length: width, Inner: 1}, Scale: c.scale, Beta: c.beta, Factor: 1, Labels: labels, Ignore: 1,
			Student: alloc(shardOf(c.student, shard)), Teacher: alloc(shardOf(c.teacher, shard)), Loss: alloc(make([]float64, rows)), Stats: kernel.DivergenceStatsIn(room),
		}
	}
	stage := func(s kernel.DivergenceStage) {
		for _, call := range calls {
			if call.Stage = s; s == kernel.DivergenceGradients {
				call.Grad, call.TeacherGrad = call.Student, call.Teacher
			}
			require.NoError(t, d.Run("", call))
		}
	}
	exchange := func(a, b kernel.Buffer, combine func(x, y float64) float64) {
		other := fetch(b)
		both := mapped(fetch(a), func(i int, v float64) float64 { return combine(v, other[i]) })
		put(a, both)
		put(b, both)
	}
	add := func(x, y float64) float64 { return x + y }

	stage(kernel.DivergenceShard)
	for shard, merge := range merges {
		put(merge.OwnPeaks(), fetch(calls[shard].Stats.Peaks))
	}
	exchange(calls[0].Stats.Peaks, calls[1].Stats.Peaks, math.Max)
	require.NoError(t, d.Run("", kernel.Sequence{merges[0], merges[1]}))
	exchange(calls[0].Stats.Sums, calls[1].Stats.Sums, add)
	if kernel.Mixes(c.beta) {
		stage(kernel.DivergenceMeans)
	}
	exchange(calls[0].Stats.Means, calls[1].Stats.Means, add)
	merges[0].Loss, merges[1].Loss = calls[0].Loss, calls[1].Loss
	require.NoError(t, d.Run("", kernel.Sequence{merges[0], merges[1]}))
	stage(kernel.DivergenceGradients)

	want := c.want()
	for shard, call := range calls {
		requireClose(t, c.String(), c.dt, fetch(call.Loss), want[0])
		requireClose(t, c.String(), c.dt, fetch(call.Student), shardOf(want[1], shard))
		requireClose(t, c.String(), c.dt, fetch(call.Teacher), shardOf(want[2], shard))
	}
	for _, b := range buffers {
		require.NoError(t, d.Free(b))
	}
}

func (c linearDivergenceCase) verifyOn(t *testing.T, b backend, m *dist.Mesh) {
	t.Helper()
	p, rows := get(m.Partition(c.shape, dist.Spec{"dp", "tp"})), get(m.Partition(c.rowShape(), dist.Spec{"dp"}))
	first, count, own := rows.Start()[0], rows.Shape()[0], c
	own.shape = p.Shape()
	if c.labels != nil {
		own.labels = c.labels[first:][:count]
	}
	if c.reduction == ops.ReduceNone {
		own.upstream = c.upstream[first:][:count]
	}
	whole := c.inputs()
	isStates := func(i int) bool { return whole[i].Shape()[0] == c.rows() }
	var inputs []gorgonia.Value
	for i, v := range whole {
		inputs = append(inputs, cut(m, v, map[bool]string{true: "dp", false: "tp"}[isStates(i)]))
	}
	op := p.LinearJSDivergence
	if c.beta == 0 {
		op = func(x, w, teacher, teacherWeight *node, _ float64, opts ...ops.LossOption) (*node, error) {
			return p.LinearKLDivergence(x, w, teacher, teacherWeight, opts...)
		}
	}
	got := own.trialOf(inputs, func(in []*node) (*node, error) { return own.apply(op, in) }).run(t, b)
	want, what := c.want(), fmt.Sprint(c.divergenceCase, " ", p)
	if c.reduction == ops.ReduceNone {
		want[0] = want[0][first:][:count]
	}
	requireClose(t, what, c.dt, floats(got.outputs[0]), want[0])
	for i, gradient := range got.grads {
		if isStates(i) {
			requireClose(t, what+" states", c.dt, floats(get(get(m.Partition(whole[i].Shape(), dist.Spec{"dp"})).Gather(gradient))), want[1+i])
		} else {
			requireClose(t, what+" weights", gradient.Dtype(), addShares(m, gradient, whole[i].Shape()), want[1+i])
		}
	}
}
