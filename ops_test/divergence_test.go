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
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// divergenceReference gives each row's KL divergence, and both gradients under a weight for each row.
func divergenceReference(student, teacher, weights []float64, scale float64) (losses, dStudent, dTeacher []float64) {
	return mixedDivergenceReference(student, teacher, weights, scale, 0)
}

// mixedDivergenceReference is that for any beta of a Jensen–Shannon divergence.
func mixedDivergenceReference(student, teacher, weights []float64, scale, beta float64) (losses, dStudent, dTeacher []float64) {
	if beta == 1 {
		losses, dTeacher, dStudent = mixedDivergenceReference(teacher, student, weights, scale, 0)
		return losses, dStudent, dTeacher
	}
	classes := len(student) / len(weights)
	for row, weight := range weights {
		softMax := func(logits []float64) (p, logP []float64) {
			z := mapped(logits[row*classes:][:classes], func(_ int, v float64) float64 { return scale * v })
			s := statsOf(z)
			return s.p, mapped(z, func(_ int, v float64) float64 { return s.logP(v) })
		}
		q, logQ := softMax(student)
		p, logP := softMax(teacher)
		// from gives share·KL(p ‖ m), and its gradient for p's logits if m is held fixed.
		from := func(p, logP, logM []float64, share float64) (float64, []float64) {
			weighted := func(less float64) []float64 {
				return mapped(p, func(i int, v float64) float64 {
					if v == 0 {
						return 0 * q[i] // which passes on NaN
					}
					return v * (logP[i] - logM[i] - less)
				})
			}
			loss := total(weighted(0))
			return share * loss, mapped(weighted(loss), func(_ int, v float64) float64 { return share * weight * scale * v })
		}
		if beta == 0 {
			loss, dP := from(p, logP, logQ, 1)
			losses, dTeacher = append(losses, loss), append(dTeacher, dP...)
			dStudent = append(dStudent, mapped(q, func(i int, v float64) float64 { return weight * scale * (v - p[i]) })...)
			continue
		}
		logM := mapped(p, func(i int, v float64) float64 { return math.Log(beta*v + (1-beta)*q[i]) })
		ofP, dP := from(p, logP, logM, beta)
		ofQ, dQ := from(q, logQ, logM, 1-beta)
		losses, dStudent, dTeacher = append(losses, ofP+ofQ), append(dStudent, dQ...), append(dTeacher, dP...)
	}
	return losses, dStudent, dTeacher
}

func divergenceOf(opts ...ops.LossOption) func([]*node) []*node {
	return func(in []*node) []*node {
		return []*node{must(nn.KLDivergenceLoss{Teacher: in[1], Options: opts}.Forward(in[0]))}
	}
}

func TestDivergenceAgainstItsReference(t *testing.T) {
	shapes := [][2]int{{1, 1}, {300, 3}, {5, 77}, {3, 4099}, {1, 150001}, {2, 50257}}
	onEach(t, allBackends(), func(t *testing.T, b backend) {
		for seed := range seeds(b, 48) {
			r := seeded(seed)
			dt, shape, scale := allTypes[r.IntN(4)], shapes[seed%len(shapes)], []float64{1, 0.25}[r.IntN(2)]
			reduction, rows := []ops.Reduction{ops.ReduceMean, ops.ReduceSum, ops.ReduceNone}[r.IntN(3)], shape[0]
			if isHalf(dt) && b.accumulates || isSlower(b) && shape[1] > 5000 {
				continue
			}
			student, teacher := normals(r, rows*shape[1], 2), normals(r, rows*shape[1], 2)
			for i := 1; i < len(teacher); i++ {
				teacher[i] += 50
				if i%shape[1] > 0 && r.IntN(5) == 0 { // masked in the teacher, and now and then in both
					teacher[i], student[i] = -inf, []float64{student[i], -inf}[r.IntN(2)]
				}
			}
			teacher[0] += 50
			student, teacher = rounded(dt, student), rounded(dt, teacher)
			c := trial{
				inputs: []gorgonia.Value{valueOf(dt, student, shape[:]...), valueOf(dt, teacher, shape[:]...)}, wrt: 2,
				build: divergenceOf(ops.WithLogitScale(scale), ops.WithReduction(reduction)),
			}
			weights := repeated(map[bool]float64{true: 1 / float64(rows), false: 1}[reduction == ops.ReduceMean], rows)
			if reduction == ops.ReduceNone {
				weights = rounded(value.Compute(dt), normals(r, rows, 1))
				c.upstream = [][]float64{weights}
			}
			losses, dStudent, dTeacher := divergenceReference(student, teacher, weights, scale)
			if reduction != ops.ReduceNone {
				losses = []float64{total(losses) * weights[0]}
			}
			o, what := c.run(t, b), fmt.Sprint("seed ", seed, " ", dt, shape)
			requireClose(t, what+" loss", value.Compute(dt), floats(o.outputs[0]), losses)
			requireClose(t, what+" student", dt, floats(o.grads[0]), dStudent)
			requireClose(t, what+" teacher", dt, floats(o.grads[1]), dTeacher)
		}
	})
}

func TestDivergenceUnderEveryPlan(t *testing.T) {
	r := seeded(1)
	inputs := []gorgonia.Value{randomValue(r, tensor.Float32, 2, 3, 9001), randomValue(r, tensor.Float32, 2, 3, 9001)}
	losses, dStudent, dTeacher := divergenceReference(floats(inputs[0]), floats(inputs[1]), repeated(1, 3), 1)
	onEach(t, fastest(), func(t *testing.T, b backend) {
		for _, plan := range []ops.Plan{ops.PlanOnePass, ops.PlanOnline, ops.PlanThreePass, ops.PlanSplit, ops.PlanAcross} {
			o := trial{inputs: inputs, wrt: 2, plan: plan, build: divergenceOf(ops.WithReduction(ops.ReduceSum))}.run(t, b)
			requireClose(t, plan.String(), tensor.Float32, floats(o.outputs[0]), []float64{total(losses)})
			requireClose(t, plan.String(), tensor.Float32, slices.Concat(floats(o.grads[0]), floats(o.grads[1])), slices.Concat(dStudent, dTeacher))
		}
	})
}

func TestDivergenceAgainstTheNativeGraph(t *testing.T) {
	onEach(t, []backend{plainTape, planned, onGPU}, func(t *testing.T, b backend) {
		r := seeded(2)
		checkGradient(t, b,
			func(in ...*node) (*node, error) {
				return ops.KLDivergence(in[0], in[1], ops.WithLogitScale(0.5), ops.WithReduction(ops.ReduceNone))
			},
			func(in ...*node) (*node, error) { return native.KLDivergence(in[0], in[1], 0.5) },
			varied(randomValue(r, tensor.Float64, 2, 2, 3, 7)), varied(randomValue(r, tensor.Float64, 2, 2, 3, 7)))
	})
}

func TestDivergenceInPlaceKeepsBothGradients(t *testing.T) {
	onEach(t, machineBackends(), func(t *testing.T, b backend) {
		for wrt := 1; wrt <= 2; wrt++ {
			r := seeded(3)
			student, teacher := normals(r, 12, 1), normals(r, 12, 1)
			o := trial{inputs: []gorgonia.Value{valueOf(tensor.Float64, student, 3, 4), valueOf(tensor.Float64, teacher, 3, 4)}, wrt: wrt, build: func(in []*node) []*node {
				return divergenceOf(ops.WithInPlaceBackward())([]*node{must(ops.Reshape(in[0], []int{3, 1, 4})), must(ops.Reshape(in[1], []int{3, 1, 4}))})
			}}.run(t, b)
			_, dStudent, dTeacher := divergenceReference(student, teacher, repeated(1.0/3, 3), 1)
			for i, want := range [][]float64{dStudent, dTeacher}[:wrt] {
				requireClose(t, "gradient", tensor.Float64, floats(o.grads[i]), want)
			}
		}
	})
}

func TestDivergenceOfSpecialRows(t *testing.T) {
	student := valueOf(tensor.Float32, []float64{0, -inf, 0, nan, 0, 0, 1e30, 0, 0, 0}, 5, 2)
	teacher := valueOf(tensor.Float32, []float64{0, 0, 0, -inf, -inf, -inf, 1e30, 0, 0, -inf}, 5, 2)
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		o := trial{inputs: []gorgonia.Value{student, teacher}, build: divergenceOf(ops.WithReduction(ops.ReduceNone)), upstream: [][]float64{repeated(1, 5)}}.run(t, b)
		requireClose(t, "losses", tensor.Float32, floats(o.outputs[0]), []float64{inf, nan, nan, 0, math.Ln2})
		requireClose(t, "gradient", tensor.Float32, floats(o.grads[0]), []float64{0.5, -0.5, nan, nan, nan, nan, 0, 0, -0.5, 0.5})
	})
}

func TestDivergenceRefusesBadArguments(t *testing.T) {
	g := gorgonia.NewGraph()
	x, other := leaf(g, "x", randomValue(seeded(1), tensor.Float32, 1, 2, 3)), leaf(g, "other", randomValue(seeded(1), tensor.Float32, 1, 2, 4))
	_, err := ops.KLDivergence(x, other)
	require.EqualError(t, err, "ops.KLDivergence: student is float32 [2 3] and teacher is float32 [2 4]; want one type and shape")
	_, err = ops.KLDivergence(x, x, ops.WithLogitScale(-1))
	require.EqualError(t, err, "ops.KLDivergence: logit scale is -1; want a positive number")
	_, err = ops.KLDivergence(x, x, ops.WithZLoss(0))
	require.ErrorContains(t, err, "ops.KLDivergence: WithZLoss does not apply")
}
